"""The whole report of a trace, beside `json.load` alone and Holistic Trace Analysis. Each runs in a new process."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

KERNELS = {
    "aten::mm": "sm80_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x32_stage4_warpsize2x2x1_tensor16x8x16_kernel",
    "aten::add_": "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>, "
    "at::detail::Array<char*, 3> >(int, at::native::CUDAFunctor_add<float>, at::detail::Array<char*, 3>)",
    "aten::native_layer_norm": "void at::native::vectorized_layer_norm_kernel<float, float>(int, float, float const*)",
}
LAUNCHES_A_STEP = 2000
# Imports are left out of the time, and count in the memory.
PROGRAMS = {
    "ours": ("from lightning_prof import load_trace", "trace = load_trace(path); trace.summary(); trace.to_dict()"),
    "json.load": ("import gzip", "kept = json.load((gzip.open if path.endswith('.gz') else open)(path))"),
    "HTA": (
        "from hta.trace_analysis import TraceAnalysis",
        "a = TraceAnalysis({0: path}, os.path.dirname(path)); a.get_temporal_breakdown(False); "
        "a.get_gpu_kernel_breakdown(False); a.get_idle_time_breakdown(visualize=False); a.get_comm_comp_overlap(False)",
    ),
}


def event(category, name, process, thread, start_us, duration_us, args):
    """As torch lays it out."""
    return (
        f'  {{\n    "ph": "X", "cat": "{category}", "name": "{name}", "pid": {process}, "tid": {thread},\n'
        f'    "ts": {start_us:.3f}, "dur": {duration_us:.3f},\n    "args": {{\n      {args}\n    }}\n  }},\n'
    )


def flow(side, number, process, thread, at_us):
    return (
        f'  {{\n    "ph": "{side}", "id": {number}, "pid": {process}, "tid": {thread}, "ts": {at_us:.3f},\n'
        '    "cat": "ac2g", "name": "ac2g"\n  },\n'
    )


def launch(number, now_us, chance):
    """A range around an operator with shapes, its call, its kernel, and the arrow between those."""
    operator = chance.choice(list(KERNELS))
    width = 64 * chance.randint(1, 40)
    is_backward = number % LAUNCHES_A_STEP >= LAUNCHES_A_STEP // 2
    thread = 91 + is_backward
    outer = f"[pl][module]torch.nn.Linear: net.{number % 100}"
    if is_backward:
        outer = "autograd::engine::evaluate_function: MmBackward0"
    sequence = f'"Sequence number": {number - is_backward * LAUNCHES_A_STEP // 2}, "Fwd thread id": {int(is_backward)}'
    shapes = (
        f'"Concrete Inputs": ["", ""], "Input type": ["c10::BFloat16", "c10::BFloat16"], "Input Strides": '
        f'[[{width}, 1], [768, 1]], "Input Dims": [[4096, {width}], [{width}, 768]], "Ev Idx": {number}'
    )
    ties = f'"External id": {2 * number + 2}, "correlation": {number + 1}'
    grid = (
        '"queued": 0, "device": 0, "context": 1, "stream": 7, "registers per thread": 128, "shared memory": 49152, '
        '"blocks per SM": 7.111111, "warps per SM": 28.444445, "grid": [768, 1, 1], "block": [128, 1, 1], '
        '"est. achieved occupancy %": 25'
    )
    return (
        event("cpu_op", outer, 90, thread, now_us, 28, f'"External id": {2 * number + 1}, {sequence}')
        + event(
            "cpu_op", operator, 90, thread, now_us + 2, 24, f'"External id": {2 * number + 2}, {sequence}, {shapes}'
        )
        + event("cuda_runtime", "cudaLaunchKernel", 90, thread, now_us + 10, 6, f'{ties}, "cbid": 211')
        + flow("s", number + 1, 90, thread, now_us + 10)
        + event("kernel", KERNELS[operator], 0, 7, now_us + 18, chance.uniform(5, 29), f"{ties}, {grid}")
        + flow("f", number + 1, 0, 7, now_us + 18)
    )


def make(path, size_bytes):
    chance = random.Random(0)
    with open(path, "w") as file:
        file.write('{"distributedInfo": {"rank": 0}, "deviceProperties": [{"id": 0, "name": "NVIDIA A100"}],\n')
        file.write('"traceEvents": [\n')
        step = 0
        while file.tell() < size_bytes:
            first = step * LAUNCHES_A_STEP
            name = f"ProfilerStep#{step}"
            file.write(
                event("user_annotation", name, 90, 91, 1e9 + 30 * first - 1, 30 * LAUNCHES_A_STEP, '"Ev Idx": 0')
            )
            file.writelines(launch(each, 1e9 + 30 * each, chance) for each in range(first, first + LAUNCHES_A_STEP))
            step += 1
        file.write('  {"name": "Record Window End", "ph": "i", "s": "g", "pid": "", "tid": "", "ts": 2e9}\n]}\n')


def measure(python, program, path):
    """Seconds, and the peak of memory in bytes."""
    imports, work = PROGRAMS[program]
    code = (
        f"import json, os, resource, sys, time; {imports}; path = sys.argv[1]; start = time.perf_counter(); {work}; "
        "print(json.dumps([time.perf_counter() - start, 1024 * resource.getrusage(0).ru_maxrss]), flush=True); "
        "os._exit(0)"
    )
    done = subprocess.run([python, "-c", code, path], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{program} failed on {path}:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def compare(path, pythons, rounds):
    results = [{name: measure(python, name, path) for name, python in pythons.items()} for _ in range(rounds)]
    print(f"{Path(path).name}, {os.path.getsize(path) / 1e6:,.0f} MB")
    for name in pythons:
        seconds, peak_bytes = (statistics.median(each[name][index] for each in results) for index in (0, 1))
        ratios = [each[name][0] / each["ours"][0] for each in results]
        spread = f"{statistics.median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f}) our time"
        print(f"  {name:10}{seconds:7.2f} s {peak_bytes / 1e6:7,.0f} MB   {spread}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", help="your own; without any, traces of three sizes are made")
    parser.add_argument("--hta-python", help="a Python that has HolisticTraceAnalysis")
    arguments = parser.parse_args()
    alone = {"ours": sys.executable}
    everyone = alone | {"json.load": sys.executable} | ({"HTA": arguments.hta_python} if arguments.hta_python else {})
    for given in arguments.traces:
        compare(os.path.abspath(given), everyone, 3)
    for megabytes, pythons, rounds in (
        [] if arguments.traces else [(100, everyone, 3), (500, everyone, 1), (2000, alone, 1)]
    ):
        with tempfile.TemporaryDirectory() as folder:
            make(made := os.path.join(folder, "made.json"), megabytes * 10**6)
            compare(made, pythons, rounds)
