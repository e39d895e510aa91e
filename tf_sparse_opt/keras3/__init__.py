"""The plumbing of Keras 3 that optimizers, layers and `audit` all need."""
