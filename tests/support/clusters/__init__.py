"""The launcher of clusters, and the scripts that their tasks run."""
