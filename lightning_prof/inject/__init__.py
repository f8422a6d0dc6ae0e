"""What `run` and `tune` put into the user's process."""
