"""On the stand-in driver, a launch takes a millisecond for each of its programs."""

import os
import shlex
import sys

import numpy as np
import pytest

import graphkiln
from graphkiln.profiling.batches import sweep
from graphkiln.profiling.batches.steps import explain_step
from graphkiln.profiling.counters.table import METRICS
from graphkiln.profiling.presentation import tables
from graphkiln.profiling.runs import Run
from graphkiln.runtime import Model
from graphkiln.runtime.cuda.program import stages_of
from graphkiln.runtime.model import engine_of, file_of
from tests.cuda import standin
from tests.cuda.models import Arbitrary, on_gpu, program_of, repeated, scaled
from tests.onnx_models import make_model, node, random
from tests.profiling import models
from tests.profiling.counters.test_counters import NAMES
from tests.profiling.models import WIDTH, by_node

STAND_IN = f'exec {shlex.quote(sys.executable)} -m tests.profiling.ncu "$@"'


@pytest.fixture
def install_ncu(monkeypatch, tmp_path):
    def install(script=STAND_IN):
        (tmp_path / "ncu").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "ncu").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.setenv("LD_LIBRARY_PATH", standin.environment()["LD_LIBRARY_PATH"])
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


def test_events_give_the_times_and_probes_the_roofline(machine):
    profile = graphkiln.profile(on_gpu(models.layers()), models.rows(40), trace=True, runs=2)
    products = by_node(profile, "first")
    assert (products.calls, products.flops) == (2, 2 * 2 * 40 * WIDTH * WIDTH)
    assert [x.duration for x in profile.launches] == [x.tiles / 1e3 for x in profile.launches]
    assert products.seconds == pytest.approx(sum(x.duration for x in profile.launches[:2]))
    assert products.roofline > 0
    programs = 2 * 32**3 / profile.roofline.peaks["float32"] * 1e3
    assert programs == pytest.approx(round(programs))
    assert "on 132 multiprocessors" in str(profile)
    assert "one at a time" in str(profile)
    assert {
        x["pid"] for x in tables.chrome_trace(profile.launches)["traceEvents"] if x["ph"] == "X"
    } == {1}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_tensor_cores_have_their_own_peak(gpu, dtype):
    if dtype == "int8":
        weights, inputs = {"w": random(64, 32, dtype=np.int8)}, {"x": (np.uint8, (8, 64))}
        model = on_gpu(make_model([node("MatMulInteger", "x,w", "y")], inputs, ["y"], weights))
    else:
        model = on_gpu(models.layers(batch=4), precision=dtype)
    assert graphkiln.profile(model, runs=1).roofline.peaks.keys() == {"float32", dtype}


def test_every_name_gives_figures_or_the_nearest_one(gpu, install_ncu):
    if not standin.IS_REAL:
        install_ncu()
    feeds = {"x": np.ones(8, np.float32), "turns": 6}
    profile = graphkiln.profile(on_gpu(repeated()), feeds, metrics=NAMES, runs=1)
    assert max(kernel.calls for kernel in profile.kernels) >= 6
    for offer in profile.metrics:
        if offer.obstacle:
            assert "no counterpart on this GPU" in offer.obstacle
            assert METRICS[offer.nearest].cuda
        else:
            assert (offer.source, offer.basis) == ("Nsight Compute", "measured")
    for name in ("ipc", "gld_transactions", "l2_read_throughput", "achieved_occupancy"):
        assert all(kernel.metrics[name].min >= 0 for kernel in profile.kernels)


def test_the_two_launches_of_a_split_sum_are_one_kernels(machine, install_ncu):
    install_ncu()
    nodes = [node("MatMul", "x,w", "y", name="split"), node("Neg", "x", "z", name="whole")]
    source = make_model(nodes, {"x": random(4, 512)}, ["y", "z"], {"w": random(512, 16)})
    model = on_gpu(source, Arbitrary(0, "split=4"))
    [stage] = stages_of(program_of(model)[0].cases[0].steps)
    first, second, third = (launch.programs for launch in stage.launches)
    profile = graphkiln.profile(model, metrics="all", runs=1)
    split, whole = (by_node(profile, name).metrics for name in ("split", "whole"))
    assert split["gld_transactions"].avg == 1000 * (first + second)
    assert split["ipc"].avg == pytest.approx(10 + (first**2 + second**2) / (first + second))
    assert whole["flop_count_sp"].avg == 4 * 1000 * third
    assert whole["l2_read_throughput"].avg == 32 * 3 * (10 + third)
    assert whole["achieved_occupancy"].avg == (10 + third) / 100
    assert whole["tex_cache_hit_rate"] is None


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo '==ERROR== ERR_NVGPUCTRPERM - The user does not'; exit 1", "Profile as root"),
        ("echo '==ERROR== Profiling failed'; exit 9", r"status 9\.\n==ERROR== Profiling failed"),
        ("echo '==WARNING== No kernels were profiled.'", "0 launches are not the model's 1"),
    ],
)
def test_a_failure_of_ncu_is_named(machine, install_ncu, script, words):
    install_ncu(script)
    with pytest.raises(graphkiln.TargetError, match=words):
        graphkiln.profile(on_gpu(scaled()), metrics="ipc", runs=1)


def test_without_ncu_there_are_still_times(machine, monkeypatch):
    model = on_gpu(scaled())
    monkeypatch.setenv("PATH", "")
    profile = graphkiln.profile(model, metrics="ipc", runs=1)
    assert "ipc: a GPU's counters need Nsight Compute" in str(profile)
    assert (profile.kernels[0].metrics, profile.kernels[0].seconds) == ({}, 0.001)


def test_a_kernel_without_programs_is_no_launch(machine):
    assert graphkiln.profile(on_gpu(scaled()), {"x": random(0, 4)}, runs=1).kernels == ()


def test_batches_are_advised_with_the_devices_memory(gpu):
    model = on_gpu(scaled(("batch", 64)))
    advice = graphkiln.advise_batch(model, max_batch=2, budget=0.1)
    assert [x.memory_bytes for x in advice.measurements] == pytest.approx([256, 512], rel=0.01)
    assert advice.flag == f"--bucket batch={advice.batch}"

    model, feeds = on_gpu(models.layers()), models.rows(8)
    needed = sweep.memory_of_a_run(model, feeds, 0)
    Model(file_of(model), max_memory_bytes=needed).run(feeds)
    with pytest.raises(graphkiln.InputError, match="max_memory_bytes"):
        Model(file_of(model), max_memory_bytes=int(needed * 0.99)).run(feeds)


def test_sizes_end_where_the_devices_memory_does(machine):
    machine.runs_kernels = False
    model = on_gpu(scaled(("batch", 1024)))
    machine.memory_bytes = sum(x.size for x in machine.all("memory").values()) + 40_000
    advice = graphkiln.advise_batch(model, budget=0.1)
    assert advice.measurements[-1].batch < 5
    assert "too little memory" in str(advice)


def test_steps_are_explained_by_multiprocessors(machine):
    machine.multiprocessors, machine.runs_kernels = 4, False
    inputs = {"x": (np.float32, ("batch", 4096))}
    model = on_gpu(make_model([node("Softmax", "x", "y")], inputs, ["y"]))
    runs = [Run(engine_of(model), {"x": random(n, 4096)}, 0, 1) for n in (4, 5)]
    runs[1].timings.seconds[0] += 1
    text = explain_step(*runs, "batch")
    assert "5 tiles for 4 multiprocessors, and had 4 at 4" in text
    assert "leaves 3 multiprocessors idle" in text
