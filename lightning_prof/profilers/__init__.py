"""Thin adapters between Lightning and the layers below."""
