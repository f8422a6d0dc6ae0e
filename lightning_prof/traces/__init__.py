"""Read a torch.profiler trace file into columns, and compute figures from them. Nothing here imports torch."""
