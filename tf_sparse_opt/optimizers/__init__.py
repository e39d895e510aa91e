"""The Keras 3 front end."""
