"""Memory use, leaks, and out-of-memory (OOM) failures."""
