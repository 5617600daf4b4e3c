"""The fuzzer's graphs and ONNX's node tests, as the CPU back end takes them."""

import pytest

import graphkiln
from tests.cuda.models import Arbitrary, on_gpu
from tests.frontends.test_node_suite import assert_as_promised
from tests.fuzz import trial
from tests.fuzz.graphs import draw_case
from tests.node_cases import numeric_cases

pytestmark = pytest.mark.usefixtures("gpu")
SHARDS = 40
ATTENTION_IN_FLOAT64 = {
    "test_attention_local_window_gqa_rank4_mask",
    "test_flexattention_double",
    "test_flexattention_double_expanded_ver26",
}


def compiled(case, optimize):
    setting = case.setting
    advisers = [] if setting.choices is None else [Arbitrary(setting.choices)]
    options = {"optimize": optimize, "reuse_memory": setting.reuse_memory}
    return on_gpu(case.model, *advisers, max_memory_bytes=2**28, **options)


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(k, marks=pytest.mark.full) for k in range(2, 100))]
)
def test_random_graphs(seed, monkeypatch):
    monkeypatch.setattr(trial, "_compiled", compiled)
    assert trial.examine(draw_case(seed)) is None


@pytest.mark.full
@pytest.mark.parametrize("shard", range(SHARDS))
def test_the_node_tests_of_onnx(shard):
    cases = numeric_cases()[shard::SHARDS]
    for case in (x for x in cases if x.name in ATTENTION_IN_FLOAT64):
        with pytest.raises(graphkiln.UnsupportedError, match="it is attention in float64"):
            on_gpu(case.model)
    graphkiln.configure(target="cuda")
    try:
        assert_as_promised(x for x in cases if x.name not in ATTENTION_IN_FLOAT64)
    finally:
        graphkiln.configure(target=None)
