"""Strided loads and interleaved stores, as moves of whole vectors and shuffles."""

from collections.abc import Sequence

from graphkiln.backends.cpu.codegen.unit import Function, vector_type
from graphkiln.ir.dtypes import DType, short_name


def _shuffle(a: str, b: str, positions: Sequence[int]) -> str:
    return f"__builtin_shufflevector({a}, {b}, {', '.join(map(str, positions))})"


def _picked(picks: Sequence[tuple[str, int]]) -> str:
    """The vector whose lanes are these lanes of these vectors."""
    first, *others = dict.fromkeys(source for source, _ in picks)
    # -1 leaves a lane undefined.
    text, positions = first, [lane if source == first else -1 for source, lane in picks]
    for other in others or [first]:
        for k, (source, lane) in enumerate(picks):
            if source == other != first:
                positions[k] = len(picks) + lane
        text = _shuffle(text, other, positions)
        positions = [-1 if position < 0 else k for k, position in enumerate(positions)]
    return text


def load_strided(code: Function, dtype: DType, first: str, stride: int, mask: str | None) -> str:
    """Lane k is `first[k * stride]`. Nothing is read before the lowest or after the highest."""
    lanes, name = code.context.lanes, short_name(dtype)
    offsets = [k * stride for k in range(lanes)]
    low, high = min(offsets), max(offsets)
    picks: dict[int, tuple[str, int]] = {}
    for start in range(low, high + 1, lanes):
        start = min(start, high + 1 - lanes)
        own = {at - start: k for k, at in enumerate(offsets) if 0 <= at - start < lanes}
        address = f"{first} {'-' if start < 0 else '+'} {abs(start)}"
        text = f"load_{name}({address})"
        if mask:
            wanted = _shuffle(mask, "(vbool){0}", [own.get(k, lanes) for k in range(lanes)])
            text = f"load_masked_{name}({address}, {wanted})"
        window = code.declare(vector_type(dtype), "window", text)
        picks = {k: (window, position) for position, k in own.items()} | picks
    return _picked([picks[k] for k in range(lanes)])


def store_interleaved(
    code: Function, dtype: DType, first: str, vectors: Sequence[str], mask: str | None
) -> None:
    """Lane k of vector j goes to `first[k * len(vectors) + j]`."""
    lanes, name = code.context.lanes, short_name(dtype)
    for start in range(0, len(vectors) * lanes, lanes):
        places = [divmod(at, len(vectors)) for at in range(start, start + lanes)]
        value = _picked([(vectors[j], k) for k, j in places])
        if mask:
            wanted = _shuffle(mask, mask, [k for k, _ in places])
            code.line(f"store_masked_{name}({first} + {start}, {value}, {wanted});")
        else:
            code.line(f"store_{name}({first} + {start}, {value});")
