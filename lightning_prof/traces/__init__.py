"""A torch.profiler trace file to columns, and from those to figures. Nothing here imports torch."""
