"""Losses that are not finite, and layers that do not learn."""
