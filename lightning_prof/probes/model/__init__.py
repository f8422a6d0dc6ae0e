"""The model's structure, its forward hooks, and compilation."""
