"""What can be changed: typed records, one estimate of each one's saving and effect, and a dialect for each host."""
