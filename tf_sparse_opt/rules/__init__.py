"""The maths of each optimizer, as pure functions. Nothing here knows of Keras."""
