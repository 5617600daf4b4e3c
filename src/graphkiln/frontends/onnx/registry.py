"""Which function converts which ONNX operator, from which opset on.

A converter's signature is its whole contract. Inputs are positional, with None for an omitted one,
and their annotations say which kinds of `Value` they take. Attributes are keyword-only: strings are
decoded, lists are tuples, tensors are arrays and graphs are `Body`s. A converter that takes
`output_count` is told how many outputs the node has.

What many operators share, such as axes that are data, is an adapter around their converters.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias, TypeVar

from graphkiln.errors import UnsupportedError
from graphkiln.frontends.common.contract import Contract
from graphkiln.ops.control.values import Value, kind_of

# What an adapter calls: the operator, on any inputs and attributes.
Convert: TypeAlias = Callable[..., list[Any]]
Conversion: TypeAlias = Callable[..., Value | Sequence[Value | None]]
Function = TypeVar("Function", bound=Conversion)


def _as_list(conversion: Conversion, /, *inputs: Any, **attributes: Any) -> list[Value | None]:
    result = conversion(*inputs, **attributes)
    return list(result) if isinstance(result, Sequence) else [result]


@dataclass(frozen=True)
class Converter:
    operator: tuple[str, str]
    since: int
    function: Conversion

    @cached_property
    def _contract(self) -> Contract:
        return Contract(self.function)

    @cached_property
    def attributes(self) -> frozenset[str]:
        return self._contract.attributes - {"output_count"}

    def __call__(
        self, inputs: Sequence[Value | None], attributes: Mapping[str, Any], output_count: int
    ) -> list[Value | None]:
        if unknown := sorted(attributes.keys() - self.attributes):
            raise UnsupportedError(f"the attribute '{unknown[0]}' is not supported")
        if "output_count" in self._contract.attributes:
            attributes = {**attributes, "output_count": output_count}
        inputs = list(inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        self._contract.require_types(attributes)
        self._contract.bind(inputs, attributes)
        convert: Convert = self._convert
        for adapter in ADAPTERS.get(self.operator, ()):
            convert = partial(_as_list, adapter, convert)
        return convert(*inputs, **attributes)

    def _convert(self, /, *inputs: Value | None, **attributes: Any) -> list[Value | None]:
        return _as_list(self._contract.call, inputs, attributes, kind_of)


# By domain and operator: converters newest first, and adapters innermost first.
CONVERTERS: dict[tuple[str, str], list[Converter]] = {}
ADAPTERS: dict[tuple[str, str], list[Conversion]] = {}


def converts(operator: str, since: int = 1, domain: str = "") -> Callable[[Function], Function]:
    """Register a converter. It serves every opset from `since` until a later one takes over."""

    def register(function: Function) -> Function:
        versions = CONVERTERS.setdefault((domain, operator), [])
        assert all(version.since != since for version in versions), (operator, since)
        versions.append(Converter((domain, operator), since, function))
        versions.sort(key=lambda version: -version.since)
        return function

    return register


def adapts(*operators: str) -> Callable[[Function], Function]:
    """Register an adapter: it gets a `Convert`, then the node's inputs and attributes."""

    def register(function: Function) -> Function:
        for operator in operators:
            ADAPTERS.setdefault(("", operator), []).append(function)
        return function

    return register


def find_converter(domain: str, operator: str, opset: int) -> Converter | None:
    return next((x for x in CONVERTERS.get((domain, operator), ()) if x.since <= opset), None)
