import numpy as np
import pytest

import graphkiln
from tests.onnx_models import assert_same, make_graph, make_model, node, random, reference

CONSTANTS = {"yes": True, "first": [0], "last": [-1], "end": [2**31], "both": [0, 1]}
ROW = [node("Slice", "state,last,end,first", "a"), node("Sin", "a", "row")]
AT = [node("Mod", "i,rows", "position"), node("Unsqueeze", "position,both", "at")]
# Each body, and the step by which its output takes over the carried buffer, if it can.
BODIES = {
    "append": ([*ROW, node("Concat", "state,row", "next", axis=0)], "gk_grow"),
    "prepend": ([*ROW, node("Concat", "row,state", "next", axis=0)], None),
    "widen": (
        [node("ReduceMax", "state,last", "a"), node("Concat", "state,a", "next", axis=1)],
        None,
    ),
    "replace the last": (
        [
            *ROW,
            node("Slice", "state,first,last,first", "b"),
            node("Concat", "b,row,a", "next", axis=0),
        ],
        None,
    ),
    "update": ([*ROW, *AT, node("ScatterND", "state,at,row", "next")], "in place"),
}


def looping(nodes, collected=()):
    inputs = {"i": (np.int64, []), "go": (bool, []), "state": (np.float32, [None, None])}
    outputs = {"go": (bool, []), **dict.fromkeys(("next", *collected), (np.float32, None))}
    results = ["y", *(f"all_{x}" for x in collected)]
    loop = node("Loop", "count,yes,x", results, body=make_graph(nodes, inputs, outputs))
    given = {"count": np.array(0), "x": random(5, 20)}
    return make_model([loop], given, results, CONSTANTS | {"rows": 5})


def check(source, model):
    for count in (1, 2, 40):
        feeds = {"count": np.array(count), "x": random(5, 20)}
        assert_same(list(model.run(feeds).values()), reference(source, feeds))


def driver_of(folder):
    (path,) = folder.rglob("model.c")
    return path.read_text()


@pytest.mark.parametrize("name", BODIES)
def test_a_carried_buffer_is_taken_over_where_that_is_safe(name, tmp_path):
    nodes, step = BODIES[name]
    source = looping(nodes)
    check(source, graphkiln.compile(source, dump_dir=tmp_path))
    body = driver_of(tmp_path).partition("for (; proceed")[2].partition("\n    }")[0]
    assert ("gk_grow" in body) == (step == "gk_grow")
    # The condition always has a buffer of its own.
    assert body.count("gk_allocate") == (1 if step else 2)


def test_a_value_that_is_read_beside_its_update_is_copied():
    nodes = [*BODIES["update"][0], node("Mul", "state,next", "b"), node("ReduceSum", "b", "total")]
    source = looping(nodes, ["total"])
    check(source, graphkiln.compile(source))


def test_a_sequence_grows_in_place(tmp_path):
    nodes = [
        node("Cast", "i", "number", to=1),
        node("Mul", "x,number", "item"),
        node("SequenceInsert", "items,item", "longer"),
    ]
    inputs = {"i": (np.int64, []), "go": (bool, []), "items": None}
    body = make_graph(nodes, inputs, {"go": (bool, []), "longer": None})
    nodes = [
        node("SequenceEmpty", "", "none"),
        node("Loop", "count,yes,none", "all", body=body),
        node("ConcatFromSequence", "all", "y", axis=0, new_axis=1),
    ]
    source = make_model(nodes, {"count": np.array(0), "x": random(5, 20)}, ["y"], {"yes": True})
    check(source, graphkiln.compile(source, dump_dir=tmp_path))
    assert "gk_grow" in driver_of(tmp_path)
