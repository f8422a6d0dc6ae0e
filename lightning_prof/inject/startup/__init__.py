"""Put on PYTHONPATH by `lightning-prof run`."""
