"""Tables that are looked up by raw keys."""
