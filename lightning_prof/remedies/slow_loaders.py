"""What to do about a slow loader: mend its cause if that is known, and add workers only where they have room."""

from __future__ import annotations

import math
from typing import NamedTuple

from lightning_prof.analysis.data import item_parts
from lightning_prof.analysis.data.batch_making import BatchMaking
from lightning_prof.analysis.job import Effect
from lightning_prof.analysis.lines import sampled
from lightning_prof.analysis.lines.sampled import Stack
from lightning_prof.analysis.system import cores
from lightning_prof.analysis.units import duration, plural
from lightning_prof.remedies import effects, slow_lines

_MOST_WORKERS = 16  # for loading that waits on I/O, and so needs no core
_LEAST_SAMPLES = 10
_MAIN_CAUSE = 0.4  # of the time that making batches takes
_LARGE_PHOTO_S = 0.008  # to decode; a JPEG of the size that models take needs a third of this
_DRAFT_SAVES = 0.6  # the entropy coding must still be read in full
_FAR_MORE = 1.7  # times what mending the cause saves, for workers to come first
_SHRINKING_SAVES = 0.85
_ROW_S = 50e-6  # an item that takes less is only looked up
_MANY_ROWS = 64
_BATCH_LOOKUP_SAVES = 0.75


class Remedy(NamedTuple):
    text: str
    saves: float  # a share of the wait
    effect: Effect = "none"
    stacks: tuple[Stack, ...] = ()  # where the cause is


def remedy(making: BatchMaking, waited_s: float) -> Remedy:
    if of_sampler := _sampler(making, waited_s):
        return of_sampler
    workers = _workers(making, waited_s)
    cause = _large_photos(making) or _transforms(making) or _row_by_row(making) or _own_line(making)
    if cause is None and workers.saves:
        return workers
    if cause is None:
        look = (
            "" if making.parts else f" With num_workers=0, {making.job.python_capture(making.loop)} shows what is slow."
        )
        text = f"Make loading cheaper: do its work once, and cache the result. {workers.text}{look}"
        return Remedy(text, 1, effects.worst(workers.effect, effects.of_caching(making.job)))
    cause = cause._replace(saves=_share_of_wait(making, cause.saves))
    if not workers.saves:
        return cause._replace(text=f"{cause.text} {workers.text}")
    cause = cause._replace(effect=effects.worst(cause.effect, workers.effect))
    if workers.saves > cause.saves * _FAR_MORE:
        return cause._replace(text=f"{workers.text} Loading can also do less. {cause.text}", saves=workers.saves)
    return cause._replace(text=f"{cause.text} Failing that, workers can hide a part of the wait. {workers.text}")


def _share_of_wait(making: BatchMaking, share_of_making: float) -> float:
    """Workers hide a part of their time, so a cheaper batch ends the wait sooner."""
    wait_s = making.steps.mean(making.waits_s)
    if not making.loader.num_workers or wait_s <= 0:
        return share_of_making
    return min(1, share_of_making * (wait_s + making.rest_s) / wait_s)


def _share(making: BatchMaking, stacks: list[Stack]) -> float:
    if sampled.sample_count(stacks) < _LEAST_SAMPLES:
        return 0.0
    return sampled.total_s(stacks) / sampled.total_s(making.item_stacks)


def _item_s(making: BatchMaking) -> float:
    return making.batch_s / (making.loader.batch_size or 1)


def _sampler(making: BatchMaking, waited_s: float) -> Remedy | None:
    stacks = making.stacks("sampler")
    share = sampled.total_s(stacks) / waited_s
    if share < _MAIN_CAUSE or sampled.sample_count(stacks) < _LEAST_SAMPLES:
        return None
    text = "The sampler runs in the main process, where workers cannot help. "
    if sampled.blame(stacks):
        text += (
            "Work out once, in its __init__, what this line works out again and again, or draw all of a pass at once."
        )
    else:
        text += "Write one that yields whole batches of indices, such as slices of one torch.randperm."
    return Remedy(text, min(1, share), "numerics", tuple(stacks))  # it may draw in another order


def _large_photos(making: BatchMaking) -> Remedy | None:
    parts = [(part, its) for part, its in making.parts.items() if part.kind == "decode" and part.name in ("PIL", "cv2")]
    if not parts:
        return None
    part, stacks = parts[0]
    share = _share(making, stacks)
    if share < _MAIN_CAUSE or share * _item_s(making) < _LARGE_PHOTO_S:
        return None
    took = f"Decoding takes {duration(share * _item_s(making))} an item"
    if any(call.decodes_small for stack in stacks for call in stack.own):
        text = (
            f"{took}, even at a reduced size, since the whole file is read. Shrink the files once, and train on those."
        )
        return Remedy(text, _SHRINKING_SAVES * share, "numerics", tuple(stacks))
    how = "pass cv2.IMREAD_REDUCED_COLOR_4 (or _2, or _8)"
    if part.name == "PIL":
        how = 'call image.draft("RGB", (width, height)) straight after Image.open, with the least size that you need'
        if not sampled.blame(stacks):
            how += f", in a function that you give {making.loader.dataset} as its loader"
    text = (
        f"{took}. If the images are larger than the model takes them, decode less: for JPEGs, {how}. "
        "Or shrink the files once. The pixels then differ a little."
    )
    return Remedy(
        text, _DRAFT_SAVES * share + _share(making, making.stacks("transform")) / 2, "numerics", tuple(stacks)
    )


def _transforms(making: BatchMaking) -> Remedy | None:
    """A library's. They are often random, so their results must not be cached."""
    stacks = [stack for stack in making.stacks("transform") if item_parts.is_in_a_librarys_transform(stack)]
    share = _share(making, stacks)
    if share < _MAIN_CAUSE:
        return None
    text = (
        f"The transforms take {duration(share * _item_s(making))} an item. Put those that shrink it, such as a resize "
        "or a crop, before the others, and do those that are not random once, ahead of training."
    )
    if making.job.settings.device == "cuda":
        text += " Or run them on whole batches on the GPU, in on_after_batch_transfer."
    return Remedy(text, share / 2, "numerics", tuple(stacks))


def _row_by_row(making: BatchMaking) -> Remedy | None:
    loader = making.loader
    size = loader.batch_size or 0
    if loader.takes_batches or loader.method != "__getitem__" or size < 2:
        return None
    in_pandas = [
        each for each in making.item_stacks if any("pandas.core.indexing" in call.module for call in each.calls)
    ]
    lookup = (
        f"DataLoader(dataset, batch_size=None, sampler=BatchSampler(sampler, {size}, drop_last)), with the sampler and "
        "the drop_last that it has now; shuffle=True is RandomSampler(dataset)"
    )
    if _share(making, in_pandas) >= _MAIN_CAUSE:
        text = "A DataFrame is indexed row by row. Turn its columns into tensors once, in __init__."
        if not loader.collate_fn:
            text += f" To index a whole batch at once as well, use {lookup}."
        return Remedy(text, _share(making, in_pandas), stacks=tuple(in_pandas))
    is_more_than_a_lookup = _share(making, making.stacks("read", "decode", "transform")) >= _MAIN_CAUSE / 2
    if size < _MANY_ROWS or not 0 < _item_s(making) <= _ROW_S or is_more_than_a_lookup or loader.collate_fn:
        return None
    text = (
        f"Each batch is {size:,} lookups of one row, which are then stacked. Index a whole batch at once: {lookup}. "
        "The dataset must then take a list of indices, as a TensorDataset does."
    )
    return Remedy(text, _BATCH_LOOKUP_SAVES, stacks=tuple(making.item_stacks))


def _own_line(making: BatchMaking) -> Remedy | None:
    stack = sampled.blame(making.item_stacks)
    if not stack:
        return None
    # The innermost function is what to change, whichever of its lines was blamed.
    stacks = [each for each in making.item_stacks if any(call.function == stack[0].function for call in each.own)]
    on_line = sampled.through(stacks, stack[0])
    share = _share(making, on_line)
    if share < _MAIN_CAUSE:
        return None
    is_collate = bool(sampled.through(making.stacks("collate"), stack[0]))
    return Remedy(slow_lines.in_loader(on_line, is_collate), share, stacks=tuple(stacks))


def _workers(making: BatchMaking, waited_s: float) -> Remedy:
    """It saves nothing if more workers would not help, and then says why."""
    job = making.job
    loader = making.loader
    workers = loader.num_workers
    if workers is None:
        return Remedy("Load through a DataLoader with num_workers above 0, or prefetch.", 1, "numerics")
    if workers and making.usual_wait_s * making.steps.count < waited_s / 2:
        return Remedy(
            "More workers would not help: the wait is for each pass's first batch, which none makes ahead.", 0
        )
    wait_s = making.steps.mean(making.waits_s)
    rest_s = making.rest_s
    batch_s = (wait_s + rest_s) * workers if workers else wait_s
    needs_a_core = cores.loading_needs_a_core(job, making.loop, workers, waited_s)
    has = f"the job has {plural(job.settings.cores or 1, 'core')}"
    if needs_a_core:
        most = cores.spare(job, waited_s)
    else:
        most = max(2, cores.of_rank(job)) if workers < cores.of_rank(job) else _MOST_WORKERS
    wanted = min(max(math.ceil(1.25 * batch_s / rest_s), workers + 1, 2), most)
    if wanted <= workers or wait_s <= 0:
        return Remedy(f"More workers would not help: {has}, and {_who_takes_the_cores(making, waited_s)}.", 0)
    text = f"Set num_workers={wanted} (it is {workers}; {has})"
    effect, reason = effects.of_workers(job)
    if not loader.persistent_workers and making.passes > 1:
        of_persistent = effects.of_persistent_workers(job)
        if of_persistent.effect != "changed":
            text += ", with persistent_workers=True"
            effect = effects.worst(effect, of_persistent.effect)
    if loader.method == "__iter__" and not workers:
        text += ", and split the stream by get_worker_info()"
    if not needs_a_core and batch_s / rest_s > cores.of_rank(job):
        text += ". Loading mostly waits, so more workers than cores do no harm, though torch warns of them"
    text += f". {reason}" if effect == "changed" else "."
    return Remedy(text, 1 - min(1, max(0, batch_s / wanted - rest_s) / wait_s), effect)


def _who_takes_the_cores(making: BatchMaking, waited_s: float) -> str:
    job = making.job
    users = []
    if making.loader.num_workers:
        users.append("the workers")
    threads = round(cores.used_by_step(job, waited_s))
    users.append(f"the model's {threads} threads" if threads > 1 else "training")
    if (job.settings.processes_per_node or 1) > 1:
        users.append("the other ranks")
    if cores.taken_by_others(job) >= 0.5:
        users.append("other programs")
    return f"none is idle beside {' and '.join(users)}"
