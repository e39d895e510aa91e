"""What a run consists of, by name, and whether saved state fits it."""
