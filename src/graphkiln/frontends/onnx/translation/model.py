"""Import a whole ONNX model: choose where it starts and ends, and type its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto, ValueInfoProto, checker, shape_inference

from graphkiln.errors import FormatError, InputError, UnsupportedError
from graphkiln.frontends.common import interface
from graphkiln.frontends.common.interface import Axis, ImportedModel, Shapes
from graphkiln.frontends.onnx.reading.element_types import any_dtype_of
from graphkiln.frontends.onnx.reading.files import require_whole
from graphkiln.frontends.onnx.reading.weights import WeightReader
from graphkiln.frontends.onnx.translation.definitions import Definitions
from graphkiln.frontends.onnx.translation.order import initializers, needed, text
from graphkiln.frontends.onnx.translation.translator import Translator
from graphkiln.ir import build, scope
from graphkiln.ir.dtypes import UINT8, DType
from graphkiln.ir.sizes import Shape, Symbol
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.control.carried import flatten
from graphkiln.ops.control.values import Value, kind_of
from graphkiln.ops.quantization.small_types import SMALL_TYPES, SmallTypeTensor


@dataclass(frozen=True)
class _InputType:
    dtype: DType
    axes: Sequence[Axis] | None


def import_onnx(
    model: ModelProto,
    path: Path | None,
    shapes: Shapes,
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
) -> ImportedModel:
    require_whole(model, "the model")
    importer = _Importer(model, path, shapes)
    produced = (name for node in model.graph.node for name in node.output if name)
    names = (*importer.declared, *initializers(model.graph), *produced)
    tensors = dict.fromkeys(name for name in names if isinstance(name, str))
    interface.require_names("inputs", inputs or (), tensors, "tensor")
    interface.require_names("outputs", outputs or (), tensors, "tensor")
    starts = list(inputs or ())
    interface.require_names("shapes", list(shapes), [*importer.declared, *starts], "input")
    ends = list(dict.fromkeys(x.name for x in model.graph.output) if outputs is None else outputs)
    if not ends and outputs is not None:
        raise InputError("`outputs` is empty. Name at least one tensor, or leave it out")
    if not ends:
        raise FormatError("the model has no outputs. Choose some with `outputs`")
    if inputs is None and outputs is None:
        starts = list(importer.declared)
    return importer.translate(starts, ends)


class _Importer:
    def __init__(self, model: ModelProto, path: Path | None, shapes: Shapes) -> None:
        self.model, self.shapes = model, shapes
        self.translator = Translator(Definitions.of(model), WeightReader(path))
        # Old files list their weights as inputs too.
        stored = initializers(model.graph)
        self.declared = {x.name: x for x in model.graph.input if x.name not in stored}

    def translate(self, starts: Sequence[str], ends: Sequence[str]) -> ImportedModel:
        """The inputs are `starts`, then the model's own that are still needed."""
        nodes, sources = needed(self.model.graph.node, ends, {*starts, *self.declared})
        names = list(dict.fromkeys((*starts, *(x for x in self.declared if x in sources))))
        try:
            types = {name: self._input_type(name) for name in names}
            shapes = interface.input_shapes({x: self._axes(x, types[x]) for x in names})
            with scope.building() as graph:
                given = {x: _input(text(x), shapes[x], types[x].dtype) for x in names}
                values = self.translator.graph(self.model.graph, given, ends)
                results = list(map(_output, ends, values))
                graph.outputs = flatten(results)
        except UnsupportedError:
            # Only now, since an operator in a branch that is never taken does no harm.
            self.translator.definitions.require_supported(nodes)
            raise
        return ImportedModel(
            graph,
            tuple(map(text, names)),
            tuple(map(text, ends)),
            {text(entry.key): text(entry.value) for entry in self.model.metadata_props},
            tuple(types[name].dtype for name in names),
            tuple(result.dtype for result in results),
        )

    def _axes(self, name: str, found: _InputType) -> Sequence[Axis]:
        if name in self.shapes:
            rank = None if found.axes is None else len(found.axes)
            return interface.requested_axes(name, self.shapes[name], rank)
        if found.axes is None:
            raise InputError(
                f"the model does not say what rank the input '{name}' has. "
                f"Give it a shape, such as shapes={{{name!r}: (1, 'n')}}"
            )
        return found.axes

    def _input_type(self, name: str) -> _InputType:
        if name in self.declared:
            return _declared_type(self.declared[name])
        try:
            before = self.translate((), [name])
        except (UnsupportedError, InputError):
            # What comes before a cut need not be something that graphkiln can compile.
            return self._inferred_type(name)
        (tensor,) = before.graph.outputs
        axes = [x.name if isinstance(x, Symbol) and x.serial == 0 else x for x in tensor.shape]
        return _InputType(before.output_dtypes[0], axes)

    def _inferred_type(self, name: str) -> _InputType:
        try:
            graph = shape_inference.infer_shapes(self.model).graph
        except (shape_inference.InferenceError, checker.ValidationError):
            graph = self.model.graph
        for value in (*graph.value_info, *graph.output):
            if value.name == name and value.type.WhichOneof("value"):
                return _declared_type(value)
        raise UnsupportedError(
            f"cannot cut the model at '{name}': the nodes before it cannot be compiled, and the "
            "file does not give its type. Add it to the graph's value_info"
        )


def _input(name: str, shape: Shape, dtype: DType) -> Value:
    if dtype in SMALL_TYPES:
        return SmallTypeTensor(build.graph_input(name, shape, UINT8), dtype)
    return build.graph_input(name, shape, dtype)


def _output(name: str, value: Value) -> Tensor | SmallTypeTensor:
    if not isinstance(value, Tensor | SmallTypeTensor):
        raise UnsupportedError(
            f"the output '{name}' is {kind_of(value)}, but only tensors are supported. "
            "Cut the model before it with `outputs`"
        )
    return value


def _declared_type(value: ValueInfoProto) -> _InputType:
    kind = value.type.WhichOneof("value")
    if kind is None:
        raise FormatError(f"the model is damaged: the input '{value.name}' has no type")
    if kind != "tensor_type":
        raise UnsupportedError(
            f"the input '{value.name}' is of the kind '{kind.removesuffix('_type')}', but only "
            "tensors are supported. Cut the model after it with `inputs`"
        )
    tensor = value.type.tensor_type
    try:
        dtype = any_dtype_of(tensor.elem_type)
    except (FormatError, UnsupportedError) as error:
        advice = "Cut the model after it with `inputs`"
        raise type(error)(f"input '{value.name}': {error}. {advice}") from None
    axes = [
        x.dim_value
        if x.HasField("dim_value") and x.dim_value >= 0
        else interface.named_axis(text(x.dim_param))
        for x in tensor.shape.dim
    ]
    return _InputType(dtype, axes if tensor.HasField("shape") else None)
