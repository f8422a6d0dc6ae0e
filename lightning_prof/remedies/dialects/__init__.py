"""A dialect puts a remedy into one host's words and code. `registry.py` lists them."""
