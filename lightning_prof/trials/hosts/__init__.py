"""For each host, how settings reach its training and how a trial times it."""
