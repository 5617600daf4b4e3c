"""Files that are not what they should be, and external data."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from graphkiln import FormatError, GraphkilnError, UnsupportedError
from graphkiln.frontends import import_model
from tests.onnx_models import assert_same, make_model, node, random, run

X, WEIGHTS, BIAS = random(2, 16), random(16, 8), random(8)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 90387606\n"
PAGE = b"\n<!DOCTYPE html>\n<html><head><title>Sign in</title></head></html>"


def linear():
    nodes = [node("MatMul", "x,w", "p"), node("Add", "p,b", "y")]
    return make_model(nodes, {"x": X}, ["y"], {"w": WEIGHTS, "b": BIAS})


@pytest.fixture
def path(tmp_path):
    """A model in a folder of its own, with its weights in `model.data`."""
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    onnx.save(linear(), path, save_as_external_data=True, location="model.data", size_threshold=0)
    return path


def set_external(path, key, value):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == key).value = value
    path.write_bytes(model.SerializeToString())


def assert_refused(source, message, error=FormatError):
    with pytest.raises(error, match=re.escape(message)) as caught:
        import_model(source)
    return str(caught.value)


def test_every_kind_of_source(path):
    model = linear()
    for source in (model, model.SerializeToString(), path, str(path)):
        assert import_model(source).input_names == ("x",)
    assert_refused(X, "type numpy.ndarray", UnsupportedError)


def test_missing_file_and_folder(path):
    assert_refused(path.with_name("other.onnx"), "other.onnx' does not exist")
    assert str(path) in assert_refused(path.parent, "is a folder")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (POINTER, "git lfs pull"),
        (PAGE, "web page"),
        (b"Not Found", "not an ONNX"),
    ],
)
def test_failed_download(path, content, message):
    path.write_bytes(content)
    assert str(path) in assert_refused(path, message)
    assert_refused(content, message)


def test_file_cut_at_any_byte():
    content = linear().SerializeToString()
    for length in range(1, len(content)):
        assert_refused(content[:length], "cut short")


def test_any_damaged_byte_gives_a_model_or_an_error():
    nodes = [
        node("Reshape", "x,shape", "r"),
        node("Transpose", "r", "t", perm=[1, 0]),
        node("Pad", "t,pads", "p", mode="edge"),
        node("Cast", "p", "c", to=7),
        node("Concat", "c,c", "y", axis=1),
    ]
    constants = {"shape": [4, -1], "pads": [1, 0, 0, 1]}
    content = make_model(nodes, {"x": X}, ["y"], constants).SerializeToString()
    refused = 0
    for position in range(len(content)):
        for change in (1, 8, 128):
            damaged = bytearray(content)
            damaged[position] ^= change
            try:
                import_model(damaged)
            except GraphkilnError:
                refused += 1
    assert refused > len(content)


@pytest.mark.parametrize(("suffix", "message"), [(".pt", "PyTorch"), (".kiln", "`load`")])
def test_other_formats_are_named(tmp_path, suffix, message):
    path = tmp_path / f"model{suffix}"
    path.write_bytes(b"PK\x03\x04\xff\xff\xff\xff")
    assert_refused(path, message, GraphkilnError)


def test_external_data_loads(path):
    assert_same(run(path, {"x": X}), [X @ WEIGHTS + BIAS])


def test_external_data_is_mapped(path):
    arrays = [x.value for x in import_model(path).graph.tensors() if x.value is not None]
    assert len(arrays) == 2
    for array in arrays:
        while array is not None and not isinstance(array, np.memmap):
            array = array.base
        assert array.filename == path.with_name("model.data")


def test_packed_external_data(tmp_path):
    codes = np.arange(-8, 7).reshape(3, 5).astype(ml_dtypes.int4)
    model = make_model([node("DequantizeLinear", "q,s", "y")], {"s": X[0, 0]}, ["y"], {"q": codes})
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert_same(run(tmp_path / "m.onnx", {"s": X[0, 0]}), [codes.astype(np.float32) * X[0, 0]])


def test_missing_external_data(path):
    path.with_name("model.data").unlink()
    assert str(path.with_name("model.data")) in assert_refused(path, "'model.data' is missing")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "cut short"), (bytes(100), "cut short"), (POINTER, "LFS"), (PAGE, "web page")],
)
def test_failed_download_of_external_data(path, content, message):
    path.with_name("model.data").write_bytes(content)
    assert "model.data" in assert_refused(path, message)


@pytest.mark.parametrize(("key", "value"), [("offset", "-4"), ("offset", "x"), ("length", "4")])
def test_damaged_reference_to_external_data(path, key, value):
    set_external(path, key, value)
    assert_refused(path, "is damaged")


def test_external_data_needs_a_path(path):
    assert_refused(path.read_bytes(), "Pass the model's path")


def test_external_data_stays_inside_the_folder(path, tmp_path):
    outside = path.with_name("model.data").rename(tmp_path / "outside.data")
    path.with_name("link.data").symlink_to(outside)
    path.with_name("up").symlink_to(tmp_path)
    for location in ("../outside.data", str(outside), "link.data", "up/outside.data"):
        set_external(path, "location", location)
        assert_refused(path, "outside the model's folder")


def test_model_and_data_linked_into_one_store(path, tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for number, name in enumerate(("model.onnx", "model.data")):
        (snapshot / name).symlink_to(path.with_name(name).rename(path.with_name(f"blob{number}")))
    assert import_model(snapshot / "model.onnx").output_names == ("y",)


def test_sparse_weights():
    model = make_model([node("Add", "x,a", "p"), node("Add", "p,b", "y")], {"x": X}, ["y"])
    expected = X.copy()
    for name, indices in (("a", [1, 18]), ("b", [[0, 1], [1, 2]])):
        values = numpy_helper.from_array(np.float32([3, 4]), name)
        positions = numpy_helper.from_array(np.array(indices))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, positions, X.shape))
        expected[[0, 1], [1, 2]] += (3, 4)
    assert_same(run(model, {"x": X}), [expected])
