"""The training step, for any rule and either front end. Nothing here imports Keras."""
