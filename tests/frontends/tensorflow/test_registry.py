"""The converters against TensorFlow's definitions of their operators, and against the manual."""

import re
from pathlib import Path

import pytest
from tensorflow import raw_ops
from tensorflow.python.framework import op_def_registry

from graphkiln.frontends.tensorflow.graph.attributes import value_of
from graphkiln.frontends.tensorflow.operators import (
    CONVERTERS,
    OUTPUT_NAMES,
    WRITERS,
    is_incidental,
)


def test_attributes_defaults_and_outputs_are_tensorflows():
    wrong = []
    for name, converter in CONVERTERS.items():
        definition = op_def_registry.get(name)
        parameters = converter.signature.parameters
        for attribute in definition.attr:
            if attribute.name not in converter.attributes:
                wrong += [] if is_incidental(attribute.name) else [(name, attribute.name)]
            elif attribute.HasField("default_value"):
                ours, theirs = parameters[attribute.name].default, value_of(attribute.default_value)
                # These stand for the default whatever the rank, or have no effect.
                is_free = attribute.name in ("dilations", "data_format", "align")
                if not is_free and ours != pytest.approx(theirs):
                    wrong.append((name, attribute.name, ours, theirs))
        outputs = [x.name for x in definition.output_arg]
        if len(outputs) > 1 and OUTPUT_NAMES.get(name, [])[: len(outputs)] != outputs:
            wrong.append((name, outputs))
    assert not wrong


def test_every_operator_that_updates_a_variable_is_known():
    definitions = filter(None, map(op_def_registry.get, dir(raw_ops)))
    updating = [
        x.name
        for x in definitions
        if (x.input_arg and x.input_arg[0].name in ("ref", "var") and x.input_arg[0].is_ref)
        or re.match("Resource.*(Apply[A-Z]|Scatter|Assign|CountUpTo)", x.name)
    ]
    readers = ["DestroyTemporaryVariable", "IsVariableInitialized"]
    others = [x for x in updating if not x.startswith(WRITERS) and "Accumulator" not in x]
    assert others == readers
    assert not any(name.startswith(WRITERS) for name in CONVERTERS)


def test_the_manual_lists_every_operator():
    page = (Path(__file__).parents[3] / "docs" / "tensorflow.md").read_text()
    cells = re.findall(r"(?m)^\|.*\| (.*) \|$", page.partition("| Family | Operators |")[2])
    assert sorted(", ".join(cells).split(", ")) == sorted(CONVERTERS)
