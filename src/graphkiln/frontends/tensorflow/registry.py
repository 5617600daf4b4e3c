"""Which function converts which TensorFlow operator.

Inputs are positional and attributes are keyword-only, with TensorFlow's defaults, since files leave
those out. A type is its code, and a function is a `Subgraph`. A converter that takes `wanted` is
told which of its outputs are read, and need only give those, in a mapping by position.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from graphkiln.frontends.contract import Contract
from graphkiln.frontends.tensorflow.nodes import Body, Ref
from graphkiln.frontends.tensorflow.values import Value

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Subgraph:
    """`compute` translates any of the body's tensors afresh, from the values of others."""

    body: Body
    compute: Callable[[Mapping[Ref, Value], Sequence[Ref]], list[Value]]

    def results(self, arguments: Sequence[Value], wanted: Sequence[int]) -> list[Value]:
        given = dict(zip(self.body.parameters, arguments, strict=True))
        return self.compute(given, [self.body.results[k] for k in wanted])


CONVERTERS: dict[str, Contract] = {}
# Of the operators with several outputs, which functions refer to by name.
OUTPUT_NAMES: dict[str, list[str]] = {}
# The operators that treat the two parts of a complex tensor alike.
PARTWISE: set[str] = set()


def converts(
    *operators: str, outputs: str = "", partwise: bool = False
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for operator in operators:
            assert operator not in CONVERTERS, operator
            CONVERTERS[operator] = Contract(function)
            if outputs:
                OUTPUT_NAMES[operator] = outputs.split()
        PARTWISE.update(operators if partwise else ())
        return function

    return register
