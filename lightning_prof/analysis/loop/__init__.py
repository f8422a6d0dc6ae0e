"""The training loop: callbacks, logging, validation, checkpoints, set-up, and steps that grow slower."""
