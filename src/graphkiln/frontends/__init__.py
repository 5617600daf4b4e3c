"""Front ends: each translates one framework's models into a graph of primitives."""

import os
from collections.abc import Sequence
from pathlib import Path

from onnx import ModelProto

from graphkiln.errors import UnsupportedError
from graphkiln.frontends.interface import ImportedModel, Shapes
from graphkiln.frontends.onnx.files import LocatedModel, parse_model, read_model
from graphkiln.frontends.onnx.model import import_onnx

__all__ = ["ImportedModel", "import_model"]


def import_model(
    source: object,
    *,
    shapes: Shapes | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
) -> ImportedModel:
    """Read a model. The arguments mean what they mean to `graphkiln.compile`."""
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
            f"cannot compile a source of type {kind}. Export it to ONNX, and pass the file's "
            "path, the onnx.ModelProto or its bytes"
        )
    return import_onnx(model, path, {} if shapes is None else shapes, inputs, outputs)
