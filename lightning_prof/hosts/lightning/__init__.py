"""The host for Lightning's Trainer, from either `pytorch_lightning` or `lightning.pytorch`."""
