"""Plain data and small operations that every other part uses. Nothing here imports Keras."""
