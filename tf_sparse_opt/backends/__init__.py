"""The ways to carry out a step on a device. Each folder here is one, and names it `BACKEND`."""
