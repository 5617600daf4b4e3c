"""Which function converts which ATen operator, and how PyTorch decomposes the others.

A converter takes the arguments of the operator's schema by position, with the defaults filled in,
and leaves out any at the end that mean nothing to it. With a keyword `dtype` it is told the type
that PyTorch gave its first result, and with `call` the node. Results are cast to their types.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch._decomp import get_decompositions
from torch._export.utils import _is_preservable_cia_op, _special_op_to_preserve_cia
from torch.export.exported_program import _override_composite_implicit_decomp

from graphkiln.frontends.torch.tensors import dtype_of
from graphkiln.ir.sizes import Size

Function = TypeVar("Function", bound=Callable[..., Any])

# Beyond the decompositions that `torch.export` applies by itself.
_ALSO_DECOMPOSED = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update _euclidean_dist addmv dist
    narrow_copy native_batch_norm permute_copy unbind_copy view_copy
"""


@dataclass(frozen=True)
class Call:
    """A node, for the converters that need what PyTorch knows about it."""

    node: Any
    values: Mapping[Any, Any]
    size_of: Callable[[Any], Size]
    """Translates a traced size or stride."""

    def traced(self, position: int = 0) -> Any:
        """An argument as the tracer saw it."""
        return self.node.args[position].meta["val"]


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]

    @functools.cached_property
    def _takes(self) -> inspect.FullArgSpec:
        return inspect.getfullargspec(self.function)

    def __call__(self, arguments: list[Any], call: Call) -> Any:
        keywords: dict[str, Any] = {"call": call} if "call" in self._takes.kwonlyargs else {}
        if "dtype" in self._takes.kwonlyargs:
            result = call.node.meta["val"]
            keywords["dtype"] = dtype_of(result[0] if isinstance(result, list | tuple) else result)
        count = None if self._takes.varargs else len(self._takes.args)
        return self.function(*arguments[:count], **keywords)


CONVERTERS: dict[Any, Converter] = {}
# For the calls that have a complex argument or result.
COMPLEX_CONVERTERS: dict[Any, Converter] = {}


def operators(names: str, overloads: str = "default") -> list[Any]:
    """ATen's operators for words such as "add.Tensor". A bare name stands for `overloads`."""
    return [
        getattr(getattr(torch.ops.aten, name), overload)
        for name, _, given in (word.partition(".") for word in names.split())
        for overload in (given or overloads).split()
    ]


def converts(
    targets: Any, overloads: str = "default", table: dict[Any, Converter] = CONVERTERS
) -> Callable[[Function], Function]:
    """Register a converter, for the names of ATen operators or for any one target of a node."""

    def register(function: Function) -> Function:
        for target in operators(targets, overloads) if isinstance(targets, str) else [targets]:
            assert target not in table, target
            table[target] = Converter(function)
        return function

    return register


def _with_natural_indices(target: Any, rule: Any, *arguments: Any, **keywords: Any) -> Any:
    """These operators come down to subscripts, which would count a negative index from the end."""
    indices = next(x for x in arguments[1:] if isinstance(x, torch.Tensor))
    torch._assert_async(
        (indices >= 0).all(), f"a negative index is out of range in {target._opname}"
    )
    return rule(*arguments, **keywords)


def _counting_from_the_end(rule: Any, x: Any, axis: int, indices: Any, value: Any) -> Any:
    """`index_fill` takes negative indices, and comes down to `index_copy`, which does not."""
    extent = x.shape[axis] if x.ndim else 1
    return rule(x, axis, torch.where(indices < 0, indices + extent, indices), value)


def decompositions() -> dict[Any, Any]:
    table = torch.export.default_decompositions().materialize()
    table = (
        get_decompositions([getattr(torch.ops.aten, x) for x in _ALSO_DECOMPOSED.split()]) | table
    )
    for target in operators("index_add index_copy max_unpool2d max_unpool3d"):
        table[target] = functools.partial(_with_natural_indices, target, table[target])
    for target in operators("index_fill", "int_Scalar int_Tensor"):
        table[target] = functools.partial(_counting_from_the_end, table[target])
    return {target: rule for target, rule in table.items() if target not in CONVERTERS}


@contextmanager
def keeping_composites_whole() -> Iterator[dict[Any, Any]]:
    """For tracing outside `torch.export`, where `linear` and its kind would fall apart.

    Gives the decompositions of the operators that do not do so by themselves.
    """
    composite = [x for x in CONVERTERS if hasattr(x, "_schema") and _is_preservable_cia_op(x)]
    table = {x: rule for x, rule in decompositions().items() if not _is_preservable_cia_op(x)}
    with _override_composite_implicit_decomp(dict.fromkeys(composite, _special_op_to_preserve_cia)):
        yield table
