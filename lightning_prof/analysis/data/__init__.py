"""Loading, transferring and padding batches."""
