"""Stalled steps, and jobs that hang."""
