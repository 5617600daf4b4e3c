from datetime import timedelta

import numpy as np
import pytest

import graphkiln
from graphkiln.measurement.budget import latency_seconds
from graphkiln.profiling.batches import advice, sweep
from graphkiln.profiling.batches.inputs import Inputs
from graphkiln.profiling.batches.steps import explain_step
from graphkiln.profiling.runs import Run
from graphkiln.runtime import Model
from graphkiln.runtime.format.formulas import evaluate
from graphkiln.runtime.model import engine_of, file_of
from tests.cli import models as encoders
from tests.onnx_models import make_model, node, random
from tests.profiling import models
from tests.runtime.models import spec


def scripted(latency, noise=0.01, most=33):
    """Rounds on a machine whose speed drifts by far more than the noise."""
    generator = np.random.default_rng(0)
    drift = generator.uniform(1, 1.5, 40)
    times = {
        x: latency(x) * drift * generator.lognormal(0, noise, 40) for x in sweep.sizes_to_try(most)
    }
    return {size: sweep.Samples(each, each) for size, each in times.items()}


def test_sizes_hold_the_powers_of_two_and_their_neighbours():
    assert [*sweep.sizes_to_try(20)] == [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 20]
    assert [*sweep.sizes_to_try(1)] == [1]


def test_the_advice_is_the_smallest_size_near_the_best_that_meets_the_limit():
    def advised(limit):
        rows = [advice.Measurement(n, 1 + n, 2 + n, n / (1 + n), 0, 0, 9) for n in range(1, 34)]
        return getattr(advice.recommend(rows, limit), "batch", None)

    # 12/13 is the first above 0.95 * 33/34; up to 8, 6/7 is the first above 0.95 * 8/9.
    assert [advised(x) for x in (None, 10, 3, 2.5)] == [12, 6, 1, None]


def test_a_straight_line_has_no_favourites_and_no_steps():
    samples = scripted(lambda n: 5 + n, noise=0.05)
    powers = advice.powers_of_two(samples)
    assert [(x.batch, x.beyond_noise) for x in powers] == [(n, False) for n in (4, 8, 16, 32)]
    assert "no faster" in advice._verdict(powers)
    assert advice.falls(samples) == []


def test_a_staircase_favours_powers_of_two_and_falls_after_them():
    samples = scripted(lambda n: -(-n // 8))
    powers = advice.powers_of_two(samples)
    assert [x.gain for x in powers] == pytest.approx([0, 1 / 2, 1 / 4, 1 / 8], abs=0.015)
    assert advice._verdict(powers).endswith("; within the noise at 4.")
    assert [x[:2] for x in advice.falls(samples)] == [(8, 9), (16, 17), (32, 33), (24, 31)]
    assert advice.falls(samples)[0][2] == pytest.approx(1 - 9 / 16, abs=0.01)


def explained(model, before, after):
    """As if the first kernel had become slow at the larger size."""
    runs = [Run(engine_of(model), models.rows(n), 0, 1) for n in (before, after)]
    runs[1].timings.seconds[0] += 1
    return explain_step(*runs, "batch")


def test_steps_are_explained_by_tiles_and_threads():
    inputs = {"x": (np.float32, ("batch", 64))}
    model = graphkiln.compile(make_model([node("Softmax", "x", "y")], inputs, ["y"]), threads=2)
    [kernel] = file_of(model).manifest.variants[0].kernels
    two = max(n for n in range(1, 5000) if evaluate(kernel.work.tiles, {"batch": n}) == 2)
    text = explained(model, two, two + 1)
    assert f"3 tiles for 2 threads, and had 2 at {two}: the last round leaves 1 thread idle" in text


def test_steps_are_explained_by_register_tiles():
    inputs = {"x": (np.float32, ("batch", 64))}
    source = make_model([node("MatMul", "x,w", "y")], inputs, ["y"], {"w": random(64, 96)})
    model = graphkiln.compile(source, buckets={"batch": range(2, 10)}, threads=1)
    texts = [explained(model, n, n + 1) for n in range(2, 9)]
    assert any("rows take 2 register tiles" in x and x.endswith("took 1.") for x in texts), texts


def test_memory_is_the_least_limit_under_which_a_run_fits():
    model, feeds = models.compiled_layers(), models.rows(100)
    needed = sweep.memory_of_a_run(model, feeds, 0)
    assert needed >= 3 * 100 * 64 * 4
    Model(file_of(model), threads=2, max_memory_bytes=needed).run(feeds)
    with pytest.raises(graphkiln.InputError, match="max_memory_bytes"):
        Model(file_of(model), threads=2, max_memory_bytes=int(needed * 0.98)).run(feeds)


def test_a_source_is_measured_in_the_buckets_that_it_is_advised():
    result = graphkiln.advise_batch(models.layers(), max_batch=5, max_latency="10s", budget=5)
    assert [x.batch for x in result.measurements] == [1, 2, 3, 4, 5]
    best = max(x.throughput for x in result.measurements)
    near = [x.batch for x in result.measurements if x.throughput >= 0.95 * best]
    assert (result.batch, result.flag) == (near[0], f"--bucket batch={near[0]}")
    assert all(0 < x.median <= x.p99 and x.runs >= 9 for x in result.measurements)
    assert [x.batch for x in result.powers_of_two] == [4]
    assert str(result).endswith(result.flag)


def test_a_latency_that_no_size_meets_is_said_so():
    result = graphkiln.advise_batch(models.compiled_layers(), max_latency=1e-9, budget=1)
    assert (result.batch, result.flag) == (None, None)
    assert "No batch size meets" in str(result)
    assert result.measurements[-1].batch < 10


def test_sizes_end_where_memory_does():
    model = Model(file_of(models.compiled_layers()), threads=1, max_memory_bytes=20_000)
    result = graphkiln.advise_batch(model, budget=1)
    assert 4 < result.measurements[-1].batch < 31
    assert "max_memory_bytes" in str(result)


def test_other_inputs_follow_the_shape_of_one():
    arguments = {"shapes": {"ids": ("n", 3)}, "max_batch": 2, "budget": 1}
    result = graphkiln.advise_batch(encoders.encoder(), **arguments)
    assert (result.axis, result.sizes) == ("n", {})
    assert "--shape mask=n,3" in str(result)


def test_another_axis_can_be_the_batch():
    model = graphkiln.compile(encoders.encoder())
    feeds = {"ids": encoders.feeds(2, 3)["ids"]}
    result = graphkiln.advise_batch(model, batch_axis="seq", feeds=feeds, max_batch=4, budget=1)
    assert (result.sizes, result.generated) == ({"batch": 2}, ("mask",))
    with pytest.raises(
        graphkiln.InputError, match=r"'seq' open.*--shape ids=batch,128 --shape mask"
    ):
        graphkiln.advise_batch(model)
    with pytest.raises(graphkiln.InputError, match="open sizes are 'batch' and 'seq'"):
        graphkiln.advise_batch(model, batch_axis="sequence")
    with pytest.raises(graphkiln.OptionError, match="already compiled"):
        graphkiln.advise_batch(model, streams=1)


def test_given_inputs_are_repeated_along_the_batch():
    specs = [spec("x", "int64", 2, "n"), spec("scale", "float32")]
    given = {"x": np.array([[1, 2], [3, 4]]), "scale": np.array(2, np.float32)}
    feeds = Inputs.of(specs, "n", given, {}, 0).at(3)
    assert (feeds["x"].tolist(), feeds["scale"]) == ([[1, 2, 1], [3, 4, 3]], 2)


def test_a_fixed_batch_is_told_how_to_open_it():
    with pytest.raises(graphkiln.InputError, match=r"fixed.*--shape x=batch,64"):
        graphkiln.advise_batch(models.layers(batch=1))
    nodes = [node("Reshape", "x,shape", "a"), node("Relu", "a", "y")]
    built_in = make_model(nodes, {"x": random(1, 2, 3)}, ["y"], {"shape": [1, 6]})
    with pytest.raises(graphkiln.InputError, match="cannot run a batch of 2"):
        graphkiln.advise_batch(built_in, shapes={"x": ("batch", 2, 3)})


def test_latencies():
    for given in ("50ms", " 0.05 s", "50000us", 0.05, timedelta(milliseconds=50)):
        assert latency_seconds(given) == pytest.approx(0.05)
    for given in ("50", "fast", "-1ms", "0ms", 0, True, float("nan")):
        with pytest.raises(graphkiln.OptionError, match="such as 50ms"):
            latency_seconds(given)
