"""A loop that the user wrote, with plain PyTorch, Fabric or Accelerate."""
