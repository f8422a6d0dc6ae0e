"""For each framework: how settings are applied to its training, and how a trial times it."""
