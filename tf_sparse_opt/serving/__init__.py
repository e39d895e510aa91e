"""Exports that take updates while they serve."""
