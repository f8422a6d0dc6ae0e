"""How often a job saves to its run folder and polls it.

An object store bills and throttles each request. So there the intervals grow with the number of ranks, and a job of
any size makes about as many requests a minute as one of a hundred ranks.
"""

SAVE_EVERY_S = 3.5
POLL_EVERY_S = 1.5
_MAX_SAVES_PER_S = 16  # of all ranks together
_MAX_POLLS_PER_S = 50


def save_every_s(world_size: int, on_object_store: bool) -> float:
    if on_object_store:
        return max(SAVE_EVERY_S, world_size / _MAX_SAVES_PER_S)
    return SAVE_EVERY_S


def poll_every_s(world_size: int, on_object_store: bool, min_s: float = POLL_EVERY_S) -> float:
    if on_object_store:
        return max(min_s, world_size / _MAX_POLLS_PER_S)
    return min_s
