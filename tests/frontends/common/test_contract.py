"""A bad node is the model's fault, and a converter's own failure is graphkiln's."""

import dataclasses

import pytest

from graphkiln import FormatError, InputError, InternalError
from graphkiln.frontends import import_model
from graphkiln.frontends.common.contract import Contract
from graphkiln.frontends.onnx import registry
from graphkiln.frontends.tensorflow.operators import CONVERTERS
from graphkiln.ir.tensor import Tensor
from tests.frontends.onnx.variants import check_refused, refusals, variant
from tests.frontends.tensorflow.graphs import build, normal, tf
from tests.onnx_models import random

FAULTS = [TypeError, AttributeError, KeyError, ValueError, AssertionError, ZeroDivisionError]


def failing(kind):
    def convert(x: Tensor):
        raise kind("planted")

    return convert


def assert_owned(source, name, kind):
    with pytest.raises(
        InternalError, match=f"node '{name}.*planted.*fault is graphkiln's"
    ) as found:
        import_model(source)
    assert isinstance(found.value.__cause__, kind)


def frozen(function):
    return build(lambda x: {"y": function(x)}, {"x": normal(1, 4, 4, 4)}).graph.as_graph_def()


@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_in_a_converter_is_not_blamed_on_the_model(monkeypatch, kind):
    broken = dataclasses.replace(registry.CONVERTERS["", "Neg"][0], function=failing(kind))
    monkeypatch.setitem(registry.CONVERTERS, ("", "Neg"), [broken])
    monkeypatch.setitem(CONVERTERS, "Neg", Contract(failing(kind)))
    assert_owned(variant("Neg", random(2)).built()[0], "Neg:", kind)
    assert_owned(frozen(tf.negative), "Neg'", kind)


@refusals(
    (variant("Transpose", random(2, 2), perm=1), "'perm' must be of type ints"),
    (variant("Transpose", random(2, 2), perm=[1.0, 0.0]), "'perm' must be of type ints"),
    (variant("LeakyRelu", random(2), alpha="low"), "'alpha' must be of type float"),
    (variant("DepthToSpace", random(1, 4, 1, 1), blocksize=2, mode=1), "must be of type string"),
    (variant("DepthToSpace", random(4, 1, 1), blocksize=2), "[4, 1, 1], but must have rank 4"),
    (variant("CenterCropPad", random(2, 2), [1]), "'shape' must hold 2 values, but holds 1"),
    (variant("HannWindow", 4, periodic=1.0), "'periodic' must be of type int"),
)
def test_bad_onnx_nodes(bad, message):
    check_refused(bad, message)


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda x: setattr(x.attr["strides"], "i", 1), FormatError, "must be of type ints"),
        (lambda x: x.attr["strides"].list.i.pop(), FormatError, "'strides' must hold 4 values"),
        (lambda x: x.attr.pop("padding"), FormatError, "'padding'"),
        (lambda x: x.input.pop(), FormatError, "'weights'"),
        (lambda x: x.input.__setitem__(1, "Const"), InputError, "must have rank 3 or more"),
    ],
)
def test_bad_tensorflow_nodes(damage, error, message):
    graph = frozen(lambda x: tf.nn.conv2d(x, normal(1, 1, 4, 2), 1, "SAME") + tf.constant(1.0))
    damage(next(x for x in graph.node if x.op == "Conv2D"))
    with pytest.raises(error, match=f"node 'Conv2D'.*{message}"):
        import_model(graph, outputs=["out/y_0"])


@pytest.mark.parametrize("name", [b"keep_dims", b"Sum", b"__inference"])
def test_a_name_that_is_not_text(tmp_path, name):
    content = frozen(tf.function(lambda x: tf.reduce_sum(x))).SerializeToString()
    assert name in content
    (path := tmp_path / "m.pb").write_bytes(content.replace(name, b"\xff" + name[1:]))
    with pytest.raises(FormatError, match="damaged"):
        import_model(path)


def test_an_empty_tensor_with_a_vast_axis():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [0, 2**40], "x")
        tf.debugging.check_numerics(x, "no")
    assert import_model(graph).graph.outputs[0].shape == (0, 2**40)
