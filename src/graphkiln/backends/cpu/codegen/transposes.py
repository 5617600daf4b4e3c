"""Transposes in registers, where loads and stores are contiguous along different variables."""

from collections.abc import Callable
from dataclasses import dataclass

from graphkiln.backends.cpu.codegen.values import Values, scattered_accesses
from graphkiln.ir import sizes
from graphkiln.ir.addressing import extent_of
from graphkiln.ir.dtypes import FLOAT32
from graphkiln.ir.expr import Expr
from graphkiln.ir.sizes import Index, Size


@dataclass(frozen=True)
class Span:
    """Values of a variable, from a multiple of the lanes on."""

    variable: Size
    start: Size
    stop: Size

    @staticmethod
    def whole(variable: Size) -> "Span":
        return Span(variable, 0, extent_of(variable))


def rearrange(
    values: Values, body: Expr, other: Span, written: Span, write: Callable[[str], None]
) -> None:
    """Call `write` with the body's values, `written` across the lanes, over both spans."""
    code, estimate = values.code, values.code.context.estimate
    plain, transposed = (scattered_accesses(body, x.variable, estimate) for x in (written, other))
    if body.dtype == FLOAT32 and isinstance(other.variable, Index) and transposed < plain:
        _by_squares(values, body, other, written, write)
        return
    with code.loop("line", other.start, other.stop) as line:
        code.define(other.variable, "at", line)
        values.vector_loop(
            written.variable,
            "column",
            written.start,
            written.stop,
            lambda: write(values.value(body)),
        )


def _by_squares(
    values: Values, body: Expr, read: Span, written: Span, write: Callable[[str], None]
) -> None:
    code = values.code

    def strip() -> None:
        column, mask = code.symbol(code.size(written.variable)), values.mask

        def square() -> None:
            line, name = code.symbol(code.size(read.variable)), code.fresh("square")
            code.line(f"vf32 {name}[GK_LANES];")
            with code.loop("k", 0, values.width, unroll=True) as k:
                at = sizes.minimum(column + k, written.stop - 1) if mask else column + k
                code.define(written.variable, "at", at)
                code.line(f"{name}[{k}] = {values.value(body)};")
            code.line(f"transpose_f32({name});")
            inside = f"if ({line} + {{}} < {code.size(read.stop)})" if values.mask else ""
            with code.loop("k", 0, values.width, unroll=True) as k, code.block(inside.format(k)):
                code.define(read.variable, "at", line + k)
                with values.across(written.variable, mask):
                    write(f"{name}[{k}]")

        values.vector_loop(read.variable, "line", read.start, read.stop, square)

    values.vector_loop(written.variable, "column", written.start, written.stop, strip)
