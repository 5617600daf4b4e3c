"""Faults that are put into generated code on purpose, to show that the fuzzer finds them."""

import re
from dataclasses import replace
from unittest import mock

from graphkiln.backends.cpu import build
from tests.fuzz.trial import examine


def examine_with_planted(case, pattern, replacement):
    """Examines a case whose kernels' C has been tampered with."""
    write = build._source_file

    def tampered(kernels, target):
        source = write(kernels, target)
        return replace(source, text=re.sub(pattern, replacement, source.text))

    with mock.patch.object(build, "_source_file", tampered):
        return examine(case)


def examine_with_wrong_tanh(case):
    return examine_with_planted(case, r"\btanh_f32\(", "sigmoid_f32(")
