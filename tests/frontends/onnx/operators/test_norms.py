from functools import partial

import numpy as np

from tests.frontends.onnx.variants import (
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
    random,
)

X, SCALE, BIAS = random(2, 6, 5, 7), random(6, seed=1), random(6, seed=2)
STATISTICS = random(6, seed=3), np.abs(random(6, seed=4))
EPSILON = 2**-6


@fixed_and_open
def test_batch_norm(open_axes):
    norm = partial(variant, "BatchNormalization")
    per_element = [np.abs(random(6, 5, 7, seed=k)) for k in range(4)]
    check_variants(
        [
            *(
                norm(x, SCALE, BIAS, *STATISTICS, epsilon=0.1)
                for x in (X, X[..., 0], X[..., 0, 0], random(2, 6, 2, 3, 2))
            ),
            norm(X, SCALE, BIAS, *STATISTICS, constant=range(1, 5)),
            norm(X[:0], SCALE, BIAS, *STATISTICS, oracle=standard),
            norm(
                X,
                SCALE,
                BIAS,
                *STATISTICS,
                training_mode=1,
                momentum=0.7,
                outputs=3,
                oracle=standard,
            ),
            norm(X, SCALE, BIAS, *STATISTICS, opset=7),
            norm(X, *per_element, spatial=0, opset=7),
        ],
        open_axes,
    )


@fixed_and_open
def test_layer_and_rms_norm(open_axes):
    variants = [
        variant("LayerNormalization", X, random(7)),
        variant("LayerNormalization", X[:0], random(7), oracle=standard),
    ]
    for axis in (0, 2, -1):
        scale, bias = (random(*X.shape[axis:], seed=k) for k in (1, 2))
        variants.append(
            variant("LayerNormalization", X, scale, bias, axis=axis, epsilon=0.1, outputs=3)
        )
        variants.append(variant("RMSNormalization", X, scale, axis=axis, epsilon=0.1, opset=23))
    variants.append(
        variant("LayerNormalization", X, random(5, 1), random(7), axis=2, oracle=standard)
    )
    check_variants(variants, open_axes)


def test_variance_survives_a_large_mean():
    x = random(3, 64) + 4096
    wide = x.astype(float)
    exact = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    norm = partial(
        variant,
        "LayerNormalization",
        x,
        np.ones(64, np.float32),
        oracle=gives(exact.astype(np.float32)),
    )
    check_variants([norm(atol=2e-3), norm(stash_type=11)])


@fixed_and_open
def test_instance_and_group_norm(open_axes):
    check_variants(
        [
            *(
                variant("InstanceNormalization", x, SCALE, BIAS, epsilon=0.1)
                for x in (X, X[..., 0], X[..., :1, :1])
            ),
            *(
                variant("GroupNormalization", X, SCALE, BIAS, num_groups=groups)
                for groups in (1, 3, 6)
            ),
            variant("GroupNormalization", X[..., 0, 0], SCALE, BIAS, num_groups=2, epsilon=0.1),
            variant(
                "GroupNormalization",
                X,
                SCALE[:2],
                BIAS[:2],
                num_groups=2,
                opset=18,
                oracle=standard,
            ),
        ],
        open_axes,
    )


def _local_response(x, size, alpha, beta, bias):
    padded = np.pad(x.astype(float) ** 2, [(0, 0), ((size - 1) // 2, size // 2), (0, 0), (0, 0)])
    energy = sum(padded[:, k : k + x.shape[1]] for k in range(size))
    return (x / (bias + alpha / size * energy) ** beta).astype(x.dtype)


@fixed_and_open
def test_other_norms(open_axes):
    with_zeros = X * np.float32([1, 0])[:, None, None, None]
    even = {"size": 4, "alpha": 0.5, "beta": 0.6, "bias": 2.0}
    check_variants(
        [
            *(
                variant("LpNormalization", with_zeros, p=p, axis=axis)
                for p in (1, 2)
                for axis in (1, -1)
            ),
            variant("MeanVarianceNormalization", X),
            variant("MeanVarianceNormalization", X, axes=[1, 3]),
            variant("LRN", X, size=3),
            variant("LRN", X, size=5, alpha=0.5, bias=2.0),
            variant("LRN", X, **even, oracle=gives(_local_response(X, **even))),
        ],
        open_axes,
    )


def test_nan_stays_in_its_own_row():
    x = random(3, 19)
    x[0, 4], x[1, 7] = np.nan, np.inf
    check_variants([variant("LayerNormalization", x, random(19), oracle=standard)])


@other_floats
def test_other_float_types_round_once(dtype):
    large = X * 300
    variants = [
        variant("BatchNormalization", X, SCALE, BIAS, *STATISTICS, epsilon=EPSILON),
        variant("InstanceNormalization", large, SCALE, BIAS, epsilon=EPSILON),
        variant(
            "GroupNormalization", large, SCALE, BIAS, num_groups=2, epsilon=EPSILON, stash_type=11
        ),
        variant("LpNormalization", large),
    ]
    # The standard's evaluator takes a layer's statistics in float32 only.
    wide = large.astype(dtype).astype(float)
    exact = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + EPSILON)
    layer = variant("LayerNormalization", large, np.ones(7), epsilon=EPSILON)
    check_variants([in_type(dtype, layer, exact), *(in_type(dtype, each) for each in variants)])


@refusals(
    (variant("BatchNormalization", X, SCALE[:5], BIAS, *STATISTICS), "one value for each channel"),
    (variant("BatchNormalization", X, SCALE, BIAS, *STATISTICS, outputs=5, opset=9), "training"),
    (variant("LayerNormalization", X, random(6)), "do not broadcast"),
    (variant("LayerNormalization", X, random(7), axis=4), "axis 4 is out of range"),
    (variant("GroupNormalization", X, SCALE, BIAS, num_groups=4), "4 groups must share"),
    (variant("GroupNormalization", X, SCALE, BIAS, num_groups=0), "cannot make 0 groups"),
    (variant("InstanceNormalization", SCALE, SCALE, BIAS), "a channel axis"),
    (variant("LpNormalization", X, p=0), "order must be positive"),
    (variant("LRN", X, size=0), "at least one channel"),
)
def test_bad_nodes_are_refused(bad, message):
    check_refused(bad, message)
