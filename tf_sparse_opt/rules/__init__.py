"""One file per optimizer: its maths, and the signature that both front ends give it."""
