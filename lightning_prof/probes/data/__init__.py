"""The shapes and the padding of batches."""
