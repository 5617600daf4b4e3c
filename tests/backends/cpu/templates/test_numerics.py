"""Values at which a quick method goes wrong: outliers, denormals, long sums and NaN scores."""

import numpy as np
import pytest

import graphkiln
from tests.backends.cpu.machines import RUNNABLE, compile_variously, kernel_names
from tests.onnx_models import assert_same, make_model, node, operator_model, random, reference

F32 = np.float32
each_target = pytest.mark.parametrize("seed", range(len(RUNNABLE)))


def convolved(x, weights):
    """A 3 by 3 convolution with padding, in float64."""
    padded = np.pad(x[0].astype(np.float64), ((0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    with np.errstate(invalid="ignore"):
        return np.einsum("chwyx,fcyx->fhw", windows, weights.astype(np.float64))[np.newaxis]


@pytest.fixture(scope="module")
def raster_network():
    constants = {"a": random(64, 64, 1, 1) / 8, "b": random(64, 64, 3, 3) / 24}
    nodes = [
        node("Conv", "x,a", "p"),
        node("Relu", "p", "q"),
        node("Conv", "q,b", "y", pads=[1] * 4),
    ]
    model = graphkiln.compile(make_model(nodes, {"x": (F32, (1, 64, 56, 56))}, ["y"], constants))
    assert "winograd4" in "".join(kernel_names(model))
    return model


@pytest.mark.parametrize("mark", [-9999, -300, 1e6, 3e38, np.inf, np.nan])
@pytest.mark.parametrize(("line", "column"), [(20, 21), (23, 24), (0, 0), (55, 30)])
def test_a_pixel_leaves_what_does_not_see_it_unchanged(raster_network, mark, line, column):
    x = random(1, 64, 56, 56)
    usual = raster_network(x)
    x[0, :, line, column] = mark
    far = np.ones((56, 56), bool)
    far[max(line - 1, 0) : line + 2, max(column - 1, 0) : column + 2] = False
    change = np.abs(raster_network(x) - usual)[0][:, far]
    assert change.max() <= 1e-4 * usual.std()


@pytest.mark.parametrize(("offset", "mark"), [(100, -999), (3000, -32768)])
def test_a_loud_channel_with_small_weights_hides_no_outlier(offset, mark):
    bias, weights = np.zeros(64, F32), random(64, 64, 3, 3) / 24
    bias[0], weights[:, 0] = offset, weights[:, 0] / offset
    nodes = [node("Conv", "x,a,b", "p"), node("Relu", "p", "q"), node("Conv", "q,w", "y")]
    x, constants = random(1, 64, 58, 58), {"a": random(64, 64, 1, 1) / 8, "b": bias, "w": weights}
    model = graphkiln.compile(make_model(nodes, {"x": x}, ["y"], constants))
    assert "winograd4" in "".join(kernel_names(model))
    usual = model(x)
    x[0, :, 22, 22] = mark
    change = np.abs(model(x) - usual)
    change[:, :, 20:23, 20:23] = 0
    assert change.max() <= 1e-4 * usual.std()


@each_target
@pytest.mark.parametrize("tile", ["winograd2", "winograd4"])
@pytest.mark.parametrize("sides", [(13, 10), ("height", "width")])
def test_tiles_with_outliers_are_convolved_directly(seed, tile, sides):
    """With edges, channels and filters that fill no vector, and a result that replaces `skip`."""
    weights, x, skip = random(21, 19, 3, 3), random(1, 19, 13, 10), random(1, 21, 13, 10)
    nodes = [
        node("Transpose", "x", "image", perm=[0, 3, 1, 2]),
        node("Conv", "image,w", "c", pads=[1] * 4),
        node("Transpose", "c", "t", perm=[0, 2, 3, 1]),
        node("CumSum", "skip,zero", "s"),
        node("Add", "t,s", "a"),
        node("CumSum", "a,zero", "y"),
    ]
    inputs = {"x": (F32, (1, *sides, 19)), "skip": (F32, (1, *sides, 21))}
    model = compile_variously(
        make_model(nodes, inputs, ["y"], {"w": weights, "zero": 0}), seed, [tile]
    )
    assert tile in "".join(kernel_names(model))
    x[0, 3, 2, 2], x[0, :, 12, 9], x[0, :, 6:9, :5], x[0, 18, 5, 8] = np.inf, 1e7, -9999, -np.inf
    expected, reach = convolved(x, weights) + skip, convolved(np.abs(x), np.abs(weights))
    found = np.moveaxis(model(np.moveaxis(x, 1, 3), np.moveaxis(skip, 1, 3)), 3, 1)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(found[~finite], expected[~finite])
    assert (np.abs(found[finite] - expected[finite]) <= 1e-5 * reach[finite]).all()


def entropy(source):
    return [
        node("Add", f"{source},tiny", "shifted"),
        node("Log", "shifted", "log"),
        node("Mul", f"{source},log", "y"),
    ]


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize(("dtype", "tiny"), [(F32, 1e-40), (np.float64, 1e-320)])
def test_a_denormal_keeps_a_logarithm_finite(optimize, dtype, tiny):
    x = np.tile(np.array([0, 0.5, 1, tiny], dtype), 50_000)
    source = make_model(entropy("x"), {"x": x}, ["y"], {"tiny": dtype(tiny)})
    found = graphkiln.compile(source, optimize=optimize, threads=2)(x)
    assert_same([found], [x * np.log(x + dtype(tiny))], rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("operator", "shape", "weights", "attributes"),
    [
        ("MatMul", (9, 40), (40, 24), {}),
        ("Conv", (1, 32, 24, 24), (32, 32, 3, 3), {}),
        ("Conv", (1, 16, 9, 9), (16, 1, 3, 3), {"group": 16}),
    ],
)
@pytest.mark.parametrize("is_fed", [False, True])
def test_an_epilogue_keeps_denormals(operator, shape, weights, attributes, is_fed):
    nodes = [node(operator, "x,w", "p", **attributes), node("Relu", "p", "r"), *entropy("r")]
    feeds, constants = {"x": random(*shape)}, {"w": random(*weights) / 8}
    (feeds if is_fed else constants)["tiny"] = np.array(1e-40, F32)
    source = make_model(nodes, feeds, ["y"], constants)
    model = graphkiln.compile(source)
    assert_same([model.run(feeds)["y"]], reference(source, feeds), atol=1e-4)


def test_a_denormal_bias_is_added():
    nodes = [node("MatMul", "x,w", "p"), node("Add", "p,b", "y")]
    constants = {"w": random(8, 16), "b": np.full(16, 1e-40, F32) * np.arange(16, dtype=F32)}
    model = graphkiln.compile(make_model(nodes, {"x": (F32, (3, 8))}, ["y"], constants))
    np.testing.assert_array_equal(model(np.zeros((3, 8), F32))[1], constants["b"])


@pytest.mark.parametrize("is_before", [False, True])
def test_a_tiny_scale_is_not_folded_into_weights(is_before):
    order = [("Mul", "s"), ("MatMul", "w")] if is_before else [("MatMul", "w"), ("Mul", "s")]
    nodes = [node(order[0][0], ["x", order[0][1]], "a"), node(order[1][0], ["a", order[1][1]], "y")]
    x, constants = np.full((2, 16), 1e30, F32), {"w": random(16, 8) / F32(1e10), "s": F32(1e-30)}
    found = graphkiln.compile(make_model(nodes, {"x": x}, ["y"], constants))(x)
    assert_same([found], [np.ones_like(x) @ constants["w"]], atol=0)


def test_a_plain_product_flushes_even_after_a_kernel_that_does_not():
    nodes = [node("Abs", "x", "a"), node("MatMul", "a,w", "y")]
    x = np.full((4, 8), -1e-40, F32)
    model = graphkiln.compile(make_model(nodes, {"x": x}, ["a", "y"], {"w": np.eye(8, dtype=F32)}))
    kept, flushed = model(x)
    np.testing.assert_array_equal(kept, -x)
    assert not flushed.any()


@pytest.mark.parametrize(
    ("function", "formula"),
    [
        ("Exp", np.exp),
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("Softplus", lambda x: np.log1p(np.exp(x))),
    ],
)
def test_results_underflow_gradually(function, formula):
    x = np.linspace(-110, -80, 301, dtype=F32)
    found = graphkiln.compile(operator_model(function, x)[0])(x)
    np.testing.assert_allclose(found, formula(x.astype(np.float64)), rtol=1e-6, atol=1.5e-45)


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((1_000_000, 3), [0]),
        ((3, 1_000_000), [1]),
        ((200_000, 16), [0]),
        ((2, 100_000, 5, 2), [1, 3]),
        ((1000, 9, 300), [0, 2]),
    ],
)
def test_a_long_mean_keeps_its_digits(shape, axes, is_open):
    x = np.full(shape, 0.1, F32)
    declared = [f"n{k}" if is_open and k in axes else n for k, n in enumerate(shape)]
    nodes = [node("ReduceMean", "x,axes", "y")]
    source = make_model(nodes, {"x": (F32, declared)}, ["y"], {"axes": axes})
    np.testing.assert_allclose(graphkiln.compile(source)(x), 0.1, rtol=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_running_sum_keeps_its_digits(axis):
    x = np.moveaxis(np.full((1_000_000, 2), 0.1, F32), 0, axis)
    source, _ = operator_model("CumSum", x, axis, open_axes=True)
    np.testing.assert_allclose(graphkiln.compile(source)(x), x.cumsum(axis, float), rtol=1e-6)


@each_target
@pytest.mark.parametrize("form", ["constant", "fixed", "open"])
def test_a_long_product_keeps_its_digits(seed, form):
    x, w = np.ones((3, 500_000), F32), np.full((500_000, 5), 0.1, F32)
    depth = "n" if form == "open" else len(w)
    inputs = {"x": (F32, (3, depth))} | ({} if form == "constant" else {"w": (F32, (depth, 5))})
    constants = {"w": w} if form == "constant" else {}
    model = compile_variously(
        make_model([node("MatMul", "x,w", "y")], inputs, ["y"], constants), seed
    )
    np.testing.assert_allclose(model(*[x, w][: len(inputs)]), 50_000, rtol=1e-4)
    for terms in (0, 1, 1024, 2500) if form == "open" else ():
        x, w = random(3, terms), random(terms, 5)
        assert_same([model(x, w)], [x @ w], atol=1e-4)


@pytest.mark.parametrize("queries", [1, 3])
def test_attention_over_many_keys_keeps_its_digits(queries):
    q, k = np.zeros((1, 1, queries, 8), F32), np.zeros((1, 1, 500_000, 8), F32)
    source, feeds = operator_model("Attention", q, k, k + F32(0.1), opset=23)
    np.testing.assert_allclose(graphkiln.compile(source).run(feeds)["y0"], 0.1, rtol=1e-4)


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("mask", ["causal", "boolean", "additive"])
def test_a_nan_query_gives_nan_and_only_a_masked_row_zeros(queries, mask):
    q, k, v = random(1, 3, queries, 8), random(1, 3, 6, 8), random(1, 3, 6, 8, seed=1)
    q[0, 1, -1, 3] = np.nan
    seen = np.ones((1, 3, queries, 6), bool)
    seen[0, 2, 0] = False
    masks = {"boolean": [seen], "additive": [np.where(seen, F32(0), F32(-np.inf))], "causal": []}
    source, feeds = operator_model(
        "Attention",
        q,
        k,
        v,
        *masks[mask],
        outputs=4,
        opset=23,
        is_causal=int(mask == "causal"),
        qk_matmul_output_mode=3,
    )
    results = graphkiln.compile(source, outputs=["y0", "y3"]).run(feeds)
    spoilt = np.isnan(q).any(-1)
    for found in results.values():
        assert np.isnan(found[spoilt]).all()
        assert np.isfinite(found[~spoilt]).all()
        assert found[0, 2, 0].any() == (mask == "causal")
