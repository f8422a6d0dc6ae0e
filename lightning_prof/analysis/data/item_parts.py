"""Split the time that a loader takes to make its batches: sampler, read, decode, each transform, and collate."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from lightning_prof import torch_private
from lightning_prof.analysis.lines import sampled, work
from lightning_prof.analysis.lines.sampled import Stack
from lightning_prof.analysis.lines.work import Work
from lightning_prof.store.state import Call, Loader

Kind = Literal["sampler", "read", "decode", "transform", "collate", "dataset"]

_DECODES = re.compile(
    r"PIL\.(ImageFile|\w+Plugin):(\w+\.)?(load|load_read|load_end)|cv2:im(read|decode)"
    r"|(torchvision\.io|torchcodec|imageio|skimage\.io|tifffile|nibabel|pydicom|soundfile|av|decord|turbojpeg)\b.*"
    r"|(torchaudio|librosa)\b.*[:.]load"
)
_CONVERTS_AN_IMAGE = re.compile(r"PIL\.Image:(Image\.)?convert")  # ends a decode, unless a transform calls it
_OPENS_AN_IMAGE = re.compile(r"PIL\.Image:open")
_TRANSFORM_MODULES = re.compile(r"transform|augment|albument|kornia|audiomentations")
_TRANSFORM_CONTAINERS = re.compile(r"\w*Compose|\w*Sequential|RandomApply|RandomChoice|RandomOrder|OneOf|SomeOf|Lambda")
_TRANSFORM_BASE_CLASSES = re.compile(r"_?(Basic|Dual|ImageOnly|RandomApply)?Transform|Module")


class ItemPart(NamedTuple):
    """One stage of making a batch, such as decoding or one transform."""

    kind: Kind
    name: str

    def __str__(self) -> str:
        return self.name if self.kind in ("transform", "dataset") else f"{self.kind} ({self.name})"


def _full_name(call: Call) -> str:
    return f"{call.module}:{call.function}"


def _class_of(call: Call) -> str:
    return call.function.rpartition(".")[0]


def _calls_inside(calls: Sequence[Call], function: str) -> Sequence[Call] | None:
    """The frames inside the `torch.utils.data` method named `function`, or None if it is not on the stack."""
    for index, call in enumerate(calls):
        if call.module.startswith("torch.utils.data") and call.function.rpartition(".")[2] == function:
            return calls[index + 1 :]
    return None


def classify(stack: Stack, loader: Loader) -> ItemPart | None:
    """The loading stage that a stack was in, or None if it made no batch, as in a wait for the workers."""
    if (inside := _calls_inside(stack.calls, torch_private.NEXT_INDEX.name)) is not None:
        named = [call for call in inside if call.is_own][:1] or [call for call in inside if "Sampler" in call.function]
        return ItemPart("sampler", _class_of(named[-1]) or named[-1].function if named else "Sampler")
    inside = _calls_inside(stack.calls, "fetch")
    if inside is None and loader.num_workers is None and stack.calls:  # no DataLoader, so no fetch frame
        inside = stack.calls
    if inside is None:
        return None
    first = inside[0] if inside else None
    if first is not None and _is_collate(first, loader):
        return ItemPart("collate", first.function.removesuffix(".__call__"))
    for call in inside:
        if _DECODES.fullmatch(_full_name(call)):
            return ItemPart("decode", call.module.partition(".")[0])
    if transform := _transform(inside):
        return ItemPart("transform", transform)
    if any(_CONVERTS_AN_IMAGE.fullmatch(_full_name(call)) for call in inside):
        return ItemPart("decode", "PIL")
    for index, call in enumerate(inside):
        alone = stack._replace(calls=tuple(inside[index : index + 1]))
        if not call.is_own and (work.classify(alone) is Work.FILES or _OPENS_AN_IMAGE.fullmatch(_full_name(call))):
            return ItemPart("read", sampled.callee_name(call))
    if work.classify(stack) is Work.FILES:
        return ItemPart("read", stack.own[-1].function if stack.own else "files")
    return ItemPart("dataset", f"{loader.dataset}.{loader.method}")


def _is_collate(call: Call, loader: Loader) -> bool:
    return loader.collate_fn in call.function.split(".") or "collat" in call.function.lower()


def _transform(inside: Sequence[Call]) -> str | None:
    """The name of the outermost transform that is not a container such as `Compose`.

    A library's transform is recognised by its module, and the user's by how it is called.
    """
    is_in_container = False
    is_in_base_class = False
    for call in inside:
        owner = _class_of(call)
        if _TRANSFORM_CONTAINERS.fullmatch(owner):
            is_in_container = True
        elif _TRANSFORM_BASE_CLASSES.fullmatch(owner):  # only a deeper frame names the subclass
            is_in_base_class = True
        elif _is_a_transform(call, is_in_container, is_in_base_class):
            return owner or call.function
    return "other transforms" if is_in_container or is_in_base_class else None


def _is_a_transform(call: Call, is_in_container: bool, is_in_base_class: bool) -> bool:
    if call.is_own:
        return is_in_container or call.function.endswith((".__call__", ".forward"))
    return bool(_TRANSFORM_MODULES.search(call.module) and (_class_of(call) or not is_in_base_class))


def is_in_library_transform(stack: Stack) -> bool:
    return any(_TRANSFORM_MODULES.search(call.module) for call in stack.callees)


def split(stacks: Sequence[Stack], loader: Loader) -> dict[ItemPart, list[Stack]]:
    """Groups the stacks by loading stage, slowest first."""
    return sampled.grouped(stacks, lambda stack: classify(stack, loader))
