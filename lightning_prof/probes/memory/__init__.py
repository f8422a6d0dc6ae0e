"""Memory use, its limits, what retains it, and failed allocations."""
