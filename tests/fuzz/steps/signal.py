import numpy as np

from tests.fuzz.sketch import least, need


def fourier(g, x):
    """In float64, since ONNX Runtime is off by far more than the rounding of its type."""
    need(x.rank and all(map(least, x.shape)))
    dtype, axis = (x := g.floating(x)).dtype, g.randrange(x.rank)
    numbers = g.add("Unsqueeze", g.cast(x, np.float64), [-1])
    how = g.choice([{"onesided": 1}, {}, {"inverse": 1}])
    if "onesided" not in how and g.chance(0.7):
        numbers = g.add("Concat", numbers, g.like(numbers.shape, np.float64), axis=-1)
    length = g.argument(g.choice([1, 7, 20, 64, 67, 83])) if g.chance(0.4) else None
    g.cast(g.add("DFT", numbers, length, axis, **how), dtype)


STEPS = [fourier]
