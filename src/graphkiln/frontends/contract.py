"""A converter's signature is its whole contract.

Inputs are positional, and their annotations say which kinds of value they take. Attributes are
keyword-only.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from graphkiln.errors import FormatError, UnsupportedError


@dataclass(frozen=True)
class Contract:
    function: Callable[..., Any]

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function, eval_str=True)

    @cached_property
    def attributes(self) -> frozenset[str]:
        parameters = self._signature.parameters.values()
        return frozenset(x.name for x in parameters if x.kind is x.KEYWORD_ONLY)

    def bind(
        self, inputs: Sequence[Any], attributes: Mapping[str, Any]
    ) -> list[tuple[inspect.Parameter, Any]]:
        """Each input with the parameter that takes it."""
        try:
            self._signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise FormatError(f"its inputs and attributes do not fit: {error}") from None
        takers = [x for x in self._signature.parameters.values() if x.kind is not x.KEYWORD_ONLY]
        return [(takers[min(k, len(takers) - 1)], value) for k, value in enumerate(inputs)]

    def call(
        self, inputs: Sequence[Any], attributes: Mapping[str, Any], kind_of: Callable[[Any], str]
    ) -> Any:
        for parameter, value in self.bind(inputs, attributes):
            if value is not None and not isinstance(value, parameter.annotation):
                raise UnsupportedError(f"its input '{parameter.name}' cannot be {kind_of(value)}")
        return self.function(*inputs, **attributes)
