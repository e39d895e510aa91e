"""`audit`: finding what makes a training step cost as much as a whole table."""
