import numpy as np
import pytest

import graphkiln
from graphkiln.measurement.workloads import checked_feeds, workloads

SPECS = [graphkiln.TensorSpec(x, np.dtype("int64"), ("batch", "seq")) for x in ("ids", "mask")]
TYPICAL = {"batch": 1, "seq": 128}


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
