"""Figures and tables as text for a terminal, and as CSV. Names stay text in both."""

import csv
import io
from collections.abc import Collection, Iterable, Sequence

from graphkiln.targets import is_gpu

Cell = str | int | float | tuple[str, ...] | None

# A longer cell pushes the rest of its row to the next line, so that the table stays compact.
_WIDEST = 48
_FORMULA_STARTS = ("=", "+", "-", "@")


def printable(text: str) -> str:
    """Spell out control characters, with which a name could otherwise drive the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def figure(value: float) -> str:
    """About four digits, with no exponent."""
    decimals = 4 - len(str(int(abs(value))))
    return f"{value:.{max(decimals, 0)}f}"


def duration(seconds: float) -> str:
    scale, unit = next(
        x for x in ((1, "s"), (1e3, "ms"), (1e6, "us")) if x[0] * seconds >= 1 or x[1] == "us"
    )
    return figure(seconds * scale) + unit


def amount(count: float, unit: str) -> str:
    scale = next((k for k in (3, 2, 1) if count >= 1000**k), 0)
    return (figure(count / 1000**scale) if scale else f"{count:.0f}") + " kMG"[scale].strip() + unit


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def worker_noun(target: str) -> str:
    return "multiprocessor" if is_gpu(target) else "thread"


def listed(items: Iterable[object]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last


def table(header: Sequence[str], rows: Iterable[Sequence[str] | str], left: Collection[str]) -> str:
    """The columns named in `left` are text, and the others figures. A bare string is a heading."""
    lines = [header, *(printable(x) if isinstance(x, str) else [*map(printable, x)] for x in rows)]
    columns = zip(*(line for line in lines if not isinstance(line, str)), strict=True)
    widths = [max(len(x) for x in column if len(x) <= _WIDEST) for column in columns]

    def formatted(cells: Sequence[str]) -> str:
        text, reached = "", 0
        for title, width, cell in zip(header, widths, cells, strict=True):
            reached += width + 2
            text += (cell.ljust if title in left else cell.rjust)(width)
            text += "\n" + " " * reached if len(cell) > width else "  "
        return text.rstrip()

    return "\n".join(line if isinstance(line, str) else formatted(line) for line in lines)


def csv_table(header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> str:
    """A spreadsheet would run a name that starts like a formula, so that gets an apostrophe."""

    def guarded(name: str) -> str:
        text = printable(name)
        return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text

    def written(cell: Cell) -> str | int | float | None:
        if isinstance(cell, str | tuple):
            return ", ".join(map(guarded, [cell] if isinstance(cell, str) else cell))
        return cell

    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([header, *([*map(written, row)] for row in rows)])
    return buffer.getvalue().removesuffix("\n")
