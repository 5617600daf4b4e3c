"""The errors of the float32 elementary functions, against float64. `-s` prints the worst."""

import numpy as np
import pytest

from graphkiln.ir.dtypes import FLOAT32, FLOAT64, convert
from graphkiln.ir.functions import FUNCTIONS
from tests.backends.cpu.include.probes import BUILDS, SOME_DTYPES, Build

TINY, HUGE = float(np.finfo(FLOAT32).tiny), float(np.finfo(FLOAT32).max)

# In ulps, except that GELU's are absolute, in units of 1e-7 max(1, |x|).
BOUNDS = {
    "exp": 2.3,
    "exp_nonpositive": 4.8,
    "expm1": 1.7,
    "log": 1.3,
    "log1p": 1.3,
    "erf": 1.8,
    "tanh": 2.5,
    "sigmoid": 3.6,
    "softplus": 3.3,
    "gelu": 1.5,
    "gelu_tanh": 2.3,
    "sin": 1.6,
    "cos": 1.6,
}


def ulps(actual, exact):
    """Beyond the normal range, values count as its ends. A wrong NaN counts as infinite."""
    actual = convert(actual, FLOAT64)
    size = np.clip(np.abs(exact), TINY, HUGE)
    ends = [np.copysign(np.clip(np.abs(y), TINY, HUGE), y) for y in (actual, exact)]
    error = np.ldexp(np.abs(ends[0] - ends[1]), 24 - np.frexp(size)[1])
    return np.where(np.isnan(actual) == np.isnan(exact), np.nan_to_num(error), np.inf)


def worst_errors(builds, name, x):
    x = x[np.isfinite(x) & (np.abs(x) >= TINY)]
    if name == "exp_nonpositive":
        x = -np.abs(x)
    exact = FUNCTIONS[name.removesuffix("_nonpositive")].evaluate(convert(x, FLOAT64))
    results = [build.run(f"{name}_f32", FLOAT32, x) for build in builds]
    if name.startswith("gelu"):
        return [np.max(np.abs(y - exact) / np.maximum(1, np.abs(x))) * 1e7 for y in results]
    return [ulps(y, exact).max() for y in results]


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("name", BOUNDS)
def test_sampled_error(build, name):
    rng = np.random.default_rng(0)
    count = 20_000
    anywhere = np.frombuffer(rng.bytes(4 * count), FLOAT32)
    usual = rng.uniform(-1, 1, count) * rng.choice([1, 6, 90], count)
    near_zeros_of_sin_and_cos = rng.integers(1, 1 << 20, count // 4) * (np.pi / 2)
    x = np.concatenate([anywhere, usual, near_zeros_of_sin_and_cos], dtype=FLOAT32)
    if build.emulated and name in ("sin", "cos"):
        x = np.concatenate([x[:200], x[np.abs(x) <= 1 << 20]])  # libm is a round trip away
    assert worst_errors([build], name, x)[0] <= BOUNDS[name]


@pytest.mark.full
@pytest.mark.parametrize("name", BOUNDS)
def test_error_over_the_whole_range(name):
    """Every float from 1/8 to 128 in size, and every 251st elsewhere, with and without FMA."""
    builds = [Build("clang", level, SOME_DTYPES) for level in ("x86-64-v3", "x86-64-v2")]
    if builds[0].emulated:
        builds = [Build("clang", "aarch64")]
    low, high = np.array([1 / 8, 128], FLOAT32).view(np.uint32).tolist()
    spans = [range(0, 1 << 32, 251), range(low, high), range(low + (1 << 31), high + (1 << 31))]
    worst = np.zeros(len(builds))
    for span in spans:
        for start in range(0, len(span), 1 << 14):
            part = span[start : start + (1 << 14)]
            x = np.arange(part.start, part.stop, part.step).astype(np.uint32).view(FLOAT32)
            if np.any(np.isfinite(x) & (np.abs(x) >= TINY)):
                worst = np.maximum(worst, worst_errors(builds, name, x))
    print(name, worst.round(2))
    assert worst.max() <= BOUNDS[name]


@pytest.mark.parametrize("build", BUILDS)
def test_pow(build):
    rng = np.random.default_rng(0)
    x = np.exp(rng.uniform(-1, 1, 50_000) * rng.choice([1e-3, 1, 87], 50_000)).astype(FLOAT32)
    x = x[x != 1]
    y = (rng.uniform(-90, 90, len(x)) / np.log(x)).astype(FLOAT32)
    assert ulps(build.run("pow_f32", FLOAT32, x, y), np.float_power(x, y)).max() <= 0.6

    pairs = [(b, e) for b in range(-300, 300) for e in range(25) if abs(b**e) <= 1 << 24]
    base, exponent = np.array(pairs, FLOAT32).T
    assert build.run("pow_f32", FLOAT32, base, exponent).tolist() == [b**e for b, e in pairs]


@pytest.mark.parametrize("build", BUILDS)
def test_exp_nonpositive_is_exact_where_softmax_needs_it(build):
    x = np.array([0, -0.0, -88, -1e4, -HUGE, -np.inf, np.nan], FLOAT32)
    actual = build.run("exp_nonpositive_f32", FLOAT32, x)
    np.testing.assert_array_equal(actual, [1, 1, 0, 0, 0, 0, np.nan])
