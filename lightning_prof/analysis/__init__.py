"""Turns a stored run into a time breakdown, statistics, findings and comparisons. Nothing here imports torch."""
