"""Where TensorFlow raises an error for some values, so does the compiled model."""

import math

import numpy as np
import pytest
from tensorflow.python.ops import list_ops

import graphkiln
from graphkiln import InputError, UnsupportedError
from graphkiln.frontends import import_model
from graphkiln.ir.eval.evaluator import evaluate
from tests.frontends.tensorflow.graphs import assert_close, build, compare, control_flow, normal, tf

raw, ROWS, VALUES = tf.raw_ops, normal(3, 2), normal(3)
either_form = pytest.mark.parametrize("version", [1, 2])


def assert_both_refuse(function, good, bad, message, open_axes=None, native=True):
    built = build(lambda x: {"y": function(x)}, {"x": good}, open_axes)
    ends = {"inputs": ["x"], "outputs": list(built.outputs)}
    if native:
        run = graphkiln.compile(built.graph, **ends).run
    else:
        graph = import_model(built.graph, **ends).graph

        def run(feeds):
            return dict(zip(built.outputs, evaluate(graph, [feeds["x"]]), strict=True))

    with pytest.raises(tf.errors.OpError):
        built.expected({"x": bad})
    with pytest.raises(InputError, match=message):
        run({"x": bad})
    assert_close(run({"x": good}), built.expected({"x": good}))


def items():
    return list_ops.tensor_list_from_tensor(ROWS, [2])


def uneven():
    return list_ops.tensor_list_split(normal(6), None, [1, 2, 3])


def stacked(x):
    return list_ops.tensor_list_stack(x, tf.float32)


def array():
    with control_flow(1):
        return tf.TensorArray(tf.float32, 3).unstack(ROWS)


INDEXED = {
    "gather": lambda k: tf.gather(ROWS, k),
    "gather in batches": lambda k: tf.gather(normal(3, 3), k, batch_dims=1),
    "gather_nd": lambda k: tf.gather_nd(ROWS, k[:, None]),
    "scatter_nd": lambda k: tf.scatter_nd(k[:, None], VALUES, [3]),
    "update": lambda k: tf.tensor_scatter_nd_update(VALUES, k[:, None], -VALUES),
    "scatter max": lambda k: tf.tensor_scatter_nd_max(VALUES, k[:, None], -VALUES),
    "sparse": lambda k: tf.compat.v1.sparse_to_dense(k, [3], 1.0, validate_indices=False),
    "stitch": lambda k: tf.dynamic_stitch([k], [ROWS]),
    "partition": lambda k: tf.dynamic_partition(ROWS, k, 3),
    "permutation": tf.math.invert_permutation,
    "segment sum": lambda k: tf.math.segment_sum(ROWS, k),
    "segment mean": lambda k: tf.math.segment_mean(ROWS, k),
    "bag members": lambda k: tf.sparse.segment_sum(ROWS, k, [0, 0, 1]),
    "bags": lambda k: tf.sparse.segment_mean(ROWS, [0, 1, 1], k, num_segments=4),
    "labels": lambda k: tf.nn.sparse_softmax_cross_entropy_with_logits(k, normal(3, 3)),
    "nth": lambda k: raw.NthElement(input=VALUES, n=k[0]),
    "crops": lambda k: tf.image.crop_and_resize(normal(3, 2, 2, 1), [[0, 0, 1, 1]] * 3, k, [2, 2]),
    "get item": lambda k: list_ops.tensor_list_get_item(items(), k[0], tf.float32),
    "get uneven item": lambda k: list_ops.tensor_list_get_item(uneven(), k[0], tf.float32),
    "list scatter": lambda k: stacked(list_ops.tensor_list_scatter(ROWS, k, [2])),
    "array read": lambda k: array().read(k[0]),
    "array gather": lambda k: array().gather(k),
}


@pytest.mark.parametrize("native", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", INDEXED)
def test_a_negative_index(name, native):
    good, bad = np.int32([0, 1, 2]), np.int32([-1, 1, 2])
    assert_both_refuse(INDEXED[name], good, bad, "node '", native=native)


def test_a_negative_index_in_native_code():
    message = r"index -1 is out of range for an axis of size 3 \(node 'GatherV2'"
    assert_both_refuse(INDEXED["gather"], np.int32([2]), np.int32([-1]), message)


@pytest.mark.parametrize(
    ("function", "bad", "message"),
    [
        (INDEXED["segment sum"], [1, 0, 2], "must be sorted"),
        (INDEXED["partition"], [0, 1, 3], "a partition is out of range"),
        (INDEXED["permutation"], [1, 1, 2], "each position once"),
        (lambda k: 7 // k[1:], [0, 0, 1], "divided by 0"),
        (lambda k: 7 % k[1:], [0, 0, 1], "divided by 0"),
        (lambda k: tf.truncatediv(7, k[1:]), [0, 0, 1], "divided by 0"),
        (lambda k: 2**k, [0, -1, 1], "negative power"),
        (lambda k: tf.range(k[0], k[2], k[1]), [0, 0, 2], "step cannot be 0"),
        (lambda k: tf.range(2.0, 5.0, tf.cast(k[1], tf.float32)), [0, 0, 2], "step cannot be 0"),
        (lambda k: tf.range(k[0], k[2], k[1]), [3, 1, 2], "leads away"),
        (lambda k: tf.random.uniform([2], k[1], k[2], tf.int32), [0, 2, 2], "must be less than"),
    ],
)
def test_other_values_that_have_no_result(function, bad, message):
    assert_both_refuse(function, np.int32([0, 1, 2]), np.int32(bad), message, native=False)


def guarded(x, check):
    with tf.control_dependencies([check]):
        return tf.identity(x)


def small(x):
    return guarded(x, tf.Assert(tf.reduce_all(x < 9), ['not "small" {0} %s\\', 9, x]))


def in_a_branch(x):
    return tf.cond(x[0] > 0, lambda: small(x * 2), lambda: x)


def in_a_loop(x):
    def step(k, total):
        return k + 1, guarded(total + 1, small(x[k]).op)

    return tf.while_loop(lambda k, _: k < 3, step, [0, 0.0])[1]


def in_a_condition(x):
    return tf.while_loop(lambda k: guarded(k < 2, small(x[k]).op), lambda k: k + 1, [0])


@either_form
@pytest.mark.parametrize(
    "function",
    [
        small,
        in_a_branch,
        in_a_loop,
        in_a_condition,
        lambda x: guarded(x, in_a_branch(x).op),
        lambda x: guarded(x, in_a_loop(x).op),
        lambda x: in_a_branch(guarded(x * 0, small(x).op)),
        lambda x: tf.function(lambda x: (small(x), x + 1)[1])(x),
    ],
)
def test_an_assertion(function, version):
    with control_flow(version):
        message = r'assertion failed: not "small" \{0\} %s\\ 9 \.\.\. \(node .*Assert'
        assert_both_refuse(function, np.float32([1, 2, 3]), np.float32([1, 2, 30]), message)


@either_form
def test_an_assertion_that_does_not_run(tmp_path, version):
    def graph(x):
        small(x)
        never = tf.cond(x[0] > 0, lambda: guarded(x, tf.Assert(False, ["no"])), lambda: -x)
        steps = tf.cast(x[0] > 0, tf.int32)
        idle = tf.while_loop(lambda k: k < steps, lambda k: guarded(k + 1, small(x).op), [0])
        return {"y": [in_a_branch(x), never, idle]}

    with control_flow(version):
        compare(tmp_path, graph, {"x": np.float32([-1, 50])})


@either_form
def test_an_assertion_on_shapes_needs_no_kernel(version):
    def function(x):
        rows, columns = tf.unstack(tf.shape(x))
        checks = [
            tf.debugging.assert_equal(tf.shape(x), [columns, rows], "not square"),
            tf.debugging.assert_positive(rows),
            tf.debugging.assert_less(tf.constant(1.0) + 1, 3.0),
        ]
        with tf.control_dependencies(checks):
            return x + 1

    with control_flow(version):
        opened = {"x": [0, 1]}
        message = r"'x' has shape \(2, 3\).*not square"
        assert_both_refuse(function, normal(2, 2), normal(2, 3), message, opened)
        built = build(lambda x: {"y": function(x)}, {"x": normal(2, 2)}, opened)
    assert len(graphkiln.compile(built.graph).summary()["kernels"]) == 1


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_check_numerics(value):
    @tf.function(input_signature=[tf.TensorSpec([2])])
    def unread(x):
        tf.debugging.check_numerics(x, "my words")
        return x + 1

    good, bad = np.float32([1, 3e38]), np.float32([1, value])
    assert_both_refuse(lambda x: tf.debugging.check_numerics(x, "my words"), good, bad, "my words")
    with pytest.raises(InputError, match="my words: found NaN or infinity"):
        graphkiln.compile(unread)(bad)


def test_the_inputs_that_assertions_need():
    def graph(x, limit):
        middle = tf.negative(x, "middle")
        return {"y": guarded(small(middle), tf.Assert(x[0] < limit, ["no"]))}

    built = build(graph, {"x": VALUES, "limit": np.float32(1)})
    assert import_model(built.graph).input_names == ("x", "limit")
    after = import_model(built.graph, inputs=["middle"])
    assert after.input_names == ("middle",)
    with pytest.raises(InputError, match="small"):
        evaluate(after.graph, [VALUES + 99])


def test_an_assertion_that_cannot_be_compiled_is_refused():
    def graph(x):
        return {"y": guarded(x, tf.Assert(tf.math.lgamma(x[0]) > 0, ["no"]))}

    with pytest.raises(UnsupportedError, match="Lgamma"):
        import_model(build(graph, {"x": VALUES}).graph)
