"""Computing in another type of number. The estimates take the time of the arithmetic, from a run or from a trace."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_prof.analysis.job import Job
from lightning_prof.analysis.model import model_time
from lightning_prof.remedies.records import Edit, Remedy, Setting
from lightning_prof.store.state import ModelFacts

# Shares of the arithmetic. Tensor Cores are several times as fast, but casts and the other operators cost some.
_SAVED_BY_A_FASTER_TYPE = 0.5
_SAVED_BY_TF32 = 0.3
_HALF_TYPES = {"bfloat16": "bf16", "float16": "fp16"}


def main_dtype(model: ModelFacts) -> str:
    return max(model.parameters, key=model.parameters.__getitem__, default="")


def half_type(job: Job, model: ModelFacts) -> str | None:
    """The half-precision type that the job computes in, if any."""
    precision = job.settings.precision or ""
    if precision.startswith("bf16"):
        return "bf16"
    return "fp16" if precision.startswith("16") else _HALF_TYPES.get(main_dtype(model))


def mixed(has_bf16: bool, arithmetic_s: float | None = None) -> Setting:
    return Setting(
        {"precision": "bf16-mixed" if has_bf16 else "16-mixed"},
        saving_s=None if arithmetic_s is None else _SAVED_BY_A_FASTER_TYPE * arithmetic_s,
        effect="numerics",
        caveat="Check on a whole run that the model converges as well in mixed precision.",
    )


def from_float64(is_a_setting: bool, arithmetic_s: float | None = None) -> Remedy:
    """`is_a_setting`: the host converts the model, and not the script."""
    saving_s = None if arithmetic_s is None else _SAVED_BY_A_FASTER_TYPE * arithmetic_s
    caveat = "float32 keeps 7 digits, where float64 keeps 15."
    if is_a_setting:
        return Setting({"precision": "32-true"}, saving_s=saving_s, effect="numerics", caveat=caveat)
    text = "Remove .double() and torch.set_default_dtype(torch.float64), or call .float() on the model and its inputs."
    return Edit(text, saving_s=saving_s, effect="numerics", caveat=caveat)


def for_float64(job: Job, model: ModelFacts) -> Iterator[Remedy]:
    if main_dtype(model) == "float64":
        yield from_float64((job.settings.precision or "").startswith("64"), model_time.arithmetic_s(job))


def for_emulated_half(job: Job, model: ModelFacts) -> Iterator[Remedy]:
    half = half_type(job, model)
    if half is None or model.fast_types is None or half in model.fast_types:
        return
    arithmetic_s = model_time.arithmetic_s(job)
    saving_s = _SAVED_BY_A_FASTER_TYPE * arithmetic_s
    if "16" not in (job.settings.precision or ""):
        text = "Keep the weights in float32, with model.float(). They need twice the memory."
        yield Edit(text, saving_s=saving_s, effect="numerics")
    elif _has_fast_half(job, model):
        yield mixed("bf16" in model.fast_types, arithmetic_s)
    else:
        yield Setting({"precision": "32-true"}, saving_s=saving_s, effect="numerics", caveat="It needs more memory.")


def for_float32(job: Job, model: ModelFacts) -> Iterator[Setting]:
    if half_type(job, model) is not None or main_dtype(model) != "float32":
        return
    arithmetic_s = model_time.arithmetic_s(job)
    if model.fast_types is None or _has_fast_half(job, model):
        remedy = mixed(model.fast_types is None or "bf16" in model.fast_types, arithmetic_s)
        if job.settings.clips_gradients and job.dialect.refuses_fused_clipping:
            remedy = remedy.with_remark(
                "With gradient clipping, the Trainer then refuses an optimiser with fused=True."
            )
        yield remedy
    # cuDNN takes TF32 for convolutions unasked.
    if "tf32" in (model.fast_types or ()) and not job.settings.tf32 and not model_time.is_convolutional(model):
        remarks = ("That uses TF32, and is a smaller step than mixed precision.",)
        saving_s = _SAVED_BY_TF32 * arithmetic_s
        yield Setting({"matmul_precision": "high"}, saving_s=saving_s, effect="numerics", remarks=remarks)


def _has_fast_half(job: Job, model: ModelFacts) -> bool:
    """On a CPU, mixed precision is always bf16."""
    fast = model.fast_types or ()
    return "bf16" in fast or ("fp16" in fast and job.settings.device == "cuda")
