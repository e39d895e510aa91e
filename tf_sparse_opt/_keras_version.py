"""Which Keras is installed under the name `keras`."""

try:
    import keras

    HAS_KERAS_3 = int(keras.__version__.split(".")[0]) >= 3
except ImportError:
    HAS_KERAS_3 = False
