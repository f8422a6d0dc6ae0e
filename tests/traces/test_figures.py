"""What is measured and found in traces whose answers are known."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_traces import ADD, ALL_REDUCE, GEMM, HALF_GEMM, Made, numbered, training

from lightning_prof import load_trace
from lightning_prof.traces import kernels

PARTS = ("compute_s", "exposed_communication_s", "exposed_copy_s", "idle_s")


def read(made):
    report = load_trace(made.save()).to_dict()
    json.dumps(report, allow_nan=False)
    return report["traces"][0] | {"findings": report["findings"]}


def us(rows, key="total_s"):
    return {row["name"]: round(row[key] * 1e6) for row in rows if row[key]}


@given(st.lists(st.tuples(st.sampled_from("kcm"), st.integers(0, 60), st.integers(1, 25)), min_size=1, max_size=12))
def test_the_parts_are_those_of_counting_each_microsecond(events):
    made = Made()
    covered = {kind: set() for kind in "kcm"}
    for stream, (kind, start, duration) in enumerate(events):
        made.now = 1_700_000_000_000_000 + start
        name = {"k": GEMM, "c": ALL_REDUCE, "m": "Memcpy HtoD (Pageable -> Device)"}[kind]
        made.launch(name, duration, stream, ties={}, category="gpu_memcpy" if kind == "m" else "kernel")
        covered[kind] |= set(range(start, start + duration))
    busy = set().union(*covered.values())
    exposed = [covered["k"], covered["c"] - covered["k"], covered["m"] - covered["k"] - covered["c"]]
    trace = read(made)
    assert [round(trace[key] * 1e6) for key in PARTS] == [*map(len, exposed), max(busy) + 1 - min(busy) - len(busy)]
    assert sum(each["idle_s"] for each in trace["idle"]) == pytest.approx(trace["idle_s"])
    assert trace["without_launch"] == len(events)
    assert "had no launch in the file" in trace["notes"][-1]


def test_kernels_by_step_phase_module_block_and_operator():
    trace = read(training())
    assert [(each["kernels"], round(each["kernel_s"] * 1e6)) for each in trace["steps"]] == [(5, 6100)] * 4
    assert us(trace["by_phase"]) == {"backward": 16000, "forward": 8000, "optimizer": 400}
    assert us(trace["by_module"]) == {"net.0": 12000, "net.1": 12000}
    assert us(trace["by_module"], "backward_s") == {"net.0": 8000, "net.1": 8000}
    assert (us(trace["by_block"])["net"], us(trace["by_type"])) == (24000, {"Linear": 24000})
    assert us(trace["operators"], "self_device_s") == {"aten::mm": 24000, "aten::add_": 400}
    assert us(trace["by_class"]) == {"matmul": 24000, "elementwise": 400}
    (products,) = trace["arithmetic"]
    assert products["flops_per_s"] == pytest.approx(16 * 2 * 1024 * 2048 * 512 / 0.024)


def test_compute_in_float32_is_told_of_precision_and_in_half_it_is_not():
    plain = read(training())
    assert (plain["bound"], plain["tensor_core_share"], GEMM in plain["verdict"]) == ("compute", 0, True)
    assert "bf16-mixed" in plain["findings"][0]["advice"]
    half = read(training(kernel=HALF_GEMM))
    assert (half["findings"], half["tensor_core_share"]) == ([], pytest.approx(24 / 24.4))


@pytest.mark.parametrize(("step", "words"), [("SingleDeviceStrategy", "in the Trainer"), ("Loop", "torch.autocast")])
def test_advice_is_in_the_words_of_the_host_that_left_its_ranges(step, words):
    def mark(made):
        with made.range(f"[pl][profile][Strategy]{step}.training_step"):
            made.wait(1)

    assert words in read(training(after_step=mark))["findings"][0]["advice"]


def test_reordering_channels_is_a_finding():
    made = training(kernel=HALF_GEMM, after_step=lambda made: made.launch("cudnn::ops::nchwToNhwcKernel", 2000))
    assert [(each["culprit"], each["saving_s"]) for each in read(made)["findings"]] == [("channels_last", 0.008)]


def test_a_slow_loader():
    trace = read(training(loading_us=20_000))
    assert (trace["bound"], trace["findings"][0]["kind"]) == ("input", "data")
    assert trace["findings"][0]["saving_s"] == pytest.approx(3 * 0.0139, rel=0.02)
    assert "num_workers" in trace["findings"][0]["advice"]


def test_small_kernels():
    trace = read(training(kernel_us=1))
    assert (trace["bound"], trace["findings"][0]["culprit"]) == ("launch", "small kernels")


def test_a_synchronisation_with_its_operator_and_line():
    def log(made):
        with made.frame("/jobs/train.py(42): log_loss"), made.inside("aten::item"), made.inside("aten::_local"):
            made.synchronise()
        made.wait(4000)

    trace = read(training(after_step=log))
    finding = trace["findings"][0]
    assert (trace["bound"], finding["kind"], finding["culprit"]) == ("sync", "host_sync", "aten::item")
    assert (finding["stack"][0]["file"], finding["stack"][0]["line"]) == ("/jobs/train.py", 42)


def test_the_allocator():
    trace = read(training(after_step=lambda made: made.call("cudaFree", 30_000)))
    assert (trace["idle"][0]["cause"], trace["findings"][0]["culprit"]) == ("allocator", "cudaFree")


def test_a_collective_takes_its_kernels_time_and_belongs_to_no_layer():
    made = Made()
    with made.module("head"):
        made.operator("aten::mm", GEMM, 100, **numbered(5))
    with made.backward_of(5):
        made.operator("aten::mm", GEMM, 200)
        made.all_reduce(40_000)
    trace = read(made)
    (collective,) = trace["collectives"]
    assert (collective["name"], collective["bytes"], collective["total_s"]) == ("all_reduce", 4_000_000, 0.04)
    assert collective["bytes_per_s"] == pytest.approx(1e8)
    assert 0 < collective["overlap_share"] < 0.01
    assert (us(trace["by_module"]), trace["bound"]) == ({"head": 300}, "communication")


def test_a_triton_kernel_counts_once_and_a_replay_belongs_to_its_module():
    made = Made()
    made.operator("triton_poi_fused_add_0", "triton_poi_fused_add_0", 500)
    with made.module("decoder", "Decoder"):
        ties = made.call("cudaGraphLaunch")
        for _ in range(3):
            made.launch(GEMM, 100, ties=ties)
    trace = read(made)
    assert us(trace["operators"], "self_device_s") == {"triton_poi_fused_add_0": 500, "cudaGraphLaunch": 300}
    assert (us(trace["by_module"]), trace["replayed_s"]) == ({"decoder": 300}, pytest.approx(0.0003))


def test_a_module_is_named_by_its_place_and_not_by_a_later_call_alone():
    made = Made()
    for outer in ("checkpoint.py(1): recompute", "nn.Module: Net_0"):
        with made.frame(outer), made.frame("nn.Module: Block_0"):
            made.operator("aten::mm", GEMM, 100)
    assert us(read(made)["by_module"]) == {"Net_0.Block_0": 200}


def test_across_ranks_waiting_is_split_from_transfer():
    for rank in (0, 1):
        made = Made(rank)
        for _ in range(3):
            made.launch(ADD, 1000 + 5000 * rank)
            made.now = made.free_at[7]
            made.all_reduce(5500 - 5000 * rank)
            made.now = made.free_at[20]
        made.save(f"ranks/{'ba'[rank]}.json.gz")
    report = load_trace("ranks").to_dict()
    waits = {
        each["rank"]: (each["waiting_s"], each["transfer_s"], each["last"]) for each in report["across_ranks"]["ranks"]
    }
    assert waits == {0: pytest.approx((0.015, 0.0015, 0)), 1: pytest.approx((0, 0.0015, 3))}
    assert (report["findings"][0]["kind"], report["findings"][0]["rank"]) == ("straggler", 1)


def test_without_device_events_it_is_the_hosts_view():
    made = training(loading_us=5000)
    made.events = [each for each in made.events if each["cat"] not in ("kernel", "cuda_runtime")]
    trace = read(made)
    assert (trace["bound"], trace["span_s"], len(trace["steps"])) == (None, None, 4)
    assert "the host's view" in trace["verdict"]
    assert trace["findings"][0]["kind"] == "data"


@pytest.mark.parametrize(
    ("name", "kind", "on_cores"),
    [
        (GEMM, "matmul", False),
        (HALF_GEMM, "matmul", True),
        (ADD, "elementwise", False),
        ("void pytorch_flash::flash_fwd_kernel<Traits>(Params)", "attention", True),
        ("Cijk_Alik_Bljk_BBS_BH_MT256x192x64_MI16x16x1", "matmul", True),
        ("void cudnn::bn_bw_1C11_kernel_new<float>(float)", "normalization", False),
    ],
)
def test_what_a_kernels_name_tells(name, kind, on_cores):
    assert (kernels.class_of(name), kernels.uses_tensor_cores(name)) == (kind, on_cores)


def two_ranks(folder, first_step, late_us, computes_meanwhile=False):
    for rank in (0, 1):
        made = Made(rank)
        with made.step(first_step), made.backward_of(1):
            made.launch(ADD, 1000 + late_us * rank)
            made.now = made.free_at[7]
            made.all_reduce(100 + late_us * (1 - rank))
            if computes_meanwhile:
                made.launch(ADD, 100 + late_us * (1 - rank))
        made.save(f"{folder}/{rank}.{first_step}.json")


def test_a_stragglers_saving_is_the_others_exposed_wait_in_the_latest_window():
    two_ranks("late", 2, 0)
    two_ranks("late", 12, 9000)
    report = load_trace("late").to_dict()
    assert (report["findings"][0]["rank"], report["findings"][0]["saving_s"]) == (1, pytest.approx(0.009))
    assert "0.12.json" in report["notes"][0]
    two_ranks("hidden", 2, 9000, computes_meanwhile=True)
    assert load_trace("hidden").to_dict()["findings"] == []


@pytest.mark.parametrize(
    ("left_out", "kind"), [(["cuda_runtime"], "data"), (["cuda_runtime", "cpu_op", "user_annotation"], "device_idle")]
)
def test_long_gaps_without_launches_are_not_small_kernels(left_out, kind):
    made = training(loading_us=30_000)
    made.events = [each | {"args": {}} for each in made.events if each["cat"] not in left_out]
    finding = read(made)["findings"][0]
    assert (finding["kind"], "CUDA graph" in finding["advice"]) == (kind, False)


def test_a_device_that_pauses_between_queued_kernels_is_not_bound_by_compute():
    made = Made()
    for _ in range(20):
        made.launch(ADD, 100)
        made.free_at[7] += 900
    trace = read(made)
    assert (trace["bound"], trace["findings"][0]["culprit"]) == ("launch", "queued kernels")


def test_kernels_that_overlap_save_no_more_than_the_trace_and_float64_is_named():
    made = Made()
    for stream in range(3):
        made.launch(GEMM, 100_000, stream)
    assert read(made)["findings"][0]["saving_s"] == pytest.approx(0.05, rel=0.01)
    made = Made()
    made.operator("aten::mm", "dgemm", 5000, **{"Input Dims": [[8, 8], [8, 8]], "Input type": ["double"] * 2})
    assert [each["culprit"] for each in read(made)["findings"]] == ["float64"]


def test_steps_that_end_inside_a_range_count_no_time_twice():
    made = Made()
    for _ in range(3):
        with made.range("Optimizer.step#SGD.step"), made.inside("aten::mm"):
            made.wait(1000)
    made.events += [made.events[1] | {"name": f"ProfilerStep#{n}", "ts": 1200 + 1004 * n, "dur": 1004} for n in (0, 1)]
    trace = read(made)
    assert sum(each["total_s"] for each in trace["by_phase"]) == pytest.approx(trace["host_s"])
    assert len(trace["steps"]) == 2
