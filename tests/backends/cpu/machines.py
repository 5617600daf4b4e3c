"""Compile test models for each instruction set, with small caches and arbitrary choices.

With small caches, small problems are cut into blocks, slices and bands as large ones are.
"""

import random
from dataclasses import replace
from unittest import mock

import numpy as np

from graphkiln import targets
from graphkiln.backends.cpu import build
from graphkiln.backends.cpu.context import Context
from graphkiln.backends.cpu.gemm import schedule
from graphkiln.compiler import compile_model
from graphkiln.decisions import Answer
from graphkiln.options import Options
from tests.export.programs import Emulated

NATIVE = targets.resolve("native")
RUNNABLE = [x for x in targets.LEVELS if x.arch == NATIVE.arch and x.features <= NATIVE.features]
# The highest level comes first without the machine's 8-bit instructions, and then with them.
RUNNABLE.append(replace(RUNNABLE[-1], extensions=NATIVE.extensions))
if {"avx_vnni", "avx512_vnni"} <= NATIVE.extensions:
    RUNNABLE.insert(-2, replace(targets.resolve("x86-64-v3"), extensions=frozenset({"avx_vnni"})))


class Arbitrary:
    """Takes any candidate, but one that holds a `preferred` text if there is such."""

    def __init__(self, seed, preferred):
        self.random, self.preferred = random.Random(seed), preferred

    def answer(self, question):
        liked = [x for x in question.candidates if any(text in x for text in self.preferred)]
        return Answer(self.random.choice(liked or question.candidates), "test")


def compile_variously(model, seed, prefer=(), **options):
    """The seed decides the target, its caches, the threads and every choice."""
    draw = random.Random(seed)
    target = replace(
        RUNNABLE[-1 - seed % len(RUNNABLE)],
        l1_bytes=draw.choice([4096, 32768]),
        l2_bytes=draw.choice([16384, 65536, 1 << 20]),
    )
    settings = Options(**{"threads": draw.choice([1, 2, 3]), **options})
    # Now and then, weights of any size lie as they do in a file with several targets.
    layout = {"shares_weights": draw.random() < 0.3}
    with (
        mock.patch.object(targets, "resolve_all", return_value=(target,)),
        mock.patch.object(build, "Context", lambda **given: Context(**given | layout)),
        mock.patch.object(schedule, "_LEAST_IN_STRIPS", draw.choice([1, 1, 2**14])),
    ):
        model = compile_model(model, options=settings, advisers=[Arbitrary(seed, prefer)])
    return model if target.arch == NATIVE.arch else Emulated(model, target.name)


def emulating(processor):
    """Within this context, `compile_variously` builds for an Arm processor, and runs under qemu."""
    return mock.patch(f"{__name__}.RUNNABLE", [targets.resolve(processor)])


def kernel_names(model):
    return [kernel["name"] for kernel in model.summary()["kernels"]]


def assert_close(found, expected, tolerance=2e-5):
    """No element is further off than `tolerance` times the largest one."""
    expected = np.asarray(expected)
    assert found.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)
