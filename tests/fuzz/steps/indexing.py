import numpy as np

from tests.fuzz.sketch import is_fixed, least, need
from tests.fuzz.steps.elementwise import condition


def _indices(g, shape, extent, dtypes=(np.int64, np.int64, np.int32)):
    need(size := least(extent))
    return g.weight(shape, g.choice(dtypes), span=(-size, size))


def gather(g, x):
    axis = g.axis(x)
    shape = [g.size() for _ in range(g.choice([0, 1, 1, 2]))]
    g.add("Gather", x, _indices(g, shape, x.shape[axis]), axis=axis)


def look_up(g, x):
    """Computed indices into a table."""
    rows = g.randint(1, 20)
    indices = g.add("Mod", g.cast(x, np.int64), rows)
    if g.chance(0.3):
        g.add("OneHot", indices, rows, g.constant([0, 1], np.float32), axis=g.randint(-1, x.rank))
    else:
        g.add("Gather", g.weight([rows, g.size()], np.float32), indices)


def _element_indices(g, x, axis):
    shape = x.shape
    shape[axis] = g.size()
    return _indices(g, shape, x.shape[axis])


def gather_elements(g, x):
    axis = g.axis(x)
    g.add("GatherElements", x, _element_indices(g, x, axis), axis=axis)


def _points(g, x, batch=0):
    need(x.rank > batch and all(map(least, x.shape)))
    depth = g.randint(1, x.rank - batch)
    extent = min(map(least, x.shape[batch : batch + depth]))
    return _indices(g, [*x.shape[:batch], g.size(), depth], extent, [np.int64])


def gather_points(g, x):
    batch = int(g.chance(0.3))
    g.add("GatherND", x, _points(g, x, batch), batch_dims=batch)


def _reduction(g, x):
    """Without one, the last update wins in every runtime that works in order."""
    return "none" if x.dtype == bool else g.choice(["none", "add", "max", "min"])


def scatter_elements(g, x):
    axis = g.axis(x)
    indices = _element_indices(g, x, axis)
    updates = g.like(indices.shape, x.dtype)
    g.add("ScatterElements", x, indices, updates, axis=axis, reduction=_reduction(g, x))


def scatter_points(g, x):
    points = _points(g, x)
    updates = g.like([points.shape[0], *x.shape[points.shape[1] :]], x.dtype)
    g.add("ScatterND", x, points, updates, reduction=_reduction(g, x))


def nonzero(g, x):
    need(x.rank and not g.in_loop)
    where = g.add("NonZero", condition(g, x) if g.chance(0.7) else x)
    if g.chance(0.6):
        g.add("GatherND", x, g.add("Transpose", where))


def compress(g, x):
    need(not g.in_loop)
    axis = g.axis(x)
    g.add("Compress", x, g.like([x.shape[axis]], np.bool_), axis=axis)


def unique(g, x):
    need(x.rank and x.dtype in (np.float32, np.int64, np.int8) and not g.in_loop)
    need(all(map(least, x.shape)) and is_fixed(*x.shape[1:]))
    g.add("Unique", x, sorted=g.randrange(2), results=g.randint(1, 4))


def scatter_rows(g, x):
    """As graph networks do: one index for a whole row."""
    need(x.rank == 2 and is_fixed(width := x.shape[1]) and x.dtype != bool)
    count = g.size()
    targets = g.add("Expand", _indices(g, [count, 1], x.shape[0], [np.int64]), [count, width])
    rows = g.add("Gather", x, _indices(g, [count], x.shape[0]))
    base = x if g.chance(0.5) else g.constant(np.zeros_like(x.runs[0]))
    need(base.shape == x.shape)
    g.add("ScatterElements", base, targets, rows, reduction=_reduction(g, x))


def _boxes(g, shape, side):
    """Their corners are quarters, so that no sample falls within rounding of an edge."""
    runs = [np.float32(np.sort(g.array([*shape, 2, 2], int, (-4, 4 * side)), -2) / 4)] * g.run_count
    return g.feed([x.reshape(*shape, 4) for x in runs])


def suppress(g, x):
    need(x.rank and not g.in_loop and is_fixed(count := x.shape[-1]) and all(map(least, x.shape)))
    # Triton's interpreter is slow for each class, and for each box that is taken.
    need(count < 300 and all(run.size <= 24 * count for run in x.runs))
    scores = g.add("Reshape", g.cast(x, np.float32), [1, -1, count])
    settings = [g.argument([g.choice([1, 3, 20, 2**40])]), g.constant([0.31], np.float32)]
    if g.chance(0.6):
        settings.append(g.constant([g.choice([-1, 0, 0.5])], np.float32))
    boxes = _boxes(g, [1, count], 8)
    g.add("NonMaxSuppression", boxes, scores, *settings, center_point_box=g.randrange(2))


def pool_regions(g, x):
    need(x.rank > 1 and all(map(least, x.shape)) and x.rank <= 4)
    x = g.cast(x, np.float32)
    x = g.add("Unsqueeze", x, list(range(4 - x.rank))) if x.rank < 4 else x
    count = g.randint(1, 6)
    g.add(
        "RoiAlign",
        x,
        _boxes(g, [count], min(max(map(least, x.shape[2:])), 20)),
        g.weight([count], np.int64, span=(0, least(x.shape[0]))),
        mode=g.choice(["avg", "max"]),
        output_height=g.choice([1, 2, 4]),
        output_width=g.choice([1, 2, 4]),
        sampling_ratio=g.choice([0, 0, 1, 2]),
    )


STEPS = [gather, gather, look_up, gather_elements, gather_points, scatter_elements, scatter_points]
STEPS += [nonzero, compress, unique, scatter_rows, suppress, pool_regions]
