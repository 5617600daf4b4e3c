"""The node tests that the onnx package ships. `python -m tests.node_cases` tallies them."""

import functools
import re
import warnings
from collections import Counter

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from graphkiln.errors import UnsupportedError
from tests.onnx_models import assert_same, load

# Their expected values are one draw of NumPy's generator.
_RANDOM = re.compile(r"test_(bernoulli|training_dropout(?!_zero_ratio))")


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


def refusal(case):
    """The message with which a case is refused, or None if it is right. Anything else raises."""
    try:
        model = load(case.model)
    except UnsupportedError as error:
        return str(error)
    assert not _RANDOM.match(case.name), "a random operator needs a test of its distribution"
    names = [x.name for x in case.model.graph.input]
    for inputs, outputs in case.data_sets:
        results = model(dict(zip(names, _arrays(inputs), strict=True)))
        expected = _arrays(outputs)
        for result, wanted in zip(results, expected, strict=True):
            # As in onnx's own runner: bfloat16 has too few bits for the cases' tolerance.
            rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
            assert_same([result], [wanted], rtol, case.atol)
    return None


def main():
    tally = Counter()
    for case in filter(is_numeric, all_cases()):
        try:
            message = refusal(case)
        except AssertionError:
            print(f"wrong: {case.name}")
            tally["wrong"] += 1
        else:
            tally["right" if message is None else "refused"] += 1
    print(", ".join(f"{count} {outcome}" for outcome, count in tally.most_common()))


if __name__ == "__main__":
    main()
