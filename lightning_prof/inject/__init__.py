"""The code that `run` and `tune` inject into the user's process."""
