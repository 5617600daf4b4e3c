"""The node tests that the onnx package ships. `python -m tests.node_cases` tallies them.

Its arguments, if any, are patterns: only the cases whose names match one of them are run.
"""

import functools
import re
import sys
import warnings
from collections import defaultdict

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import graphkiln.backend
from graphkiln.errors import UnsupportedError
from tests.onnx_models import assert_same

# Cases whose tolerance is tighter than the rounding of the arithmetic that they prescribe.
EXCEPTIONS = {
    # log(1 + tiny) is 0 once the sum is rounded. ONNX's own evaluator misses these too.
    *(
        f"test_logsoftmax_small_log_probability_float{bits}_axis_{axis}_expanded{version}"
        for bits in (16, 32, 64)
        for axis in (-1, 0, 1)
        for version in ("", "_ver18")
    ),
    # Where the answer is 0, these expect the 1.9e-7 that NumPy's float32 transform leaves.
    "test_dft_inverse",
    "test_dft_inverse_opset19",
    # The expected values carry the rounding of each step of a softmax in float16.
    "test_attention_4d_causal_fp16_expanded",
}


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def is_numeric(case):
    """Whether all inputs and outputs are tensors of numbers."""
    types = [x.type for x in (*case.model.graph.input, *case.model.graph.output)]
    return all(
        x.HasField("tensor_type") and x.tensor_type.elem_type != onnx.TensorProto.STRING
        for x in types
    )


def _arrays(values):
    return [
        onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
        for x in values
    ]


def is_random(case):
    """Whether the expected outputs are one draw from a generator that the standard leaves open."""
    return re.match(r"test_(bernoulli|training_dropout(?!_zero_ratio))", case.name) is not None


def outcomes(case):
    """Each output as `graphkiln.backend` computes it, with the expected one."""
    model = graphkiln.backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        yield from zip(model.run(list(inputs)), _arrays(outputs), strict=True)


def _assert_possible(case, pairs):
    """The cases are too small to show a distribution, which `test_randomness.py` tests instead."""
    ((inputs, _),) = case.data_sets
    x, *settings = _arrays(inputs)
    hits = pairs[0][0] != 0
    # Bernoulli gives 0 or 1. Dropout gives 0 or the scaled input, and then its mask.
    possible = (hits * x / (1 - settings[0]) if settings else hits, hits)
    for (result, expected), wanted in zip(pairs, possible, strict=False):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        assert_same([result], [wanted.astype(expected.dtype)], case.rtol, case.atol)


def refusal(case):
    """The message with which a case is refused, or None if it is right. Anything else raises."""
    try:
        pairs = list(outcomes(case))
    except UnsupportedError as error:
        return str(error)
    if is_random(case):
        _assert_possible(case, pairs)
        return None
    for result, expected in pairs:
        # As in onnx's own runner: bfloat16 has too few bits for the cases' tolerance.
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        assert_same([result], [expected], rtol, case.atol)
    return None


def verdict(case):
    try:
        message = refusal(case)
    except AssertionError:
        return "off by rounding" if case.name in EXCEPTIONS else "wrong"
    return "refused" if message else "random, and possible" if is_random(case) else "right"


def main(patterns):
    names = defaultdict(list)
    for case in filter(is_numeric, all_cases()):
        if re.search("|".join(patterns), case.name):
            names[verdict(case)].append(case.name)
    for outcome, found in sorted(names.items(), key=lambda item: -len(item[1])):
        print(len(found), outcome)
        for name in () if outcome == "right" else found:
            print(f"  {name}")
    return int("wrong" in names)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
