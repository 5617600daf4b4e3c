"""Matrix products of every shape, and attention."""

import numpy as np

from benchmarks.operators.cases import draws
from benchmarks.operators.draw import Axis, Draw
from benchmarks.operators.shapes import sequence


@draws(4)
def linear(draw: Draw) -> str:
    rows, inputs, outputs = draw.pick(
        *((1, 2048, 1000), (1, 576, 8192), (8, 1024, 4096), (77, 512, 2048), (197, 768, 768)),
        *((3136, 96, 288), (20_000, 3, 64), (4096, 256, 1), (900, 256, 4), (512, 13, 512)),
    )
    x = draw.input(Axis("rows", rows), inputs)
    if draw.pick(False, True):
        return draw.linear(x, inputs, outputs)
    weights = draw.weights(outputs, inputs, fan_in=inputs)
    return draw.node("Gemm", x, weights, draw.weights(outputs), transB=1)


@draws(2)
def matrix_by_vector(draw: Draw) -> str:
    """A query scored against a collection, or the collection averaged by its weights."""
    count, width = draw.pick((20_000, 384), (5000, 768), (50_000, 64))
    rows = Axis("rows", count)
    x = draw.input(rows, width)
    if draw.pick(False, True):
        return draw.node("MatMul", draw.input(rows), x)
    return draw.node("MatMul", x, draw.input(*draw.pick((width,), (width, 1))))


@draws(4)
def of_two_inputs(draw: Draw) -> str:
    batch, rows, depth, columns = draw.pick(
        *((12, 197, 64, 197), (12, 197, 197, 64), (192, 49, 32, 49), (512, 27, 16, 27)),
        *((1, 1024, 3, 1024), (1, 100, 256, 4096), (4096, 4, 4, 4), (1, 64, 4096, 64)),
    )
    batch, rows = Axis("batch", batch), Axis("rows", rows)
    dtype = draw.pick(np.float32, np.float32, np.float32, np.float64)
    left = draw.input(batch, rows, depth, dtype=dtype)
    if draw.pick(False, True):
        return draw.node("MatMul", left, draw.input(batch, depth, columns, dtype=dtype))
    right = draw.node("Transpose", draw.input(batch, columns, depth, dtype=dtype), perm=[0, 2, 1])
    return draw.node("MatMul", left, right)


@draws(3)
def einsum(draw: Draw) -> str:
    equation, extents = draw.pick(
        ("bqc,bchw->bqhw", {"b": 1, "q": 100, "c": 128, "h": 48, "w": 48}),
        ("bhwc,hkc->bhwk", {"b": 12, "h": 14, "w": 14, "c": 64, "k": 14}),
        ("bnhd,bmhd->bhnm", {"b": 2, "n": 128, "m": 128, "h": 8, "d": 64}),
        ("bld,bln->bldn", {"b": 1, "l": 64, "d": 768, "n": 16}),
        ("bldn,bln->bld", {"b": 1, "l": 64, "d": 768, "n": 16}),
        ("bd,bd->b", {"b": 4096, "d": 128}),
    )
    sizes = {x: Axis(x, n) if x in "blq" else n for x, n in extents.items()}
    terms = equation.partition("->")[0].split(",")
    operands = [draw.input(*(sizes[x] for x in term)) for term in terms]
    return draw.node("Einsum", *operands, equation=equation)


def _attention(draw: Draw, heads: int, queries: int, keys: int, size: int, is_masked: bool) -> str:
    batch, keys = Axis("batch", 1), Axis("keys", keys)
    query = draw.input(batch, heads, queries, size)
    if draw.pick(False, True):
        key = draw.input(batch, heads, size, keys)
    else:
        key = draw.node("Transpose", draw.input(batch, heads, keys, size), perm=[0, 1, 3, 2])
    scores = draw.node("Mul", draw.node("MatMul", query, key), size**-0.5)
    if is_masked:
        scores = draw.node("Add", scores, draw.input(batch, 1, queries, keys))
    return draw.node("MatMul", draw.node("Softmax", scores), draw.input(batch, heads, keys, size))


@draws(3)
def attention(draw: Draw) -> str:
    heads, queries, keys, size = draw.pick(
        (12, 197, 197, 64),
        (8, 1024, 77, 40),
        (8, 100, 850, 32),
        (1, 1024, 1024, 128),
        (48, 49, 49, 32),
    )
    return _attention(draw, heads, Axis("queries", queries), keys, size, draw.pick(False, True))


@draws(2)
def one_query(draw: Draw) -> str:
    heads, keys, size = draw.pick((6, 1500, 64), (12, 512, 64), (16, 1000, 128))
    return _attention(draw, heads, 1, keys, size, is_masked=False)


@draws(1)
def rotary(draw: Draw) -> str:
    batch, length, width = sequence(draw)
    x = draw.input(batch, width // 64, length, 64)
    first, second = (draw.node("Slice", x, [k], [k + 32], [-1]) for k in (0, 32))
    turned = draw.node("Concat", draw.node("Neg", second), first, axis=-1)
    return draw.node("Add", *(draw.node("Mul", y, draw.input(length, 64)) for y in (x, turned)))
