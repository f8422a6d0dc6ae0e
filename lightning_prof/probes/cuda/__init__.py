"""Time and memory on a CUDA device."""
