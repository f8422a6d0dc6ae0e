"""The hot path, and everything that measures a running stage."""
