"""The bottleneck and the findings of a torch.profiler trace."""
