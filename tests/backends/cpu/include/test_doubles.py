"""The errors of the float64 elementary functions, against long double."""

import re
from pathlib import Path

import numpy as np
import pytest

from graphkiln.ir.dtypes import FLOAT64
from graphkiln.ir.functions import FUNCTIONS
from tests.backends.cpu.include.probes import BUILDS

_MANUAL = (Path(__file__).parents[4] / "docs/numerics.md").read_text("utf-8")
_ROWS = re.findall(r"(?m)^\| (`.*`) \| (\d\.\d) ulp \|$", _MANUAL)
BOUNDS = {name: float(bound) for names, bound in _ROWS for name in re.findall(r"\w+", names)}


def operands(count):
    rng = np.random.default_rng(0)
    anywhere = np.frombuffer(rng.bytes(8 * count), FLOAT64)
    usual = rng.uniform(-1, 1, 4 * count) * rng.choice([0.6, 1, 3, 45, 750, 2**20], 4 * count)
    near_one = 1 + rng.uniform(-1, 1, count) * 10 ** rng.uniform(-16, 0, count)
    near_zeros_of_sin_and_cos = rng.integers(1, 1 << 19, count) * (np.pi / 2)
    ends = [0, 5e-324, 1e-310, 0.5, 1, 2, 40, 709.78, 709.79, 710.47, 710.48, 745.1, 745.2, np.inf]
    sizes = np.concatenate([ends, near_one, near_zeros_of_sin_and_cos])
    return np.concatenate([anywhere, usual, sizes, -sizes, [np.nan]])


def errors(build, name, x):
    """In ulps. Infinities, NaNs and the signs of zeros must be right."""
    actual = build.run(f"{name}_f64", FLOAT64, x)
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[name].evaluate(x.astype(np.longdouble))
        rounded = exact.astype(FLOAT64)
        ordinary = np.isfinite(rounded)
        np.testing.assert_array_equal(actual[~ordinary], rounded[~ordinary])
        assert (np.signbit(actual) == np.signbit(rounded))[ordinary].all()
        return (np.abs(actual - exact) / np.spacing(np.abs(rounded)))[ordinary]


def test_the_manual_states_the_bounds():
    assert {"exp", "log", "sin", "atanh"} <= BOUNDS.keys()


@pytest.mark.parametrize("build", [x for x in BUILDS if FLOAT64 in x.values[0].dtypes])
@pytest.mark.parametrize("count", [1000, pytest.param(50_000, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", BOUNDS)
def test_sampled_error(build, count, name):
    assert errors(build, name, operands(count)).max() <= BOUNDS[name]
