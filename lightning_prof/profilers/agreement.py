"""Lets profilers that 0.1.0 pickled, as in a checkpoint's hyperparameters, be loaded. Nothing else uses it."""


class Trail:
    pass
