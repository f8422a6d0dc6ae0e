"""Classify and shorten kernel names."""

from __future__ import annotations

import functools
import re

from lightning_prof.store.trace_figures import PRODUCTS

# The first pattern that matches gives the class.
_CLASSES = {
    "layout": r"nchwToNhwc|nhwcToNchw|transpose|tensorTransform|AddPadding|SubTensorOp|CatArray|_copy_kernel",
    "compiled": r"^triton_(poi|red|per|for)",
    "optimizer": r"multi_tensor_apply|fused_adam|fused_sgd",
    "attention": r"flash|fmha|attention|attn|sdpa",
    "normalization": r"norm|(?<![a-z])bn_|GammaBeta",
    "convolution": r"conv(?!ert)|[wd]grad|fprop|winograd|igemm|implicit_gemm|cudnn|miopen|im2col|col2im|fft|cgemm",
    "matmul": r"gemm|gemv|^Cijk_|nvjet|matmul|cutlass|splitKreduce|^triton_(tem|b?mm)",
    "indexing": r"index|gather|scatter|embedding|sort|topk|scan",
    "reduction": r"reduce|softmax|pool|nll_loss|(?<![a-z])sum",
    "elementwise": r"elementwise|pointwise|dropout|fill",
}
_PATTERNS = {name: re.compile(pattern, re.IGNORECASE) for name, pattern in _CLASSES.items()}
CLASSES = (*_CLASSES, "collective", "other")
# The shapes of Tensor Core instructions, as NVIDIA's and AMD's libraries write them.
_TENSOR_CORES = re.compile(
    r"[hsid](884|1688|16816|8816|16832)|[hwgi]mma|tensorop|nvjet|tf32|_MI\d+x\d+|xdl|mfma|_wt\d+x\d+x\d+", re.IGNORECASE
)
_NO_TENSOR_CORES = re.compile(r"ffma|simt|_sgemm|scudnn|gemv")
_IMPLIES_TENSOR_CORES = re.compile(r"flash|fmha|attn_fwd|bf16|fp16|f16|fp8|e4m3", re.IGNORECASE)
_NOISE = re.compile(r"^void |\(anonymous namespace\)::|\b(at::native|at::detail|at|c10|std)::")
_FUNCTOR = re.compile(r"\w*(Functor\w*|Ops?|_kernel_cuda|_kernel_impl|_cuda_out|_kernel)\b")
_MAX_NAME_LENGTH = 120


@functools.lru_cache(maxsize=4096)
def class_of(name: str) -> str:
    base = _base_name(name)
    for text in (base, name):  # template arguments name much that the kernel does not do
        if found := next((kind for kind, pattern in _PATTERNS.items() if pattern.search(text)), None):
            return "layout" if found == "elementwise" and "copy" in name else found
    return "other"


def uses_tensor_cores(name: str) -> bool:
    if class_of(name) not in PRODUCTS or _NO_TENSOR_CORES.search(name):
        return False
    return bool(_TENSOR_CORES.search(name) or _IMPLIES_TENSOR_CORES.search(name))


def short_name(name: str) -> str:
    """A kernel's name without its arguments. torch's generic kernels keep the name of the functor that they apply."""
    base = _base_name(name)
    inside = _NOISE.sub("", name)[len(base) :]
    if base.startswith("cutlass::") and (match := re.match(r"<(\w+)", inside)):
        return match[1][:_MAX_NAME_LENGTH]
    functors = [match[0] for match in _FUNCTOR.finditer(inside) if not match[0].startswith("gpu_kernel")]
    specific = [
        each for each in functors if not each.endswith(("aryFunctor", "ReduceOp", "MetadataFunctor"))
    ] or functors
    is_generic = re.search(r"elementwise|reduce_kernel|multi_tensor", base)
    return (f"{base}<{specific[0]}>" if specific and is_generic else base)[:_MAX_NAME_LENGTH]


@functools.lru_cache(maxsize=4096)
def _base_name(name: str) -> str:
    """A kernel's name up to its template or call arguments."""
    return re.split(r"[<(]", _NOISE.sub("", name), maxsplit=1)[0] or name
