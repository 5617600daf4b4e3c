"""Faults that are put into generated code on purpose, to show that the fuzzer finds them."""

import re
from dataclasses import replace
from unittest import mock

from graphkiln.backends.cpu import build
from tests.fuzz.trial import examine


def examine_with_planted(case, pattern, replacement):
    """Examines a case whose kernels' C has been tampered with."""
    write = build.Backend._file

    def tampered(backend, kernels):
        source = write(backend, kernels)
        return replace(source, text=re.sub(pattern, replacement, source.text))

    with mock.patch.object(build.Backend, "_file", tampered):
        return examine(case)


def examine_with_wrong_tanh(case):
    return examine_with_planted(case, r"\btanh_f32\(", "sigmoid_f32(")
