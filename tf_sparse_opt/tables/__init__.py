"""Variables that are read by rows: what is known of them, their lookups, and their idle steps."""
