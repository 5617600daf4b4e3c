"""Front ends: each translates one framework's models into a graph of primitives."""

import os
from collections.abc import Sequence
from pathlib import Path

from onnx import ModelProto

from graphkiln.errors import UnsupportedError
from graphkiln.frontends import tensorflow, torch
from graphkiln.frontends.interface import ImportedModel, Shapes
from graphkiln.frontends.onnx.files import LocatedModel, parse_model, read_model
from graphkiln.frontends.onnx.model import import_onnx

__all__ = ["ImportedModel", "import_model"]


def import_model(
    source: object,
    example_inputs: object = None,
    *,
    shapes: Shapes | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
) -> ImportedModel:
    """Read a model. The arguments mean what they mean to `graphkiln.compile`."""
    shapes = {} if shapes is None else shapes
    if torch.recognises(source):
        return torch.import_source(source, example_inputs, shapes, inputs, outputs)
    if tensorflow.recognises(source):
        return tensorflow.import_source(source, example_inputs, shapes, inputs, outputs)
    path = None
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        model = read_model(path)
    elif isinstance(source, bytes | bytearray | memoryview):
        model = parse_model(bytes(source), "the model")
    elif isinstance(source, ModelProto):
        model = source
    elif isinstance(source, LocatedModel):
        model, path = source.model, source.path
    else:
        kind = f"{type(source).__module__}.{type(source).__qualname__}".removeprefix("builtins.")
        raise UnsupportedError(
            f"cannot compile a source of type {kind}. Pass the path of a model, or an ONNX, "
            "PyTorch or TensorFlow model itself"
        )
    if example_inputs is not None:
        raise UnsupportedError(
            "`example_inputs` is for sources that must be traced, and an ONNX model is not one. "
            "Leave it out, and fix sizes with `shapes`."
        )
    return import_onnx(model, path, shapes, inputs, outputs)
