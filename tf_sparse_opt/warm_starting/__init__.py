"""`warm_start`: a model takes over, layer by layer, what fits of an earlier one."""
