"""The base of both back ends' templates. A template generates the code of one kernel group."""

from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

from graphkiln.backends.common.context import BaseContext
from graphkiln.decisions import Choice, sizes_text
from graphkiln.ir.access import strided_view, viewed
from graphkiln.ir.addressing import Affine, flatten
from graphkiln.ir.dtypes import UINT8, DType
from graphkiln.ir.expr import Expr
from graphkiln.ir.primitives import HEAVY, Conv, WeightOnlyMatmul
from graphkiln.ir.rewrite import element, replace_loads
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor
from graphkiln.plan.groups import Group

ContextT = TypeVar("ContextT", bound=BaseContext, covariant=True)


class BaseTemplate(Generic[ContextT]):
    """Banks are keyed by titles and structure keys. Changing that text loses their records."""

    name: str
    title: str
    # Raise it when a change to the code makes the banks' records for this template worthless.
    version = 1

    def __init__(self, group: Group, context: ContextT) -> None:
        self.group, self.context = group, context
        # The tunable choices that shape its code.
        self.choices: list[Choice[Any]] = []
        # By operand type. A GEMM counts its multiplications and additions, but not its epilogue.
        self.operations: dict[DType, Size] = {}

    @property
    def full_name(self) -> str:
        """The name, with `_coded` for weight-only quantisation and `_u8` for int8 products."""
        op = self.group.anchor.op
        if isinstance(op, WeightOnlyMatmul):
            return f"{self.name}_coded"
        is_int8 = isinstance(op, HEAVY) and op.direct_operands[0].dtype == UINT8
        return f"{self.name}_u8" if is_int8 else self.name

    def titled(self, *extents: Size, at: Sequence[Size] = ()) -> str:
        """The name with the sizes that matter. An open size is written N."""
        place = f"_at_{sizes_text(at)}" if at else ""
        return f"{self.full_name}_{sizes_text(extents) or 1}{place}"

    def structure_key(self, name: str, operands: Iterable[str], result: str) -> str:
        """What a tunable choice depends on. It holds no name of the user's."""
        op, parts = self.group.anchor.op, list(operands)
        if isinstance(op, WeightOnlyMatmul):
            # Released banks hold the word "coded", here and in `full_name`, so it must stay.
            parts.append(f"coded {op.right!r}")
        if isinstance(op, Conv) and {*op.strides, *op.dilations} - {1}:
            parts.append(f"strides {sizes_text(op.strides)}, dilations {sizes_text(op.dilations)}")
        return f"{name}({', '.join(parts)}) to {result}"

    def bytes_read(self, operand: Tensor) -> Size:
        return self.context.byte_count(operand)

    def operand(self, tensor: Tensor, indices: Sequence[Size]) -> Expr:
        """An element of one of the anchor's operands, as a load by address."""
        is_view = tensor in self.group.views
        return self.context.lower(element(tensor, indices) if is_view else tensor[indices])

    def lower(self, body: Expr) -> Expr:
        """One of the anchor's own expressions, with loads by address."""
        views = self.group.views
        return self.context.lower(
            replace_loads(body, lambda x: element(x.tensor, x.indices) if x.tensor in views else x)
        )

    def strided(self, tensor: Tensor) -> tuple[Tensor, Affine]:
        """The stored tensor behind an operand, and the operand's layout from its first element."""
        load = viewed(tensor) if tensor in self.group.views else None
        source = load.tensor if load else tensor
        stored = Affine(0, self.context.homes[source].layout.strides)
        layout = strided_view(tensor, stored) if load else stored
        assert layout is not None
        return source, layout

    def is_dense(self, tensor: Tensor) -> bool:
        """Whether an operand is all of a stored tensor, in row-major order."""
        source, layout = self.strided(tensor)
        in_order = layout.at(tensor.indices) == flatten(tensor.indices, tensor.shape)
        return in_order and source.size == tensor.size
