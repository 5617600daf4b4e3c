from datetime import timedelta

import numpy as np
import pytest

import graphkiln
from graphkiln.runtime.timing import Event
from graphkiln.tuning.budget import seconds_of
from graphkiln.tuning.race import Ratio, race, shares
from graphkiln.tuning.workloads import checked_feeds, workloads
from tests.cli import models

SPECS = [graphkiln.TensorSpec(x, np.dtype("int64"), ("batch", "seq")) for x in ("ids", "mask")]
TYPICAL = {"batch": 1, "seq": 128}


def test_a_run_is_dealt_out_to_its_kernels():
    spans = [(0, 0, 0, 2), (0, 0, 1, 3), (1, 0, 4, 10), (2, 0, 6, 8), (0, 1, 11, 12)]
    events = [Event(kernel, stage, 0, 1, start, end) for kernel, stage, start, end in spans]
    # Kernel 1 pays for the wait before it, and shares two seconds with kernel 2.
    assert shares(events, 4).tolist() == [3 + 2, 7 - 1, 1, 0]
    assert shares([], 2).tolist() == [0, 0]


def test_noise_is_seldom_a_win_and_a_gain_mostly_is():
    draw = np.random.default_rng(0)

    def wins(ratio):
        drift = np.exp(draw.normal(0, 0.3, 15))
        old, new = (
            drift * np.exp(draw.normal(0, 0.02, (2, 15))) * (1 + (draw.random((2, 15)) < 0.1))
        )
        return Ratio.of(new * ratio, old).is_faster(2, 0.01)

    assert sum(wins(1) for _ in range(500)) < 30
    assert sum(wins(0.93) for _ in range(500)) > 470


def test_each_workload_times_only_its_own_plan():
    loads = workloads(SPECS, {}, TYPICAL, [{"seq": 4}], 0)
    with graphkiln.compile(models.encoder(), buckets={"seq": [4]}) as model:
        for times in race([model, model], loads, 3, 0, unobserved=True):
            assert times.runs.shape == (3, 2)
            assert ((times.kernels > 0).sum(axis=1) == 1).all()


@pytest.mark.parametrize(
    ("given", "buckets", "lengths", "generated"),
    [
        (None, [], [128], [2]),
        (7, [], [7], [1]),
        (None, [32, 128, 127], [32, 128, 127, 126], [2, 2, 2, 2]),
        (7, [7, 32], [7, 32, 6], [1, 2, 2]),
        (1, [1], [1, 2], [1, 2]),
    ],
)
def test_workloads_cover_the_buckets_and_the_general_code(given, buckets, lengths, generated):
    feeds = checked_feeds({"ids": [[3] * given]} if given else {}, SPECS)
    loads = workloads(SPECS, feeds, TYPICAL, [{"seq": x} for x in buckets], 0)
    assert [{y.shape for y in x.feeds.values()} for x in loads] == [{(1, n)} for n in lengths]
    assert [len(x.generated) for x in loads] == generated


def test_budgets():
    good = {300: 300, 0.5: 0.5, "90": 90, "90s": 90, " 5 MIN": 300, "1h30m": 5400, ".5m": 30}
    assert {x: seconds_of(x) for x in good} == good
    assert seconds_of(timedelta(minutes=2)) == 120
    for bad in (
        0,
        -1,
        True,
        None,
        float("nan"),
        float("inf"),
        "",
        "5 weeks",
        "1h30",
        "5ms",
        "1,5m",
    ):
        with pytest.raises(graphkiln.OptionError, match="a length of time"):
            seconds_of(bad)
