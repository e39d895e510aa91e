"""`convert`, which makes an existing Keras 3 model flat."""
