"""What is always watched, grouped by subject. `registry.py` lists the probes."""
