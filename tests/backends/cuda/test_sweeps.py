"""The fuzzer's graphs and ONNX's node tests, as the CPU back end takes them."""

import numpy as np
import pytest

import graphkiln
from tests.cuda.models import Arbitrary, assert_close, on_gpu
from tests.frontends.onnx.test_node_suite import assert_as_promised
from tests.fuzz.graphs import draw_case
from tests.node_cases import numeric_cases, outcomes

pytestmark = pytest.mark.usefixtures("gpu")
SHARDS = 40
ATTENTION_IN_FLOAT64 = {
    "test_attention_local_window_gqa_rank4_mask",
    "test_flexattention_double",
    "test_flexattention_double_expanded_ver26",
}
# These allow one step of float16 in each element, and tensor cores round inner operands as well.
ATTENTION_IN_FLOAT16 = {
    "test_attention_4d_causal_fp16",
    "test_attention_4d_causal_fp16_expanded",
    "test_attention_4d_fp16",
    "test_linear_attention_fp16",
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
    pytest.importorskip("archspec.cpu", reason="needs archspec: pip install archspec")
    from tests.fuzz import trial

    monkeypatch.setattr(trial, "_compiled", compiled)
    assert trial.examine(draw_case(seed)) is None


@pytest.fixture
def _by_default():
    graphkiln.configure(target="cuda")
    yield
    graphkiln.configure(target=None)


@pytest.mark.full
@pytest.mark.usefixtures("_by_default")
@pytest.mark.parametrize("shard", range(SHARDS))
def test_the_node_tests_of_onnx(shard):
    apart = ATTENTION_IN_FLOAT64 | ATTENTION_IN_FLOAT16
    assert_as_promised(x for x in numeric_cases()[shard::SHARDS] if x.name not in apart)


def named(name):
    return next(case for case in numeric_cases() if case.name == name)


@pytest.mark.full
@pytest.mark.parametrize("name", sorted(ATTENTION_IN_FLOAT64))
def test_the_node_tests_that_are_refused(name):
    with pytest.raises(graphkiln.UnsupportedError, match="it is attention in float64"):
        on_gpu(named(name).model)


@pytest.mark.full
@pytest.mark.usefixtures("_by_default")
@pytest.mark.parametrize("name", sorted(ATTENTION_IN_FLOAT16))
def test_the_node_tests_that_tensor_cores_miss_by_rounding(name):
    for found, expected in outcomes(named(name)):
        assert found.dtype == expected.dtype
        assert_close(found, expected, 2 * float(np.finfo(np.float16).eps))
