"""Idle cores, and garbage collection."""
