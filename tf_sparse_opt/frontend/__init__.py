"""The code that the Keras 3 and Keras 2 front ends share. Nothing here imports Keras."""
