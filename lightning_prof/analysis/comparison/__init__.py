"""Whether B is faster than A, and where they differ."""
