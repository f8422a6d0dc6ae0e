"""Training losses that are NaN or infinite."""
