import numpy as np

import graphkiln
from graphkiln.measurement.workloads import workloads
from graphkiln.runtime.timing import Event
from graphkiln.tuning.race import kernel_seconds, race
from tests.cli import models

SPECS = [graphkiln.TensorSpec(x, np.dtype("int64"), ("batch", "seq")) for x in ("ids", "mask")]
TYPICAL = {"batch": 1, "seq": 128}


def test_a_run_is_dealt_out_to_its_kernels():
    spans = [(0, 0, 0, 2), (0, 0, 1, 3), (1, 0, 4, 10), (2, 0, 6, 8), (0, 1, 11, 12)]
    events = [Event(kernel, stage, 0, 1, start, end) for kernel, stage, start, end in spans]
    # Kernel 1 pays for the wait before it, and shares two seconds with kernel 2.
    assert kernel_seconds(events, 4).tolist() == [3 + 2, 7 - 1, 1, 0]
    assert kernel_seconds([], 2).tolist() == [0, 0]


def test_each_workload_times_only_its_own_plan():
    loads = workloads(SPECS, {}, TYPICAL, [{"seq": 4}], 0)
    with graphkiln.compile(models.encoder(), buckets={"seq": [4]}) as model:
        for times in race([model, model], loads, 3, 0, end_to_end=True):
            assert times.runs.shape == (3, 2)
            assert ((times.kernels > 0).sum(axis=1) == 1).all()
