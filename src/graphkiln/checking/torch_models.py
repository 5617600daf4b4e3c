"""Checking an exported PyTorch program against PyTorch."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from graphkiln.checking.examined import Examined, Refusal, Subject
from graphkiln.checking.locate import Step
from graphkiln.checking.references import Reference, ReferenceFailedError
from graphkiln.checking.survey import Obstacle
from graphkiln.errors import UnsupportedError
from graphkiln.frontends.torch import nodes
from graphkiln.frontends.torch.program import Program
from graphkiln.frontends.torch.tensors import dtype_of, from_array, to_array
from graphkiln.frontends.torch.translation.model import inner_tensors
from graphkiln.frontends.torch.translation.translator import UnsupportedOperatorsError
from graphkiln.ir.dtypes import DType
from graphkiln.runtime.feeds import Array


class TorchModel(Examined):
    def __init__(self, subject: Subject, program: Program) -> None:
        super().__init__(subject)
        self.program = program

    @property
    def source(self) -> Program:
        return self.program

    @cached_property
    def tensors(self) -> dict[str, Any]:
        return {**inner_tensors(self.program), **self.program.inputs, **self.program.outputs}

    def refusal(self, error: UnsupportedError) -> Refusal:
        places = error.places if isinstance(error, UnsupportedOperatorsError) else {}
        reason = "graphkiln has no such operator"
        return Refusal(str(error), tuple(Obstacle(k, reason, tuple(x)) for k, x in places.items()))

    def reference(self, feeds: Mapping[str, Array]) -> Reference:
        return _PyTorch(self, feeds)

    def inner_dtypes(self) -> list[DType]:
        traced = (node.meta.get("val") for node in self.program.module.graph.nodes)
        halves = (torch.float16, torch.bfloat16)
        return [dtype_of(x) for x in traced if getattr(x, "dtype", None) in halves]

    def steps(
        self, ends: Sequence[str], given: Collection[str]
    ) -> tuple[list[Step], Collection[str]]:
        starts, spelled = {self.tensors[x] for x in given}, {self.tensors[x]: x for x in ends}
        needed = nodes.needed(self.program.module.graph, spelled, starts)
        names = {node: nodes.name_of(node) for node in needed} | spelled
        steps = [
            Step(
                nodes.name_of(x),
                nodes.operator_of(x),
                [names[y] for y in x.all_input_nodes],
                [names[x]],
            )
            for x in needed
            if x.op == "call_function" and x not in starts
        ]
        real = (name for name, x in self.tensors.items() if not _is_complex(x))
        return steps, set(real)


def _is_complex(node: Any) -> bool:
    traced = getattr(node, "meta", {}).get("val")
    return isinstance(traced, torch.Tensor) and bool(traced.is_complex())


class _PyTorch(Reference):
    """Runs the program's nodes one by one, after PyTorch's own decompositions."""

    name = "pytorch"
    version = str(torch.__version__)

    def __init__(self, model: TorchModel, feeds: Mapping[str, Array]) -> None:
        super().__init__(model.source, feeds)
        self._model = model

    def compute(self, names: Sequence[str]) -> dict[str, Array]:
        program, tensors = self._model.program, self._model.tensors
        starts = {**tensors, **program.inputs}
        interpreter = torch.fx.Interpreter(program.module)
        interpreter.env = values = dict(program.weights)
        for name, array in self.feeds.items():
            fed = from_array(np.array(array))
            values[starts[name]] = (
                fed if isinstance(starts[name].meta["val"], torch.Tensor) else fed.item()
            )
        try:
            with torch.no_grad():
                for node in nodes.needed(program.module.graph, map(tensors.get, names), values):
                    if node not in values:
                        values[node] = interpreter.run_node(node)
        # Its errors have no base class of their own.
        except Exception as error:
            reason = " ".join(str(error).split())
            raise ReferenceFailedError(f"PyTorch cannot run the model: {reason:.300}") from None
        found = {name: values.get(tensors[name], tensors[name]) for name in names}
        return {
            k: to_array(x) if isinstance(x, torch.Tensor) else np.asarray(x)
            for k, x in found.items()
        }
