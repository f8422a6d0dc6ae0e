"""How each setting is applied to a running script."""
