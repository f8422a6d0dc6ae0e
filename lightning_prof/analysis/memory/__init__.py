"""Where memory goes, leaks, and running out of it."""
