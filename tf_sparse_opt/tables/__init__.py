"""Tables: what is known about each, the reads of its rows, its pending steps and its keys."""
