"""The `lightning-prof` commands."""
