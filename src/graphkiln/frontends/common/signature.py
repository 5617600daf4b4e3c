"""A model's inputs and outputs, as its manifest lists them."""

from collections.abc import Sequence

from graphkiln.frontends.common.interface import ImportedModel
from graphkiln.ir.dtypes import DType
from graphkiln.ir.graph import Graph, symbols_of
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor
from graphkiln.runtime.format.manifest import TensorSpec


def input_specs(model: ImportedModel) -> tuple[TensorSpec, ...]:
    return _specs(model.graph, model.input_names, model.input_dtypes, model.graph.inputs)


def output_specs(model: ImportedModel, optimised: Graph) -> tuple[TensorSpec, ...]:
    return _specs(optimised, model.output_names, model.output_dtypes, optimised.outputs)


def open_size_names(specs: Sequence[TensorSpec]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(x for spec in specs for x in spec.shape if isinstance(x, str)))


def _specs(
    graph: Graph, names: Sequence[str], dtypes: Sequence[DType], tensors: Sequence[Tensor]
) -> tuple[TensorSpec, ...]:
    def label(extent: Size) -> int | str:
        if isinstance(extent, int):
            return extent
        return str(extent) if symbols_of(extent).isdisjoint(graph.bindings) else "?"

    return tuple(
        TensorSpec(name, dtype, tuple(map(label, tensor.shape)))
        for name, dtype, tensor in zip(names, dtypes, tensors, strict=True)
    )
