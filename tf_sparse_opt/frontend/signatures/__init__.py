"""The constructor and docstring of each optimizer, as a mixin that both front ends use."""
