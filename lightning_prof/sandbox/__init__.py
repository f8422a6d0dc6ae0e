"""Run a command so that it cannot change the user's files or reach the network. Start at `sandbox.py`."""
