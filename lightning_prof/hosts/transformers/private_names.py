"""Every method of transformers' Trainer that we wrap and that it does not promise to keep.

One that a release lacks is passed over, and its time then counts as the step's own.
"""

FETCH = "get_batch_samples"  # without it, the Trainer's loop is found as any other
EVALUATE = "_evaluate"
TRANSFER = "_prepare_inputs"
CLIP = "_clip_grad_norm"
SAVE = "_save_checkpoint"
