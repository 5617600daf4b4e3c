"""The errors of the float32 elementary functions, against float64."""

from pathlib import Path

import numpy as np
import pytest

from graphkiln.ir.dtypes import FLOAT32
from tests.backends.cpu.include import sweep
from tests.backends.cpu.include.probes import BUILDS
from tests.backends.cpu.include.sweep import BLOCK, CLAIMS, POW, TINY

HUGE = float(np.finfo(FLOAT32).max)
_SIZES = [0, 1e-45, 3e-40, TINY, 0.5, 1, 2, 2.4, 3, 2**23 + 1, 2**24, HUGE, np.inf, np.nan]
SPECIAL = np.array([*_SIZES, *np.negative(_SIZES)], FLOAT32)

each_claim = pytest.mark.parametrize("claim", CLAIMS, ids=str)


def covered(claim, x):
    bits = x.view(np.uint32).astype(np.int64)
    return x[np.any([(low <= bits) & (bits < high) for low, high in claim.spans], axis=0)]


@pytest.mark.parametrize("build", BUILDS)
@each_claim
def test_sampled_error(build, claim):
    rng = np.random.default_rng(0)
    count = 20_000
    anywhere = np.frombuffer(rng.bytes(4 * count), FLOAT32)
    usual = rng.uniform(-1, 1, count) * rng.choice([1, 6, 90, 115], count)
    near_zeros_of_sin_and_cos = rng.integers(1, 1 << 20, count // 4) * (np.pi / 2)
    x = np.concatenate([SPECIAL, anywhere, usual, near_zeros_of_sin_and_cos], dtype=FLOAT32)
    assert claim.errors(build, covered(claim, x)).max() <= claim.bound


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(("name", "bound"), [("gelu", 1.5e-7), ("gelu_tanh", 2.3e-7)])
def test_gelu_against_the_size_of_its_operand(build, name, bound):
    x = np.linspace(-8, 8, 50_000, dtype=FLOAT32)
    errors = sweep.Claim(name, bound, absolute=True).errors(build, x)
    assert np.max(errors / np.maximum(1, np.abs(x))) <= bound


@pytest.mark.full
@each_claim
def test_error_over_the_whole_range(claim):
    """One block of consecutive floats in 13. `sweep.py` takes them all."""
    for error, x in sweep.sweep(claim, sweep.native_builds(), claim.blocks(stride=13)):
        assert error <= claim.bound, x


@each_claim
def test_the_sweep_finds_what_numpy_finds(claim):
    builds, blocks = sweep.native_builds(), claim.blocks(stride=50_021)
    x = (blocks[:, None] + np.arange(BLOCK, dtype=np.uint32)).view(FLOAT32).ravel()
    found = [error for error, _ in sweep.sweep(claim, builds, blocks)]
    np.testing.assert_allclose(found, [claim.errors(build, x).max() for build in builds], 1e-3)


@pytest.mark.parametrize(
    ("name", "start"), [("exp_nonpositive", 0x42C80000), ("gelu", 0xC0C00000)], ids=["exp", "gelu"]
)
def test_the_sweep_catches_a_function_outside_its_range(name, start):
    claim = sweep.Claim(name, 0)
    for error, _ in sweep.sweep(claim, sweep.native_builds(), np.uint32([start])):
        assert error > 1e6


def test_errors_at_the_ends_of_the_range():
    inf, nan = np.inf, np.nan
    right = [(0, 1e-46), (-0.0, -0.0), (inf, 1e39), (-inf, -inf), (nan, nan)]
    wrong = [(0, 1e-38), (0, -0.0), (TINY, 0), (HUGE, inf), (inf, -inf), (nan, 1), (1, nan)]
    with np.errstate(invalid="ignore"):
        errors = sweep.errors(*np.transpose(right + wrong), absolute=False, signed_zeros=True)
    assert not errors[: len(right)].any()
    assert errors[len(right) :].min() > 1e6


def test_the_manual_states_each_bound():
    lines = (Path(__file__).parents[4] / "docs/numerics.md").read_text("utf-8").splitlines()
    for claim in (*CLAIMS, POW):
        (row,) = (line for line in lines if line.startswith(f"| `{claim.name}` | {claim.where} |"))
        assert max(map(float, row.split("|")[3:-2])) == claim.bound, claim


@pytest.mark.parametrize("build", BUILDS)
def test_pow(build):
    assert POW.errors_at(build, *sweep.random_powers(0, 50_000)).max() <= POW.bound
    assert POW.errors_at(build, *map(np.ravel, np.meshgrid(SPECIAL, SPECIAL))).max() <= POW.bound

    pairs = [(b, e) for b in range(-300, 300) for e in range(25) if abs(b**e) <= 1 << 24]
    base, exponent = np.array(pairs, FLOAT32).T
    assert build.run("pow_f32", FLOAT32, base, exponent).tolist() == [b**e for b, e in pairs]


@pytest.mark.parametrize("build", BUILDS)
def test_exp_nonpositive_is_exact_where_softmax_needs_it(build):
    x = np.array([0, -0.0, -88, -1e4, -HUGE, -np.inf, np.nan], FLOAT32)
    actual = build.run("exp_nonpositive_f32", FLOAT32, x)
    np.testing.assert_array_equal(actual, [1, 1, 0, 0, 0, 0, np.nan])
