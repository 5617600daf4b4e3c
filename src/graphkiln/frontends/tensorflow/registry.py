"""Which function converts which TensorFlow operator.

Inputs are positional and attributes are keyword-only, with TensorFlow's defaults, since files leave
those out. A type is its code, and a function is a `Subgraph`. A converter that takes `wanted` is
told which of its outputs are read, and need only give those, in a mapping by position.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from graphkiln.errors import FormatError
from graphkiln.frontends.common.contract import Contract
from graphkiln.frontends.tensorflow.graph.nodes import CONTROL_SLOT, Body, Ref
from graphkiln.frontends.tensorflow.translation.values import Value, require_computed

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Subgraph:
    """`compute` translates any of the body's tensors afresh, from the values of others.

    `assertions` gives what else must be computed with some results, for the body's own checks.
    """

    body: Body
    compute: Callable[[Mapping[Ref, Value], Sequence[Ref]], list[Value]]
    assertions: Callable[[Sequence[Ref]], list[Ref]]

    def given(self, arguments: Sequence[Value]) -> dict[Ref, Value]:
        if len(arguments) != (count := len(self.body.parameters)):
            raise FormatError(f"its function takes {count} arguments, not {len(arguments)}")
        return dict(zip(self.body.parameters, arguments, strict=True))

    def refs(self, wanted: Sequence[int]) -> list[Ref]:
        if (last := max(wanted, default=-1)) >= (count := len(self.body.results)):
            raise FormatError(f"its output {last} is read, but its function has {count} results")
        return [self.body.results[k] for k in wanted]

    def checked(
        self, given: Mapping[Ref, Value], results: Sequence[Ref], assertions: Sequence[Ref]
    ) -> list[Value]:
        values = self.compute(given, [*results, *assertions])
        pairs = zip(assertions, values[len(results) :], strict=True)
        require_computed(value for ref, value in pairs if ref.output == CONTROL_SLOT)
        return values[: len(results)]

    def results(self, arguments: Sequence[Value], wanted: Sequence[int]) -> list[Value]:
        refs = self.refs(wanted)
        return self.checked(self.given(arguments), refs, self.assertions(refs))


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
