"""`warm_start`, which loads into a model each layer that fits of an earlier model."""
