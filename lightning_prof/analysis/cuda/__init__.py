"""Time as the GPU saw it, and why the GPU was idle."""
