"""Which function converts which ONNX operator, from which opset on.

A converter's signature is its whole contract. Inputs are positional, with None for an omitted one.
Attributes are keyword-only: strings are decoded, lists are tuples, tensors are arrays and graphs
are `Subgraph`s. A converter that takes `output_count` is told how many outputs the node has.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from graphkiln.errors import FormatError, UnsupportedError
from graphkiln.ir.tensor import Tensor

# Takes the inputs of a graph attribute, translates its nodes afresh, and gives its outputs.
Subgraph: TypeAlias = Callable[..., list[Tensor]]
Function = TypeVar("Function", bound=Callable[..., Tensor | Sequence[Tensor | None]])


@dataclass(frozen=True)
class Converter:
    since: int
    function: Callable[..., Tensor | Sequence[Tensor | None]]

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def _keywords(self) -> frozenset[str]:
        parameters = self._signature.parameters.values()
        return frozenset(x.name for x in parameters if x.kind is x.KEYWORD_ONLY)

    def __call__(
        self, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any], output_count: int
    ) -> list[Tensor | None]:
        if unknown := sorted(attributes.keys() - (self._keywords - {"output_count"})):
            raise UnsupportedError(f"the attribute '{unknown[0]}' is not supported")
        if "output_count" in self._keywords:
            attributes = {**attributes, "output_count": output_count}
        inputs = list(inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        try:
            bound = self._signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise FormatError(f"its inputs and attributes do not fit: {error}") from None
        for name, value in bound.arguments.items():
            parameter = self._signature.parameters[name]
            if value is None and parameter.annotation in (Tensor, "Tensor"):
                raise FormatError(f"its input '{name}' is missing")
        result = self.function(*inputs, **attributes)
        return [result] if isinstance(result, Tensor) else list(result)


# By domain and operator, newest first.
CONVERTERS: dict[tuple[str, str], list[Converter]] = {}


def converts(operator: str, since: int = 1, domain: str = "") -> Callable[[Function], Function]:
    """Register a converter. It serves every opset from `since` until a later one takes over."""

    def register(function: Function) -> Function:
        versions = CONVERTERS.setdefault((domain, operator), [])
        assert all(version.since != since for version in versions), (operator, since)
        versions.append(Converter(since, function))
        versions.sort(key=lambda version: -version.since)
        return function

    return register


def find_converter(domain: str, operator: str, opset: int) -> Converter | None:
    return next((x for x in CONVERTERS.get((domain, operator), ()) if x.since <= opset), None)
