"""Time measured on the GPU, and why the GPU was idle."""
