import itertools
from functools import partial

import numpy as np
import pytest

from tests.frontends.onnx.variants import (
    SPECIAL,
    check_refused,
    check_variants,
    fixed_and_open,
    gives,
    in_type,
    other_floats,
    refusals,
    standard,
    variant,
)
from tests.onnx_models import (
    check_model,
    make_model,
    node,
    random,
)

X = random(3, 4, 19)
SIGNED = ["Sum", "Prod", "Max", "Min", "Mean", "L1", "L2", "SumSquare", "LogSumExp"]
ALL = [*SIGNED, "LogSum"]
ALONG_AN_AXIS = ["Softmax", "LogSoftmax", "Hardmax"]


def operand(name):
    return np.abs(X) if name == "LogSum" else X


@fixed_and_open
def test_axes_as_an_input(open_axes):
    choices = [([1], 1), ([-1, 0], 0), (None, 0)]
    check_variants(
        (
            variant(f"Reduce{name}", operand(name), axes, keepdims=keep)
            for name in ALL
            for axes, keep in choices
        ),
        open_axes,
    )


@pytest.mark.parametrize("opset", [7, 12])
def test_axes_as_an_attribute(opset):
    check_variants(
        variant(f"Reduce{name}", operand(name), opset=opset, **attributes)
        for name in ALL
        for attributes in ({}, {"axes": [0, 2], "keepdims": 0})
    )


def test_axes_at_run_time():
    check_variants(variant("ReduceSum", X, np.array([-2]), keepdims=keep) for keep in (0, 1))


def test_no_axes_and_rank_zero():
    check_variants(
        [
            *(variant(f"Reduce{name}", operand(name), [], noop_with_empty_axes=1) for name in ALL),
            *(variant(f"Reduce{name}", np.float32(1.5)) for name in ALL),
        ]
    )


@fixed_and_open
def test_an_empty_axis_gives_the_identity(open_axes):
    identities = {
        "Sum": 0,
        "Prod": 1,
        "Max": -np.inf,
        "Min": np.inf,
        "L1": 0,
        "L2": 0,
        "SumSquare": 0,
        "LogSum": -np.inf,
        "LogSumExp": -np.inf,
        "Mean": np.nan,
    }
    empty = random(2, 0, 3)
    check_variants(
        [
            *(
                variant(
                    f"Reduce{name}", empty, [1], oracle=gives(np.full((2, 1, 3), value, np.float32))
                )
                for name, value in identities.items()
            ),
            variant("ReduceSum", empty, [2]),
            variant("ArgMax", empty, axis=2, oracle=standard),
            *(variant(name, empty, axis=1) for name in ALONG_AN_AXIS),
        ],
        open_axes,
    )


def test_an_open_axis_may_turn_out_empty():
    nodes = [node("ReduceMax", "x,axes", "largest"), node("Softmax", "x", "shares")]
    model = make_model(nodes, {"x": (np.float32, [2, "n"])}, ["largest", "shares"], {"axes": [1]})
    check_model(model, *({"x": random(2, n)} for n in (0, 1, 40)))


def test_nan_and_infinity():
    x = np.stack(np.broadcast_arrays(SPECIAL[:, None], SPECIAL, np.float32(2)), -1)
    with np.errstate(all="ignore"):
        log_sum_exp = np.log(np.exp(x.astype(float)).sum(-1, keepdims=True)).astype(np.float32)
    check_variants(
        [
            *(
                variant(f"Reduce{name}", x, [-1], oracle=standard)
                for name in ("Sum", "Max", "Min", "L2")
            ),
            variant("ReduceLogSumExp", x, [-1], oracle=gives(log_sum_exp)),
            variant("ArgMax", x, axis=-1, oracle=standard),
            variant("ArgMin", x, axis=-1, oracle=standard),
            variant("Softmax", x, oracle=standard),
        ]
    )


def test_integers_and_booleans_are_exact():
    large, small = random(3, 19, dtype=np.int64) + 2**55, random(3, 19, dtype=np.int32)
    truth = random(3, 2, dtype=bool)
    functions = {"Sum": np.sum, "Prod": np.prod, "Max": np.max, "Min": np.min}
    check_variants(
        [
            *(
                variant(
                    f"Reduce{name}",
                    x,
                    [1],
                    keepdims=0,
                    oracle=gives(function(x, 1).astype(x.dtype)),
                )
                for name, function in functions.items()
                for x in (large, large.astype(np.uint64), small.astype(np.int8))
            ),
            variant("ReduceMean", large, [1], keepdims=0, oracle=gives(large.sum(1) // 19)),
            *(variant(f"Reduce{name}", small, [1]) for name in ("Mean", "L1", "L2", "SumSquare")),
            variant("ReduceMax", truth, [1], oracle=standard),
            variant("ReduceMin", truth, [1], oracle=standard),
            variant("ArgMax", large, axis=1, oracle=standard),
        ]
    )


@other_floats
def test_other_float_types_round_once(dtype):
    variants = [variant(f"Reduce{name}", operand(name), [2]) for name in ALL]
    variants += [variant(name, X) for name in (*ALONG_AN_AXIS, "ArgMax")]
    variants.append(variant("ReduceMean", np.full(5000, 100, np.float32)))
    check_variants(in_type(dtype, each) for each in variants)


@fixed_and_open
def test_positions_of_ties(open_axes):
    x = np.round(X)
    settings = itertools.product(("ArgMax", "ArgMin"), (0, -1), (0, 1), (0, 1))
    check_variants(
        (
            variant(name, x, axis=axis, keepdims=keep, select_last_index=last)
            for name, axis, keep, last in settings
        ),
        open_axes,
    )


@fixed_and_open
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_family(opset, open_axes):
    x = np.round(X * 2) + 1000
    check_variants(
        (
            variant(name, x, opset=opset, **axis)
            for name in ALONG_AN_AXIS
            for axis in ({}, {"axis": 0}, {"axis": 1}, {"axis": -1})
        ),
        open_axes,
    )


def test_log_softmax_keeps_a_probability_near_one():
    x = np.float32([[0, -20, -21], [5, 5, -20]])
    exact = x - np.logaddexp.reduce(x.astype(float), 1, keepdims=True)
    check_variants([variant("LogSoftmax", x, atol=0, oracle=gives(exact.astype(np.float32)))])


@fixed_and_open
@pytest.mark.parametrize("name", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_losses(name, open_axes):
    labels, weights = np.abs(random(3, 19, dtype=np.int64)) % 4, np.abs(random(4))
    loss = partial(variant, name, oracle=standard, outputs=1 + name.startswith("Softmax"))
    variants = [loss(X[..., 0], labels[:, 0].astype(np.int32))]
    for reduction in ("none", "sum", "mean"):
        variants += [
            loss(X, labels, reduction=reduction),
            loss(X, labels, weights, reduction=reduction, ignore_index=0),
            loss(X, np.where(labels == 1, -100, labels), reduction=reduction, ignore_index=-100),
        ]
    check_variants(variants, open_axes)


@refusals(
    (variant("ReduceSum", X, [3]), "axis 3 is out of range"),
    (variant("Softmax", X, axis=-4), "axis -4 is out of range"),
    (variant("ArgMax", random(0, 2)), "an empty axis has no argmax"),
    (variant("NegativeLogLikelihoodLoss", random(2, 3), np.array([0, 3])), "out of range"),
    (variant("NegativeLogLikelihoodLoss", random(2, 3), [0, 1, 2]), "one label for each"),
    (variant("SoftmaxCrossEntropyLoss", random(2, 3), [0, 1], reduction="max"), "none, sum, mean"),
)
def test_bad_nodes_are_refused(bad, message):
    check_refused(bad, message)
