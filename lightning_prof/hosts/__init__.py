"""A host connects a training framework to a stage. `host.py` defines the interface."""
