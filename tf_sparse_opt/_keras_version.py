"""Whether the package that is installed under the name `keras` is Keras 3."""

try:
    import keras

    HAS_KERAS_3 = int(keras.__version__.split(".")[0]) >= 3
except ImportError:
    HAS_KERAS_3 = False
