"""Describing the layers and variables of a run, and checking whether saved state fits them."""
