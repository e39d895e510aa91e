"""Code that depends on Keras 3 and is shared by the optimizers, the layers and the tools."""
