"""The TensorFlow front end. Recognising a source does not import TensorFlow."""

from collections.abc import Sequence

from graphkiln.errors import UnsupportedError
from graphkiln.frontends.interface import ImportedModel, Shapes


def recognises(source: object) -> bool:
    return any(x.__module__.split(".")[0] in ("tensorflow", "keras") for x in type(source).__mro__)


def import_source(
    source: object,
    example_inputs: object,
    shapes: Shapes,
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
) -> ImportedModel:
    raise UnsupportedError("cannot compile a TensorFlow model. Export it to ONNX")
