"""Stragglers, and communication between ranks."""
