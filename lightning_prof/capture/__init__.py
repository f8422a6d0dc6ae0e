"""Captures (windows of detailed profiling): how they are specified, scheduled and stored."""
