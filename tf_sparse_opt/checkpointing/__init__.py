"""Saving a run to a folder, in full or as an increment, and restoring it."""
