"""What the Keras 3 and the Keras 2 front ends share. Nothing here imports Keras."""
