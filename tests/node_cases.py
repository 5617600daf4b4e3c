"""The node tests that the onnx package ships. `python -m tests.node_cases` tallies them."""

import functools
import warnings
from collections import Counter

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from graphkiln.errors import UnsupportedError
from tests.onnx_models import assert_same, load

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


def outcomes(case):
    """Each output as graphkiln computes it, with the expected one."""
    model, names = load(case.model), [x.name for x in case.model.graph.input]
    for inputs, outputs in case.data_sets:
        results = model(dict(zip(names, _arrays(inputs), strict=True)))
        yield from zip(results, _arrays(outputs), strict=True)


def refusal(case):
    """The message with which a case is refused, or None if it is right. Anything else raises."""
    try:
        pairs = list(outcomes(case))
    except UnsupportedError as error:
        return str(error)
    for result, expected in pairs:
        # As in onnx's own runner: bfloat16 has too few bits for the cases' tolerance.
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        assert_same([result], [expected], rtol, case.atol)
    return None


def main():
    tally = Counter()
    for case in filter(is_numeric, all_cases()):
        try:
            message = refusal(case)
        except AssertionError:
            tally["off by rounding" if case.name in EXCEPTIONS else f"wrong: {case.name}"] += 1
        else:
            tally["right" if message is None else "refused"] += 1
    print(", ".join(f"{count} {outcome}" for outcome, count in tally.most_common()))


if __name__ == "__main__":
    main()
