"""Each optimizer's signature: a mixin with its constructor and docstring, for both front ends."""
