"""The base of the GPU's templates. Each makes a kernel group's result in one or more launches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from graphkiln.backends.common.epilogue import lower_epilogue
from graphkiln.backends.common.template import BaseTemplate
from graphkiln.backends.cuda.codegen.code import Code
from graphkiln.backends.cuda.context import Context
from graphkiln.decisions import sizes_text
from graphkiln.errors import UnsupportedError
from graphkiln.ir import expr
from graphkiln.ir.dtypes import short_name
from graphkiln.ir.expr import Expr, Load
from graphkiln.ir.rewrite import Rewriter
from graphkiln.ir.sizes import Size

T = TypeVar("T")


@dataclass(frozen=True)
class Launch:
    """`write` gives the number of programs, and may be called more than once."""

    write: Callable[[Code], Size]
    warps: int = 4
    stages: int = 1


def refusal(nodes: Sequence[str], reason: str) -> UnsupportedError:
    named = ", ".join(f"'{node}'" for node in nodes[-3:]) or "with no name"
    return UnsupportedError(f"node {named} has no GPU kernel: {reason}")


class Template(BaseTemplate[Context]):
    launches: list[Launch]
    scratch_bytes: Size = 0

    @cached_property
    def structure(self) -> str:
        """The structure key: types, sizes and multiprocessors."""
        anchor, context, parts = self.group.anchor, self.context, []
        for operand in anchor.op.direct_operands:
            text = f"{short_name(context.stored(operand))}[{sizes_text(operand.shape)}]"
            if operand in self.group.views:
                text = f"view {text}"
            parts.append(text if operand.value is None else f"constant {text}")
        result = f"{short_name(context.precision.of_product(anchor))}[{sizes_text(anchor.shape)}]"
        result += f" on {context.gpu.multiprocessors}"
        return self.structure_key(self.full_name, parts, result)

    def choose(self, aspect: str, candidates: Sequence[T]) -> T:
        """Ask `decisions`. After its first word, `aspect` may add to the structure."""
        key, unique = f"{aspect} of {self.structure}", list(dict.fromkeys(candidates))
        choice = self.context.decisions.choose("operator", key, unique, self.version)
        self.choices.append(choice)
        return choice.value

    def epilogue(self, indices: Sequence[Size], raw: Expr) -> tuple[Load, Expr]:
        """The place to store to and the value to store, given the anchor's value at `indices`."""
        mark = expr.Placeholder("anchor", self.group.anchor.dtype)
        place, body = lower_epilogue(self.group, self.context, indices, mark)
        return place, Rewriter(visit=lambda node: raw if node is mark else node).expr(body)
