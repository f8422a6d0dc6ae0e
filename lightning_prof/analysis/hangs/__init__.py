"""Stalled steps, and jobs that stop moving."""
