"""`Publisher`, which writes exports of a model and the updates that a running server applies."""
