"""Work around the steps that is too slow or too frequent."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from lightning_prof.actions import Role
from lightning_prof.analysis.job import Effect, Finding, Job
from lightning_prof.analysis.lines import hot_lines, sampled
from lightning_prof.analysis.lines.sampled import Stack
from lightning_prof.analysis.loop.frequency import rarer, rounded, validates_within_epochs
from lightning_prof.analysis.units import duration, plural
from lightning_prof.remedies.slow_lines import Advice
from lightning_prof.store.run_data import Node

_MOST = 0.75  # of a logger's time, for one interval to be the remedy
_LESS_OFTEN = "Failing that, run it less often, if you can do without it in between."
_UNEVEN = 5  # times the mean
_PART_OF_SETUP = 0.1  # for a hook to be named


def callback(job: Job) -> Iterator[Finding]:
    tree = job.tree
    owners = collections.defaultdict(list)
    for index in tree.select(lambda node: node.phase == "callbacks"):
        hook = tree.enclosing(index, lambda node: node.action.phase == "callbacks") or index
        action = tree.nodes[hook].action
        owners[action.owner if action.role is Role.CALLBACK else action.name].append((hook, index))
    for pairs in owners.values():
        nodes = [index for _, index in pairs]
        hook, largest = max(pairs, key=lambda pair: tree.nodes[pair[1]].self_ns)
        seconds = job.cost_s(nodes)
        name = tree.nodes[hook].name
        calls = tree.calls(name)
        if not job.matters(seconds) or seconds / calls < job.limits.min_per_batch_s / 2:
            continue
        culprit = tree.own_name(hook) + (f" ({tree.own_name(largest)})" if largest != hook else "")
        evidence = f"{culprit} takes {job.share(seconds)}: {plural(calls, 'call')} of {duration(seconds / calls)}"
        if (longest_s := job.longest_s(name)) > _UNEVEN * seconds / calls:
            evidence += f" on average, and of up to {duration(longest_s)}"
        stack = sampled.blame(job.stacks_in(nodes))
        advice = _about_hook(job, hook, nodes, has_line=bool(stack))
        evidence += f", mostly on {advice.what}." if advice.what else "."
        causes = job.causes(nodes)
        yield Finding(
            "callback", culprit, evidence, advice.text, seconds, causes=causes, stack=stack, effect=advice.effect
        )


def _about_hook(job: Job, hook: int, nodes: list[int], has_line: bool) -> Advice:
    tree = job.tree
    action = job.tree.nodes[hook].action
    if action.owner.endswith("ProgressBar"):
        return Advice("", "Give the progress bar a larger refresh_rate, or set enable_progress_bar=False.")
    runs_once = tree.calls(action.name) == 1
    stacks = job.stacks_in(nodes)
    in_step = tree.enclosing(hook, lambda node: node.action.is_batch)
    wastes = hot_lines.wastes(job, job.loops.get(tree.loop[hook] or "") if in_step else None, stacks)
    if wastes and in_step and sampled.total_s(wastes[0].stacks) >= sampled.total_s(stacks) / 3:
        advice = wastes[0].advice
        otherwise = "" if advice.effect == "trade-off" else f" {_LESS_OFTEN}"
        return Advice(hot_lines.describe(wastes[0]), advice.text + otherwise, advice.effect)
    text = "Cache its result, or run it off the training thread."
    if not runs_once:
        text = f"Make it cheaper, or run it off the training thread. {_LESS_OFTEN}"
    if not has_line:
        look = job.python_capture(tree.loop[hook]) if in_step else 'Capture("sample")'
        text += f" {look} shows which of its functions are slow."
    return Advice("", text)


def logging(job: Job) -> Iterator[Finding]:
    tree = job.tree
    nodes = [index for index in tree.select(lambda node: node.phase == "logging") if tree.loop[index]]
    if not job.matters(seconds := job.cost_s(nodes)):
        return
    largest = tree.largest(nodes)
    action = tree.nodes[largest].action
    caller = tree.nodes[largest].parent
    calls = tree.calls(action.name)
    in_action_s = tree.self_s(i for i in nodes if tree.nodes[i].name == action.name)
    each = f"{plural(calls, 'call')} of {duration(in_action_s / calls)}"
    evidence = f"Logging takes {job.share(seconds)}: {action.short}, {each}."
    factor = rarer(job, seconds, job.limits.upkeep_goal, calls)
    every = job.settings.log_every_n_steps
    place = tree.nodes[caller].action
    if action.role is Role.LOGGER and place.is_batch and place.owner == "train" and every:
        advice = f"Set log_every_n_steps={rounded(every * factor)} (it is {every})."
    elif action.role is Role.LOGGER and place.is_batch:
        advice = f"The {place.owner} loop logs in every step: use self.log(..., on_step=False, on_epoch=True) there."
    else:
        advice = f"It is called from {tree.own_name(caller)}: log once in {factor} times there."
    advice += " The price is a coarser record."
    effect: Effect = "trade-off"
    saving_s = seconds * (1 - 1 / factor)
    if tree.self_s(i for i in nodes if tree.nodes[i].parent == caller) < _MOST * seconds:
        advice = f"Have the logger send from another thread. For some of its calls: {advice}"
        effect = "none"
        saving_s = seconds
    stack = sampled.blame(job.stacks_in(nodes))
    yield Finding(
        "logging", action.short, evidence, advice, saving_s, causes=job.causes(nodes), stack=stack, effect=effect
    )


def validation(job: Job) -> Iterator[Finding]:
    tree = job.tree
    nodes = tree.select(lambda node: node.phase == "validation", "validate")
    passes = sum(tree.nodes[i].calls for i in tree.select(lambda node: node.action.role is Role.LOOP, "validate"))
    seconds = tree.self_s(nodes) - (job.loops["validate"].capture_cost_s() if "validate" in job.loops else 0)
    # Where the loader is the cause, the rules for loading name it.
    loading_s = tree.self_s(set(nodes) & set(tree.below(tree.select(lambda node: node.action.phase == "data"))))
    if not passes or loading_s > seconds / 2 or not job.matters(seconds, job.limits.validation_share):
        return
    culprit = tree.own_name(tree.largest(nodes))
    batches = job.rank_data.count("validate") // passes
    between = job.rank_data.count("train") // passes
    evidence = (
        f"Validation takes {job.share(seconds)}: {culprit}, {plural(passes, 'pass')} of {plural(batches, 'batch')} "
        f"and {duration(seconds / passes)}, one in every {plural(between, 'training batch')}."
    )
    advice, kept = _validate_less(job, rarer(job, seconds, job.limits.validation_goal, 10**9), passes, batches)
    advice += " The price: early stopping and the choice of the best checkpoint have less to go by."
    saving_s = seconds * (1 - kept)
    yield Finding("validation", culprit, evidence, advice, saving_s, causes=job.causes(nodes), effect="trade-off")


def _validate_less(job: Job, factor: int, passes: int, batches: int) -> tuple[str, float]:
    """The advice, and the share of validation that would remain."""
    settings = job.settings
    given = settings.val_check_interval or None
    epochs = settings.check_val_every_n_epoch or None
    every = settings.val_check_batch or None
    epoch = settings.batches_per_epoch or None
    fewer = max(1, batches // factor)
    shorter = f"limit_val_batches={fewer} (each pass has {batches})"
    if passes == 1:
        return f"Set {shorter}.", fewer / max(batches, 1)
    factor = min(factor, passes)  # so that this run would still have validated
    if every and (validates_within_epochs(job) or epochs is None):
        wanted: float = rounded(every * factor)
        wanted = min(wanted, epoch) if epoch and epochs is not None else wanted  # Lightning refuses more than an epoch
        return f"Set val_check_interval={wanted} (it is {given}).", every / wanted
    if not every and epoch:
        return f"Make val_check_interval {factor} times as long, or set {shorter}.", 1 / factor
    return f"Set check_val_every_n_epoch={(epochs or 1) * factor} (it is {epochs}), or {shorter}.", 1 / factor


def setup(job: Job) -> Iterator[Finding]:
    tree = job.tree
    limits = job.limits
    nodes = [index for index in tree.select(lambda node: node.phase == "setup") if not _reloads(tree.nodes[index])]
    seconds = tree.self_s(nodes)
    scans = [stack for stack in job.stacks_in(nodes) if _reads_an_item(stack)]
    least_s = (
        limits.min_saving_s if sampled.total_s(scans) >= seconds / 2 else limits.setup_s
    )  # that grows with the data
    if seconds < least_s or seconds < limits.setup_share * job.wall_s:
        return
    # Node 0 is the Trainer's own work, which has a floor of its own.
    slow = [i for i in nodes if tree.self_s([i]) >= (seconds * _PART_OF_SETUP if i else limits.framework_setup_s)]
    slow.sort(key=lambda index: -tree.nodes[index].self_ns)
    if (saving_s := tree.self_s(slow)) < least_s * 2 / 3:
        return
    parts = "; ".join(f"{tree.own_name(index)}, {duration(tree.self_s([index]))}" for index in slow)
    evidence = f"Setting up takes {job.share(seconds)}: {parts}."
    advice = "Cache its result on disk, or load lazily." if slow[0] else "The model is moved and wrapped here."
    if tree.nodes[slow[0]].action.hook == "teardown":
        advice = "Do this after the job."
    stack = sampled.blame(job.stacks_in(slow))
    if sampled.total_s(scans) >= seconds / 2:
        stack = sampled.blame([each._replace(calls=each.calls[: _reads_an_item(each)]) for each in scans])
        advice = (
            "This line loads the dataset's items, one after another. If it needs only their labels or lengths, take "
            "those from the dataset's own list, such as .targets. Or work them out once, and keep them in a file."
        )
    elif not stack:
        advice += ' Capture("sample", steps=1) shows which functions the start-up runs.'
    yield Finding("setup", tree.own_name(slow[0]), evidence, advice, saving_s, causes=job.causes(nodes), stack=stack)


def _reads_an_item(stack: Stack) -> int:
    """The depth at which a dataset is asked for an item, or 0."""
    for depth, call in enumerate(stack.calls):
        is_of_a_dataset = call.is_own or "dataset" in call.module
        if is_of_a_dataset and call.function.endswith("__getitem__"):
            return depth
    return 0


def _reloads(node: Node) -> bool:
    return node.action.hook == "train_dataloader" and node.calls > 1
