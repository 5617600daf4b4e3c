"""Each limit that docs/deployment.md states, at its edge and just past it."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import graphkiln
from graphkiln.frontends import import_model
from graphkiln.frontends.tensorflow.reading.messages import CLASSES, TYPE_NAMES
from graphkiln.ir import limits
from tests.onnx_models import OPSET, make_graph, make_model, node

X = {"x": (np.float32, [2])}


def refuses(source, words):
    with pytest.raises(graphkiln.UnsupportedError, match=words):
        graphkiln.compile(source)


def calling(levels, calls=1):
    """Each function calls the next one so many times. The last one negates."""
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("local", 1)]
    names = ["x", *(f"t{k}" for k in range(calls - 1)), "y"]
    bodies = [
        [node(f"f{k + 1}", names[i], names[i + 1], domain="local") for i in range(calls)]
        for k in range(levels - 1)
    ]
    functions = [
        helper.make_function("local", f"f{k}", ["x"], ["y"], body, opsets)
        for k, body in enumerate([*bodies, [node("Neg", "x", "y")]])
    ]
    return make_model([node("f0", "x", "y", domain="local")], X, ["y"], functions=functions)


def frozen(path, levels, calls=1):
    """As `calling`, in TensorFlow."""
    graph = CLASSES["Graph"]()
    given = graph.node.add(name="x", op="Placeholder")
    given.attr.add(key="dtype").value.type = TYPE_NAMES.index("float")
    given.attr.add(key="shape").value.shape.dim.add(size=2)
    graph.node.add(name="y", op="f0", input=["x"])
    for k in range(levels):
        function, last = graph.library.function.add(), "x"
        function.signature.name = f"f{k}"
        function.signature.input_arg.add(name="x")
        function.signature.output_arg.add(name="y")
        for i, op in enumerate([f"f{k + 1}"] * calls if k + 1 < levels else ["Neg"]):
            function.node_def.add(name=f"t{i}", op=op, input=[last])
            last = f"t{i}:y:0"
        function.ret.add(key="y", value=last)
    path.write_bytes(graph.SerializeToString())
    return path


@pytest.fixture(params=["onnx", "tensorflow"])
def nested(request, tmp_path):
    return calling if request.param == "onnx" else lambda *x: frozen(tmp_path / "model.pb", *x)


def test_nodes():
    model = make_model([node("Neg", "x", "y")], X, ["y"])
    unused = onnx.GraphProto(node=[node("Neg", "x", [])]).SerializeToString()
    model.graph.MergeFromString(unused * limits.MOST_NODES)
    refuses(model, "1,000,001 nodes are more than graphkiln's limit of 1,000,000")


def test_nesting(nested):
    assert graphkiln.compile(nested(limits.MOST_NESTING))([1, 2]).tolist() == [-1, -2]
    refuses(nested(limits.MOST_NESTING + 1), "31 levels of functions, branches and loops")
    refuses(nested(5000), "31 levels")


def test_function_expansion(nested):
    refuses(nested(3, 707), "1,000,40[67] nodes, with every function written out")
    refuses(nested(30, 10), "nodes, with every function written out")


def test_rank():
    def negated(rank):
        return make_model([node("Neg", "x", "y")], {"x": (np.float32, [1] * rank)}, ["y"])

    ones = np.ones([1] * limits.MOST_RANK)
    np.testing.assert_array_equal(graphkiln.compile(negated(limits.MOST_RANK))(ones), -ones)
    refuses(negated(limits.MOST_RANK + 1), "33 axes")


def test_translations_of_bodies():
    def branches(count):
        one, other = (make_graph([node(x, "x", "z")], {}, ["z"]) for x in ("Neg", "Abs"))
        names = [f"y{k}" for k in range(count)]
        nodes = [node("If", "c", y, then_branch=one, else_branch=other) for y in names]
        return make_model(nodes, X | {"c": (np.bool_, [])}, names)

    refuses(branches(limits.MOST_TRACES // 2 + 1), "10,001 translations of the bodies")


def test_long_lists():
    ones = {"shape": np.ones(limits.MOST_ITEMS + 1, np.int64)}
    refuses(make_model([node("Expand", "x,shape", "y")], X, ["y"], ones), "65,537 sizes")


def test_pieces():
    nodes = [node("Split", "x", "y", num_outputs=limits.MOST_ITEMS + 1)]
    refuses(make_model(nodes, X, ["y"]), "65,537 pieces")


def test_implied_elements():
    model = make_model([node("Add", "x,w", "y")], {"x": (np.float32, [1])}, ["y"])
    parts = numpy_helper.from_array(np.float32([1]), "w"), numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(*parts, [limits.MOST_IMPLIED_ELEMENTS + 1])
    )
    refuses(model, "268,435,457 elements of a sparse tensor")


def is_folded(nodes, constants):
    """Whether the scalar `total` is computed by the compiler."""
    model = make_model([*nodes, node("Cast", "total", "y", to=1)], {}, ["y"], constants)
    kernels = graphkiln.compile(model).summary()["kernels"]
    return not any("reduce" in kernel["name"] for kernel in kernels)


@pytest.mark.parametrize(
    ("count", "folded"), [(2**20, True), (2**26 + 1, False), (2**31 - 1, False)]
)
def test_a_large_tensor_from_nothing_is_left_to_run_time(count, folded):
    nodes = [node("Range", "zero,count,one", "a"), node("ReduceSum", "a", "total")]
    assert is_folded(nodes, {"zero": 0, "count": count, "one": 1}) == folded


def test_a_constant_that_doubles_is_left_to_run_time():
    nodes = [node("Concat", f"a{k},a{k}", f"a{k + 1}", axis=k % 2) for k in range(30)]
    nodes.append(node("ReduceMax", "a30", "total"))
    assert not is_folded(nodes, {"a0": np.int8([[1, 2], [3, 4]])})


def test_an_endless_loop_of_constants_is_not_run_by_the_compiler():
    body = make_graph(
        [node("Not", "flag", "flipped"), node("Identity", "go", "on")],
        {"i": (np.int64, []), "go": (np.bool_, []), "flag": (np.bool_, [])},
        ["on", "flipped"],
    )
    one, other = (make_graph([node(x, "x", "z")], {}, ["z"]) for x in ("Neg", "Abs"))
    nodes = [
        node("Loop", ",yes,yes", "c", body=body),
        node("If", "c", "y", then_branch=one, else_branch=other),
    ]
    graph = import_model(make_model(nodes, X, ["y"], {"yes": True})).graph
    assert len(list(graph.nested())) == 4
