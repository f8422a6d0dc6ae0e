"""Probes: the measurements that run during every stage, grouped by subject. `registry.py` lists them."""
