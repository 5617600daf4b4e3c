import numpy as np

from tests.fuzz.sketch import is_fixed, least, need


def _nonempty(x):
    """The references disagree among themselves about the mean or the largest of nothing."""
    need(all(map(least, x.shape)))
    return x


def reduce(g, x):
    kinds = [
        "Sum",
        "Sum",
        "Max",
        "Min",
    ] + x.is_float * ["Mean", "Mean", "L1", "L2", "SumSquare", "LogSumExp"]
    kind = g.choice(["Max", "Min"] if x.dtype == bool else [*kinds, "Prod"])
    if kind != "Sum":
        _nonempty(x)
    axes = g.axes(x) if x.rank and g.chance(0.9) else None
    if kind == "Prod":
        # Longer products overflow or underflow on the way, depending on the order.
        need(axes and is_fixed(x.shape[axes[0]]) and x.shape[axes[0]] <= 5)
        axes = axes[:1]
    if axes and not x.numbers.size:
        axes = [axis % x.rank for axis in axes]
    g.add(f"Reduce{kind}", x, axes, keepdims=g.randrange(2))


def extreme_position(g, x):
    operator, x = g.choice(["ArgMax", "ArgMin"]), _nonempty(g.numeric(x))
    g.add(operator, x, axis=g.axis(x), keepdims=g.randrange(2), select_last_index=g.randrange(2))


def softmax(g, x):
    g.add(g.choice(["Softmax", "Softmax", "LogSoftmax"]), g.floating(x), axis=g.axis(x))


def cumulate(g, x):
    g.add("CumSum", g.numeric(x), g.axis(x), exclusive=g.randrange(2), reverse=g.randrange(2))


def top(g, x):
    axis = g.axis(_nonempty(x))
    count = g.argument([g.randint(1, least(x.shape[axis]))])
    g.add("TopK", g.numeric(x), count, axis=axis, largest=g.randrange(2), results=2)


def layer_norm(g, x):
    x, axis = _nonempty(g.floating(x)), g.choice([-1, g.axis(x)])
    operator = g.choice(["LayerNormalization", "LayerNormalization", "RMSNormalization"])
    count = 2 if operator[0] == "L" and g.chance(0.7) else 1
    need(x.dtype != np.float64)  # Its statistics would be float32, or not, as a runtime likes.
    weights = [g.weight(x.shape[axis:], x.dtype) for _ in range(count)]
    g.add(operator, x, *weights, axis=axis, epsilon=2**-7)


def spelled_norm(g, x):
    x, axes = _nonempty(g.floating(x)), g.choice([[-1], g.axes(x)])
    if g.chance(0.7):
        x = g.add("Sub", x, g.add("ReduceMean", x, axes))
    squares = g.add("Pow", x, g.constant(2, x.dtype)) if g.chance(0.5) else g.add("Mul", x, x)
    spread = g.add("Add", g.add("ReduceMean", squares, axes), g.constant(2**-7, x.dtype))
    g.add("Div", x, g.add("Sqrt", spread))


def channel_norm(g, x):
    need(x.rank > 1 and is_fixed(channels := x.shape[1]))
    x, kind = _nonempty(g.floating(x)), g.choice(["Batch", "Batch", "Instance", "Group"])
    weights = [g.weight([channels], x.dtype) for _ in range(2)]
    groups = None
    if kind == "Batch":
        weights += [g.weight([channels], x.dtype), g.weight([channels], x.dtype, span=(0.5, 2))]
    else:
        need(x.rank > 2 and x.dtype != np.float64)
    if kind == "Group":
        groups = g.choice([n for n in range(1, channels + 1) if channels % n == 0])
    return g.add(f"{kind}Normalization", x, *weights, epsilon=2**-7, num_groups=groups)


def exported_group_norm(g, x):
    """As PyTorch writes it, over one axis that joins a group's channels and the pixels."""
    need(x.rank > 2 and is_fixed(channels := x.shape[1]))
    x = _nonempty(g.floating(x))
    need(x.dtype != np.float64)
    groups = g.choice([n for n in range(1, channels + 1) if channels % n == 0])
    weights = [g.weight([groups], x.dtype) for _ in range(2)]
    joined = g.add("Reshape", x, [0, groups, -1])
    normal = g.add("InstanceNormalization", joined, *weights, epsilon=2**-7)
    g.add("Reshape", normal, g.add("Shape", x))


STEPS = [reduce] * 4 + [softmax] * 2
STEPS += [extreme_position, cumulate, top, layer_norm, spelled_norm, channel_norm]
STEPS += [exported_group_norm]
