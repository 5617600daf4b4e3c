import itertools
from functools import partial

import numpy as np
import onnx
import onnxruntime

from tests.frontends.onnx.variants import (
    check_refused,
    check_variants,
    fixed_and_open,
    refusals,
    variant,
)
from tests.onnx_models import (
    assert_same,
    make_model,
    node,
    random,
    reference,
    run,
)

X, SKIP = random(2, 5, 16), random(2, 5, 16, seed=1)
GAMMA, BETA, BIAS = (random(16, seed=k) for k in range(3))
IMAGE, FILTERS = random(2, 4, 6, 7), random(3, 4, 3, 3)
IDS = np.abs(random(2, 5, dtype=np.int32))
fused = partial(variant, domain="com.microsoft")


@fixed_and_open
def test_gelus(open_axes):
    check_variants(
        [
            fused("Gelu", X),
            fused("BiasGelu", X, BIAS),
            fused("FastGelu", X),
            fused("FastGelu", X, BIAS),
            fused("QuickGelu", X),
            fused("QuickGelu", X, alpha=1.0),
        ],
        open_axes,
    )


@fixed_and_open
def test_fused_matmul(open_axes):
    variants = [
        fused("FusedMatMul", X, GAMMA, transB=1),
        fused("FusedMatMul", X, random(3, 16), transB=1),
    ]
    for a, b, batch_a, batch_b in itertools.product((0, 1), repeat=4):
        left, right = random(2, 3, *(4, 5)[:: 1 - 2 * a]), random(2, 3, *(5, 6)[:: 1 - 2 * b])
        left, right = (
            np.moveaxis(x, 2, 0) if moved else x for x, moved in [(left, batch_a), (right, batch_b)]
        )
        variants.append(
            fused(
                "FusedMatMul",
                left,
                right,
                alpha=0.5,
                transA=a,
                transB=b,
                transBatchA=batch_a,
                transBatchB=batch_b,
            )
        )
    check_variants(variants, open_axes)


def test_fused_gemm_and_conv():
    gemm = partial(
        fused, "FusedGemm", X[0], random(3, 16), random(3), transB=1, alpha=0.5, beta=2.0
    )
    conv = partial(fused, "FusedConv", IMAGE, FILTERS, random(3), pads=[1] * 4)
    check_variants(
        [
            *(
                make(activation=name)
                for make in (gemm, conv)
                for name in ("Relu", "Tanh", "Sigmoid")
            ),
            gemm(activation="LeakyRelu", activation_alpha=0.3),
            gemm(activation="HardSigmoid", activation_alpha=0.3, activation_beta=0.4),
            gemm(activation="Selu", activation_alpha=0.3, activation_gamma=2.0),
            conv(activation="LeakyRelu", activation_params=[0.3]),
            conv(activation="Clip", activation_params=[0.0, 6.0]),
            conv(activation="HardSigmoid", activation_params=[0.3, 0.4]),
            conv(random(2, 3, 6, 7), activation="Relu"),
            conv(random(2, 3, 6, 7)),
        ]
    )


@fixed_and_open
def test_norms(open_axes):
    check_variants(
        [
            variant("SimplifiedLayerNormalization", X, GAMMA, epsilon=0.1, outputs=2),
            variant("SimplifiedLayerNormalization", X, SKIP[0], axis=1),
            *(fused("SkipLayerNormalization", X, skip, GAMMA) for skip in (SKIP[:1], SKIP[0])),
            fused("SkipLayerNormalization", X, SKIP, GAMMA, BETA, BIAS, epsilon=0.1, outputs=4),
            fused("SkipSimplifiedLayerNormalization", X[0], SKIP[0], GAMMA),
            fused("SkipSimplifiedLayerNormalization", X, SKIP, GAMMA, BIAS, epsilon=0.1, outputs=4),
        ],
        open_axes,
    )


def embedding(ids=IDS, *optional, segments=True, **keywords):
    tables = random(10, 16), random(6, 16), random(2, 16) if segments else None
    return fused(
        "EmbedLayerNormalization",
        ids,
        ids % 2 if segments else None,
        *tables,
        GAMMA,
        BETA,
        *optional,
        constant=range(2, 7),
        **keywords,
    )


@fixed_and_open
def test_embeddings(open_axes):
    mask = (np.arange(5) < np.array([[5], [2]])).astype(np.int32)
    check_variants(
        [
            embedding(outputs=2),
            embedding(IDS, mask, outputs=3, epsilon=0.1),
            embedding(IDS, mask, IDS % 6, segments=False, outputs=2),
            embedding(IDS, None, IDS[:1] % 6, outputs=2),
        ],
        open_axes,
    )


def test_float16_rounds_once():
    variants = [
        fused("BiasGelu", X, BIAS),
        fused("SkipLayerNormalization", X * 300, SKIP, GAMMA, BETA),
        fused("FusedConv", IMAGE, FILTERS, activation="Tanh"),
        embedding(outputs=2),
    ]
    halves = [each.with_floats_as(np.float16) for each in variants]
    for half in halves:
        exact, *counts = half.with_floats_as(np.float32).expected()
        assert_same(run(*half.built()), [exact.astype(np.float16), *counts], rtol=2**-10)


def test_what_the_optimiser_writes(tmp_path):
    nodes = [
        node("Conv", "image,filters", "convolved"),
        node("LeakyRelu", "convolved", "a", alpha=0.2),
        node("Gemm", "x,weights", "product"),
        node("Relu", "product", "b"),
        node("Transpose", "x", "turned"),
        node("MatMul", "turned,x", "square"),
        node("Mul", "square,half", "c"),
        node("Sigmoid", "x", "gate"),
        node("Mul", "x,gate", "d"),
    ]
    feeds = {"image": IMAGE, "x": X[0]}
    constants = {"filters": FILTERS, "weights": random(16, 3), "half": np.float32(0.5)}
    model = make_model(nodes, feeds, ["a", "b", "c", "d"], constants, opset=17)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path := tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    written = {x.op_type for x in onnx.load(path).graph.node}
    assert written >= {"FusedConv", "FusedGemm", "FusedMatMul", "QuickGelu"}
    assert_same(run(path, feeds), reference(model, feeds))


@refusals(
    (fused("BiasGelu", X, BIAS[:3]), "broadcast"),
    (fused("FusedConv", IMAGE, FILTERS, activation="Cosine"), "'activation' is 'Cosine'"),
    (fused("FusedConv", IMAGE, FILTERS, activation="Clip"), "Clip's min and max"),
    (embedding(IDS + 5), "out of range"),
    (embedding(np.zeros((1, 7), np.int32), open_axes=True), "at most 6 tokens where it got 7"),
)
def test_bad_nodes_are_refused(bad, message):
    check_refused(bad, message)
