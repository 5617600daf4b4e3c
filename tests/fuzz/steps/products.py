import numpy as np

from tests.fuzz.sketch import SIZES, is_fixed, least, most, need


def _operand(g, shape, dtype, depth):
    return g.weight(shape, dtype, scale=max(most(depth), 1) ** -0.5)


def matmul(g, x):
    need(x.rank)
    x = x if x.dtype in (np.int32, np.int64) else g.floating(x)
    # ONNX Runtime leaves the result of some empty sums unset.
    need(least(x.shape[-1]))
    if g.chance(0.2):
        need(least(depth := x.shape[-min(x.rank, 2)]))
        g.add("MatMul", _operand(g, [g.size(), depth], x.dtype, depth), x)
        return
    batch = g.narrowed(x.shape[:-2]) if g.chance(0.3) else []
    shape = [x.shape[-1]] if g.chance(0.1) else [*batch, x.shape[-1], g.size()]
    product = g.add("MatMul", x, _operand(g, shape, x.dtype, x.shape[-1]))
    if g.chance(0.4):
        g.add("Add", product, g.weight(product.shape[-1:], x.dtype))


def matmul_of_two(g, x):
    need(x.rank > 1 and least(x.shape[-1]))
    x = g.floating(x)
    order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    g.add("MatMul", x, g.add("Transpose", g.like(x.shape, x.dtype), perm=order))


def matrix_by_vectors(g, x):
    """Two inputs, in either order and layout, of which one has only a few rows."""
    need(x.rank > 1 and all(map(least, x.shape[-2:])))
    x, order = g.floating(x), [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    matrix = g.add("Transpose", x, perm=order) if g.chance(0.5) else x
    batch, count = g.choice([(), x.shape[:-2]]), g.choice([1, 1, 2, 3, 7])
    if g.chance(0.5):
        g.add("MatMul", matrix, g.like([*batch, matrix.shape[-1], count], x.dtype))
    else:
        g.add("MatMul", g.like([*batch, count, matrix.shape[-2]], x.dtype), matrix)


def gemm(g, x):
    x = g.floating(x if x.rank == 2 else g.add("Flatten", x, axis=g.randint(0, x.rank)))
    flip_x, flip_w, columns = g.randrange(2), g.randrange(2), g.choice(SIZES)
    rows, depth = x.shape[:: -1 if flip_x else 1]
    need(least(depth))
    weights = _operand(g, [depth, columns][:: -1 if flip_w else 1], x.dtype, depth)
    bias = g.weight(g.narrowed([rows, columns]), x.dtype) if g.chance(0.7) else None
    alpha, beta = g.choices([1.0, 1.0, 0.5, -2.0], k=2)
    g.add("Gemm", x, weights, bias, transA=flip_x, transB=flip_w, alpha=alpha, beta=beta)


def einsum(g, x):
    need(0 < x.rank < 5 and all(map(least, x.shape)))
    x = g.floating(x)
    sizes = dict(zip("abcd", x.shape, strict=False))
    left, sizes["z"] = "".join(sizes), g.choice(SIZES)
    right, result = ("".join(g.sample(list(sizes), g.randint(1, len(sizes)))) for _ in range(2))
    result = "".join(letter for letter in result if letter in left + right)
    other = g.like([sizes[letter] for letter in right], x.dtype)
    g.add("Einsum", x, other, equation=f"{left},{right}->{result}")


def siblings(g, x):
    """Products that share an operand, or follow one another."""
    need(x.rank and is_fixed(x.shape[-1]) and x.shape[-1])
    x, chained = g.floating(x), g.chance(0.4)
    for _ in range(g.randint(2, 3)):
        depth = x.shape[-1]
        y = g.add("MatMul", x, _operand(g, [depth, g.choice([depth, *SIZES])], x.dtype, depth))
        y = g.add(g.choice(["Add", "Mul"]), y, g.partner(y)) if g.chance(0.5) else y
        x = y if chained else x


def _heads(g, x):
    """As (batch, heads, positions, features)."""
    need(2 <= x.rank <= 4 and is_fixed(width := x.shape[-1]) and all(map(least, x.shape)))
    x = g.floating(x)
    if x.rank == 3 and g.chance(0.7):
        heads = g.choice([n for n in (1, 2, 3, 4) if width % n == 0])
        parted = g.add("Reshape", x, [0, 0, heads, width // heads])
        return g.add("Transpose", parted, perm=[0, 2, 1, 3])
    return g.add("Unsqueeze", x, list(range(4 - x.rank))) if x.rank < 4 else x


def _keys_and_values(g, query, heads):
    batch, _, positions, width = query.shape
    count = g.choice([positions, positions, g.choice(SIZES)])
    widths = (width, g.choice([width, width, g.choice(SIZES)]))
    return [g.like([batch, heads, count, n], query.dtype) for n in widths]


def _repeated(g, x, times):
    """Each head several times in a row."""
    copies = g.add("Expand", g.add("Unsqueeze", x, [2]), [1, 1, times, 1, 1])
    return g.add("Reshape", copies, [0, x.shape[1] * times, -1, x.shape[3]])


def spelled_attention(g, x):
    query = _heads(g, x)
    heads = query.shape[1]
    groups = [n for n in (2, 3, 4) if is_fixed(heads) and heads % n == 0]
    if groups and g.chance(0.4):
        times = g.choice(groups)
        key, value = (_repeated(g, y, times) for y in _keys_and_values(g, query, heads // times))
    else:
        key, value = _keys_and_values(g, query, g.choice([heads] * 3 + [1]))
    if g.chance(0.3):
        query = g.like([*query.shape[:2], g.choice([1, 1, 2]), query.shape[3]], query.dtype)
    scale, early = g.constant(query.shape[-1] ** -0.5, query.dtype), g.chance(0.3)
    query = g.add("Mul", query, scale) if early else query
    key = g.add("Transpose", key, perm=[0, 1, 3, 2])
    scores = g.add("MatMul", query, g.like(key.shape, key.dtype) if g.chance(0.2) else key)
    scores = scores if early else g.add("Mul", scores, scale)
    mask, hidden = g.randrange(4), g.constant(g.choice([-np.inf, -1e4]), query.dtype)
    if mask == 1:
        scores = g.add("Add", scores, g.partner(scores, stretch=False))
    elif mask == 2:
        scores = g.add("Where", g.partner(scores, np.bool_, stretch=False), scores, hidden)
    elif mask == 3:
        shape = g.add("Shape", scores, start=2)
        ones = g.add("ConstantOfShape", shape, value=np.ones(1, bool))
        scores = g.add("Where", g.add("Trilu", ones, g.randrange(3), upper=0), scores, hidden)
    weights = g.add("Softmax", scores, axis=-1)
    if g.chance(0.3):
        weights = g.add("Where", g.add("IsNaN", weights), g.constant(0, query.dtype), weights)
    result = g.add("MatMul", weights, value)
    if g.chance(0.5):
        g.add("Reshape", g.add("Transpose", result, perm=[0, 2, 1, 3]), [0, 0, -1])


def attention(g, x):
    query = _heads(g, x)
    need(is_fixed(heads := query.shape[1]) and query.dtype != np.float64)
    key, value = _keys_and_values(g, query, g.choice([n for n in (1, 2, heads) if heads % n == 0]))
    mask = g.weight([query.shape[2], key.shape[2]], query.dtype) if g.chance(0.4) else None
    g.add("Attention", query, key, value, mask, is_causal=g.randrange(2))


def recurrent(g, x):
    need(x.rank == 3 and is_fixed(depth := x.shape[2]) and all(map(least, x.shape)))
    x, (operator, gates) = g.cast(x, np.float32), g.choice([("LSTM", 4), ("GRU", 3), ("RNN", 1)])
    direction, width = g.choice(["forward", "reverse", "bidirectional"]), g.choice(SIZES)
    rows = [1 + (direction == "bidirectional"), gates * width]
    weights = [_operand(g, [*rows, n], x.dtype, 4 * n) for n in (depth, width)]
    bias = g.weight([rows[0], 2 * rows[1]], x.dtype) if g.chance(0.6) else None
    lengths = g.weight([x.shape[1]], np.int32, span=(1, least(x.shape[0]) + 1))
    state = g.weight([rows[0], x.shape[1], width], x.dtype)
    optional = [y if g.chance(0.3) else None for y in (lengths, state)]
    g.add(
        operator,
        x,
        *weights,
        bias,
        *optional,
        direction=direction,
        hidden_size=width,
        linear_before_reset=g.randrange(2) if operator == "GRU" else None,
        results=g.randint(1, 2 + (operator == "LSTM")),
    )


STEPS = (
    [recurrent]
    + [matmul] * 4
    + [spelled_attention] * 2
    + [matmul_of_two, matrix_by_vectors, gemm, einsum, siblings, attention]
)
