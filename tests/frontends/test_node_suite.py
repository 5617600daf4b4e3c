"""Every node test of the onnx package is right or refused by name, and never silently wrong."""

import re

import numpy as np
import pytest

from tests.node_cases import EXCEPTIONS, all_cases, is_numeric, outcomes, refusal
from tests.onnx_models import assert_same

SHARDS = 40
# All that may be refused, as the message names it.
REFUSED = re.compile(
    r"ImageDecoder|TfIdfVectorizer|DequantizePacked"
    r"|ai\.onnx\.ml\.|ai\.onnx\.preview\.training\.|must keep one rank"
)


@pytest.mark.parametrize(
    "shard", [0, *(pytest.param(k, marks=pytest.mark.full) for k in range(1, SHARDS))]
)
def test_numeric_cases(shard):
    faults = []
    for case in list(filter(is_numeric, all_cases()))[shard::SHARDS]:
        try:
            message = None if case.name in EXCEPTIONS else refusal(case)
        except AssertionError as error:
            faults.append(f"{case.name} is wrong: {error}")
        else:
            if message is not None and not REFUSED.search(message):
                faults.append(f"{case.name} is refused: {message}")
    assert not faults, "\n".join(faults)


@pytest.mark.full
def test_exceptions_miss_only_by_rounding():
    cases = [case for case in all_cases() if case.name in EXCEPTIONS]
    assert len(cases) == len(EXCEPTIONS)
    for case in cases:
        for result, expected in outcomes(case):
            step = 2 * float(np.finfo(expected.dtype).eps)
            assert_same([result], [expected], max(case.rtol, step), step)


def test_other_kinds_of_value_are_refused_by_name():
    for case in all_cases():
        if not is_numeric(case):
            assert re.search(r"sequence|optional|map|string|\(opset \d+\)", refusal(case)), (
                case.name
            )
