"""Number types and kernels that do not suit the hardware."""

from __future__ import annotations

from collections.abc import Iterator

from lightning_prof.analysis.job import Finding, Job
from lightning_prof.analysis.model import model_time
from lightning_prof.store.state import ModelFacts

# Low estimates of the share of the arithmetic that each change saves.
_WITHOUT_EMULATION = 0.5
_IN_FLOAT32 = 0.45
_ON_TENSOR_CORES = 0.3
_MOSTLY = 0.5
_TYPE_OF_DTYPE = {"bfloat16": "bf16", "float16": "fp16"}


def main_dtype(model: ModelFacts) -> str:
    return max(model.parameters, key=model.parameters.__getitem__, default="")


def half_type(job: Job, model: ModelFacts) -> str | None:
    """The half-precision type that the job computes in, if any."""
    precision = job.settings.precision or ""
    if precision.startswith("bf16"):
        return "bf16"
    return "fp16" if precision.startswith("16") else _TYPE_OF_DTYPE.get(main_dtype(model))


def _is_large(job: Job, seconds: float) -> bool:
    return job.matters(seconds, job.limits.setting_share)


def _arithmetic(job: Job) -> str:
    return f"The model's arithmetic takes {job.share(model_time.arithmetic_s(job))}."


def half_without_hardware(job: Job) -> Iterator[Finding]:
    model = job.state.model
    if model is None or model.fast_types is None:
        return
    half = half_type(job, model)
    seconds = model_time.arithmetic_s(job) * _WITHOUT_EMULATION
    if half is None or half in model.fast_types or not _is_large(job, seconds):
        return
    device = "GPU" if job.settings.device == "cuda" else "CPU"
    evidence = f"The model computes in {half}, which this {device} has to emulate. {_arithmetic(job)}"
    if "bf16" in model.fast_types:
        advice = 'Set Trainer(precision="bf16-mixed").'
    elif "fp16" in model.fast_types and device == "GPU":
        advice = 'Set Trainer(precision="16-mixed").'
    else:
        advice = 'Set Trainer(precision="32-true"). It needs more memory.'
    if "16" not in (job.settings.precision or ""):
        advice = "Keep the weights in float32, with model.float(). They need twice the memory."
    yield Finding("setting", "precision", evidence, advice, seconds, effect="numerics")


def float64(job: Job) -> Iterator[Finding]:
    model = job.state.model
    seconds = model_time.arithmetic_s(job) * _IN_FLOAT32
    if model is None or main_dtype(model) != "float64" or not _is_large(job, seconds):
        return
    evidence = f"The model's weights are float64, which is at most half as fast as float32. {_arithmetic(job)}"
    advice = "Unless you need 15 digits, remove .double() and torch.set_default_dtype(torch.float64)."
    if (job.settings.precision or "").startswith("64"):
        advice = 'Unless you need 15 digits, set Trainer(precision="32-true").'
    batches = job.state.batches.get(job.run.main_loop)
    if doubles := [each.name for each in batches.tensors if each.dtype == "float64"] if batches else []:
        advice += f" {doubles[0]} is float64 too, as NumPy makes it: convert it once, with .astype(np.float32)."
    yield Finding("setting", "float64", evidence, advice, seconds, effect="numerics")


def float32_on_gpu(job: Job) -> Iterator[Finding]:
    model = job.state.model
    settings = job.settings
    if model is None or settings.device != "cuda" or not (settings.precision or "").startswith("32"):
        return  # a plain loop may use autocast, which we do not see
    fast = model.fast_types or []
    seconds = model_time.arithmetic_s(job) * _ON_TENSOR_CORES
    if main_dtype(model) != "float32" or settings.tf32 or not fast or not _is_large(job, seconds):
        return
    evidence = f"The GPU is busy with float32, and its half-precision units are idle. {_arithmetic(job)}"
    advice = f'Set Trainer(precision="{"bf16" if "bf16" in fast else "16"}-mixed").'
    if settings.clips_gradients:
        advice += " With gradient clipping, Lightning then refuses an optimiser with fused=True."
    if "tf32" in fast and not is_convolutional(model):  # cuDNN takes TF32 unasked
        advice += ' A smaller step is torch.set_float32_matmul_precision("high"), which uses TF32.'
    yield Finding("setting", "precision", evidence, advice, seconds, effect="numerics")


def is_convolutional(model: ModelFacts) -> bool:
    return model.convolution_parameters > _MOSTLY * sum(model.parameters.values())


def suits_cudnn_benchmark(job: Job) -> bool:
    """It searches anew for each shape, and picks kernels that are not deterministic."""
    model = job.state.model
    batches = job.state.batches.get(job.run.main_loop)
    settings = job.settings
    if model is None or batches is None or settings.device != "cuda" or not is_convolutional(model):
        return False
    return not (settings.cudnn_benchmark or settings.deterministic or batches.other_shapes)


def cudnn_benchmark(job: Job) -> Iterator[Finding]:
    """Only a trial can tell what it saves. Its search takes seconds, so a short run gains nothing."""
    seconds = model_time.arithmetic_s(job)
    if suits_cudnn_benchmark(job) and seconds >= job.limits.cudnn_search_s and job.matters(seconds, _MOSTLY):
        evidence = f"The model is mostly convolutions, on batches of one shape. {_arithmetic(job)}"
        advice = "Set Trainer(benchmark=True), so that cuDNN times its kernels once and takes the fastest."
        yield Finding("setting", "cudnn.benchmark", evidence, advice, None, effect="rounding")
