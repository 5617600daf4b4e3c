"""The whole pipeline, through `graphkiln.compile`."""

import ml_dtypes
import numpy as np
import pytest

import graphkiln
from graphkiln import InputError
from tests.backends.cpu.machines import assert_close, compile_variously, kernel_names
from tests.backends.cpu.templates.test_templates import seeds
from tests.fuzz.smooth import RandomGraph
from tests.onnx_models import assert_same, make_graph, make_model, node, random, reference


def check_graph(graph, model):
    for feeds in graph.feeds():
        for found, expected in zip(model.run(feeds).values(), graph.expected(feeds), strict=True):
            scale = max(np.abs(expected).max(), 1)
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * scale, strict=True)


@seeds(60, 1000)
def test_random_graphs_agree_with_onnx_runtime(seed):
    graph = RandomGraph(seed)
    check_graph(graph, compile_variously(graph.model, seed))


@pytest.mark.parametrize(
    "option",
    [{"optimize": False}, {"reuse_memory": False}, {"buffer_optimize": False}, {"streams": 1}],
)
@seeds(4, 40)
def test_switching_a_feature_off_changes_no_answer(option, seed):
    graph = RandomGraph(5000 + seed, steps=24)
    check_graph(graph, graphkiln.compile(graph.model, **option))


def test_nonzero_feeds_a_later_operator():
    nodes = [
        node("Greater", "x,zero", "positive"),
        node("NonZero", "positive", "where"),
        node("Transpose", "where", "points"),
        node("GatherND", "x,points", "values"),
        node("Sqrt", "values", "roots"),
        node("ReduceSum", "roots", "total"),
    ]
    inputs = {"x": (np.float32, ["rows", 37])}
    source = make_model(nodes, inputs, ["roots", "total", "where"], {"zero": np.float32(0)})
    model = graphkiln.compile(source)
    for x in (random(5, 37), -np.ones((2, 37), np.float32), random(300, 37), random(0, 37)):
        roots, total, where = model(x)
        assert_close(roots, np.sqrt(x[x > 0]))
        assert_close(total, [np.sqrt(x[x > 0], dtype=np.float64).sum()])
        np.testing.assert_array_equal(where, np.nonzero(x > 0))


def test_a_loop_whose_carried_tensor_grows():
    body = make_graph(
        [
            node("ReduceMean", "rows,first", "mean"),
            node("MatMul", "mean,weights", "product"),
            node("Tanh", "product", "row"),
            node("Concat", "rows,row", "longer", axis=0),
            node("Identity", "go", "again"),
        ],
        {"step": (np.int64, []), "go": (np.bool_, []), "rows": (np.float32, [None, 20])},
        {"again": (np.bool_, []), "longer": (np.float32, [None, 20]), "row": (np.float32, [1, 20])},
    )
    nodes = [node("Loop", "count,true,x", "grown,added", body=body), node("Relu", "grown", "y")]
    constants = {"true": np.bool_(True), "first": np.array([0]), "weights": random(20, 20) / 4}
    inputs = {"count": (np.int64, []), "x": (np.float32, ["n", 20])}
    source = make_model(nodes, inputs, ["y", "added"], constants)
    model = graphkiln.compile(source)
    for count, rows in ((1, 1), (70, 3), (5, 200)):
        feeds = {"count": np.array(count), "x": random(rows, 20)}
        assert_same(list(model.run(feeds).values()), reference(source, feeds))
    y, added = model(0, random(2, 20))
    assert_close(y, np.maximum(random(2, 20), 0))
    assert added.shape == (0, 1, 20)


ODD_NAMES = ['*/ #error "x" /*', "line\nbreak\\", "入力 ✓", "%s %n {0} ??/", "GK_KERNEL"]


def lookup_model(names=("ids", "table", "rows", "y", "embed")):
    ids, table, rows, y, embed = names
    nodes = [node("Gather", [table, ids], [rows], name=embed), node("Relu", [rows], [y], name=rows)]
    return make_model(nodes, {ids: (np.int64, [ids])}, [y], {table: random(10, 24)})


@pytest.mark.parametrize("turn", range(len(ODD_NAMES)))
def test_any_text_in_names_stays_text(turn, tmp_path):
    ids, _, rows, y, embed = names = ODD_NAMES[turn:] + ODD_NAMES[:turn]
    graphkiln.compile(lookup_model(names), dump_dir=tmp_path).save(tmp_path / "model.kiln")
    model = graphkiln.load(tmp_path / "model.kiln")
    assert_close(model.run({ids: [3, -1]})[y], np.maximum(random(10, 24)[[3, -1]], 0))
    assert [kernel["nodes"] for kernel in model.summary()["kernels"]] == [[embed, rows]]
    with pytest.raises(InputError) as error:
        model([10])
    assert embed in str(error.value)
    sources = [path.read_text() for path in tmp_path.glob("*/*.c")]
    assert sources
    assert not any(name in text for name in names for text in sources)


@pytest.mark.parametrize("index", [10, -11, 2**40, -(2**63)])
def test_an_index_out_of_range_is_an_error_and_the_model_still_runs(index):
    model = graphkiln.compile(lookup_model())
    with pytest.raises(InputError, match=f"index {index} is out of range .* size 10 .*'embed'"):
        model([1] * 5000 + [index])
    assert model([9]).shape == (1, 24)


def test_dump_dir_holds_the_graph_after_each_pass_and_the_c(tmp_path):
    model = graphkiln.compile(lookup_model(), dump_dir=tmp_path / "new")
    graphs = sorted(path.name for path in (tmp_path / "new").glob("*.txt"))
    assert graphs[0] == "00-imported.txt"
    assert any("fusion" in name for name in graphs)
    assert "gk_model_entry" in (tmp_path / "new" / model.target / "model.c").read_text()


def dense_layer():
    nodes = [node("MatMul", "x,w", "a"), node("Softmax", "a", "y")]
    return make_model(
        nodes, {"x": (np.float32, ["batch", "seq", 96])}, ["y"], {"w": random(96, 400)}
    )


def test_buckets_get_their_own_code_and_share_the_weights():
    source = dense_layer()
    model = graphkiln.compile(source, buckets={"batch": [1], "seq": [2, 128]})
    assert {"matmul_2x96x400", "matmul_128x96x400"} <= {
        part for name in kernel_names(model) for part in name.split("+")
    }
    assert model.summary()["weight_bytes"] == graphkiln.compile(source).summary()["weight_bytes"]
    for shape in ((1, 2), (1, 128), (1, 5), (2, 2)):
        feeds = {"x": random(*shape, 96)}
        assert_close(model.run(feeds)["y"], reference(source, feeds)[0], 1e-4)


@pytest.mark.parametrize(
    ("buckets", "message"),
    [
        ({"length": [1]}, "no open size .* 'batch', 'seq'"),
        ({"seq": 8}, "write a list"),
        ({"seq": [-1]}, "write a list"),
        ({"seq": range(9), "batch": range(9)}, "81 combinations"),
    ],
)
def test_bad_buckets_are_refused(buckets, message):
    with pytest.raises(InputError, match=message):
        graphkiln.compile(dense_layer(), buckets=buckets)


def test_a_size_beyond_all_memory_is_refused():
    nodes = [node("Expand", "x,shape", "wide"), node("CumSum", "wide,axis", "y")]
    inputs = {"x": (np.float32, [1]), "shape": (np.int64, [3])}
    model = graphkiln.compile(make_model(nodes, inputs, ["y"], {"axis": np.int64(0)}))
    for shape in ([2**31 - 1] * 3, [2**62, 1, 1], [-1, 2, 2]):
        with pytest.raises(InputError):
            model([1.0], shape)
    np.testing.assert_array_equal(model([1.0], [2, 1, 1]), [[[1]], [[2]]])


def test_a_choice_between_a_value_and_bitwise_work_on_it():
    """The bundled clang miscompiles this for AVX-512, unless the headers keep the two apart."""
    nodes = [node("Cast", "x", "wide", to=1), node("Elu", "wide", "y")]
    x = np.array([-3, -1, -0.5, 0, 1, 2], ml_dtypes.bfloat16)
    found = graphkiln.compile(make_model(nodes, {"x": x}, ["y"]))(x)
    wide = x.astype(np.float64)
    assert_close(found, np.where(wide < 0, np.expm1(wide), wide))
