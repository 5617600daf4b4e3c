"""What all kernels share. A template makes one kernel group's result in one or more passes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol, TypeVar

from graphkiln.backends.cuda.codegen.code import Code
from graphkiln.backends.cuda.context import Context
from graphkiln.decisions import Choice, sizes_text
from graphkiln.errors import UnsupportedError
from graphkiln.ir import expr
from graphkiln.ir.addressing import flatten, unflatten
from graphkiln.ir.dtypes import DType, short_name
from graphkiln.ir.expr import Expr, Load
from graphkiln.ir.primitives import Conv, Map, WeightOnlyMatmul
from graphkiln.ir.rewrite import Rewriter, element, replace_loads
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor
from graphkiln.plan.groups import Group

T = TypeVar("T")


class Pass(Protocol):
    """One launch. `write` gives the number of programs, and may be called more than once."""

    @property
    def warps(self) -> int: ...

    @property
    def stages(self) -> int: ...

    def write(self, code: Code) -> Size: ...


def refusal(nodes: Sequence[str], reason: str) -> UnsupportedError:
    named = ", ".join(f"'{node}'" for node in nodes[-3:]) or "with no name"
    return UnsupportedError(f"node {named} has no GPU kernel: {reason}")


class Template(ABC):
    name: str
    # Raise it when a change to the code makes the banks' records for this template worthless.
    version = 1
    title: str
    scratch_bytes: Size = 0

    def __init__(self, group: Group, context: Context) -> None:
        self.group, self.context = group, context
        self.choices: list[Choice[Any]] = []
        # By the type of their operands.
        self.operations: dict[DType, Size] = {}

    @abstractmethod
    def passes(self) -> Sequence[Pass]: ...

    def titled(self, *extents: Size, at: Sequence[Size] = ()) -> str:
        """The name with the sizes that matter. An open size is written N."""
        return f"{self.name}_{sizes_text(extents) or 1}{f'_at_{sizes_text(at)}' if at else ''}"

    @cached_property
    def structure(self) -> str:
        """What a choice depends on, with no name of the user's: types, sizes, multiprocessors."""
        anchor, op, context = self.group.anchor, self.group.anchor.op, self.context
        parts = [
            f"{'constant ' * (x.value is not None)}{'view ' * (x in self.group.views)}"
            f"{short_name(context.stored(x))}[{sizes_text(x.shape)}]"
            for x in op.direct_operands
        ]
        if isinstance(op, WeightOnlyMatmul):
            parts.append(f"coded {op.right!r}")
        if isinstance(op, Conv) and {*op.strides, *op.dilations} - {1}:
            parts.append(f"strides {sizes_text(op.strides)}, dilations {sizes_text(op.dilations)}")
        result = f"{short_name(context.precision.of_product(anchor))}[{sizes_text(anchor.shape)}]"
        return f"{self.name}({', '.join(parts)}) to {result} on {context.gpu.multiprocessors}"

    def choose(self, aspect: str, candidates: Sequence[T]) -> T:
        """Ask `decisions`. After its first word, `aspect` may add to the structure."""
        key, unique = f"{aspect} of {self.structure}", list(dict.fromkeys(candidates))
        self.choices.append(self.context.decisions.choose("operator", key, unique, self.version))
        chosen: T = self.choices[-1].value
        return chosen

    def operand(self, tensor: Tensor, indices: Sequence[Size]) -> Expr:
        """An element of one of the anchor's operands, by address."""
        is_view = tensor in self.group.views
        return self.context.lower(element(tensor, indices) if is_view else tensor[indices])

    def finished(self, indices: Sequence[Size], raw: Expr) -> tuple[Load, Expr]:
        """Where the anchor's value at some indices ends up, and what the epilogue makes of it."""
        anchor, result = self.group.anchor, self.group.result
        if result is anchor:
            return self.context.place(result, indices), raw
        assert isinstance(result.op, Map)
        if result.shape != anchor.shape:
            indices = unflatten(flatten(indices, anchor.shape), result.shape)
        mark = expr.Placeholder("anchor", anchor.dtype)
        body = replace_loads(result.op.body, lambda x: mark if x.tensor is anchor else x)
        body = self.context.lower(element(Tensor(Map(body), result.shape, result.dtype), indices))
        body = Rewriter(visit=lambda node: raw if node is mark else node).expr(body)
        return self.context.place(result, indices), body

    def bytes_read(self, operand: Tensor) -> Size:
        return self.context.byte_count(operand)
