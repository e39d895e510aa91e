"""`audit`, which finds what makes a training step cost as much as a whole table."""
