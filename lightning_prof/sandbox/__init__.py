"""Run a command so that it cannot change the user's files or reach the network. `sandbox.py` is the way in."""
