"""Incremental checkpoints."""
