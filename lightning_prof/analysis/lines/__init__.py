"""Sampled stacks, and the user's lines that take the time."""
