"""The line sampler, which runs in the training process and in each DataLoader worker."""
