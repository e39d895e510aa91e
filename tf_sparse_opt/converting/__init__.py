"""`convert`, which makes the step of an existing Keras 3 model cost only what its batch touches."""
