"""A pytest plug-in that also calls each converter on damaged copies of the nodes that tests use.

`pytest -p tests.mutations.converters tests/frontends` fails where one is not refused properly.
"""

import traceback
import warnings
from collections import defaultdict

import numpy as np
import pytest

from graphkiln import GraphkilnError
from graphkiln.frontends.common.contract import Contract
from graphkiln.ir import build, scope
from graphkiln.ir.tensor import Tensor, constant

_NODES_EACH = 2
_seen = defaultdict(set)


def _like(x, shape, dtype):
    if x.value is None or x.size == 0:
        return build.graph_input("damaged", shape, np.dtype(dtype))
    return constant(np.resize(x.value, shape).astype(dtype))


def _other_tensors(x):
    shape = x.shape
    shapes = [(), shape[1:], shape[:-1], (1, *shape), (*shape, 2)]
    shapes += [(*shape[:k], m, *shape[k + 1 :]) for k, n in enumerate(shape) for m in (0, 1, n + 1)]
    yield from (_like(x, other, x.dtype) for other in dict.fromkeys(shapes))
    yield from (_like(x, shape, dtype) for dtype in ("f4", "i8", "?"))
    if x.value is not None and x.size <= 16:
        yield from (constant(np.full(shape, n).astype(x.dtype)) for n in (0, -7, 9, 2**31 - 1))


def _other_attributes(value):
    match value:
        case bool():
            return [not value]
        case int():
            return [0, -1, -7, 9, 2**63 - 1]
        case float():
            return [0.0, -1.0, np.nan, np.inf]
        case str():
            return ["", "EXPLICIT"]
        case tuple():
            return [(), value[1:], value * 2, *((n,) * (len(value) or 1) for n in (0, -1, 2**40))]
    return []


def _damaged(inputs, attributes):
    for count in range(len(inputs) + 2):
        yield (inputs * 2)[:count], attributes
    for k, x in enumerate(inputs):
        for other in _other_tensors(x) if isinstance(x, Tensor) else ():
            yield [*inputs[:k], other, *inputs[k + 1 :]], attributes
    for name in sorted(attributes.keys() - {"wanted", "output_count"}):
        for other in _other_attributes(attributes[name]):
            yield inputs, {**attributes, name: other}


@pytest.fixture(autouse=True)
def _damaging_nodes(monkeypatch):
    original, findings, depth = Contract.call, {}, 0

    def attempt(contract, inputs, attributes, kind_of):
        try:
            with scope.building(), warnings.catch_warnings(action="ignore"):
                contract.require_types(attributes)
                original(contract, inputs, attributes, kind_of)
        except GraphkilnError:
            pass
        except Exception as error:
            place = traceback.format_exc(-3)
            findings.setdefault(place.rpartition(type(error).__name__)[0], (inputs, attributes))

    def call(contract, inputs, attributes, kind_of):
        nonlocal depth
        seen, form = _seen[contract], (*(getattr(x, "rank", None) for x in inputs), *attributes)
        if not depth and form not in seen and len(seen) < _NODES_EACH:
            seen.add(form)
            parameters = contract.signature.parameters
            defaults = {name: parameters[name].default for name in contract.attributes}
            depth += 1
            with scope.building():
                for node in _damaged(list(inputs), defaults | dict(attributes)):
                    attempt(contract, *node, kind_of)
            depth -= 1
        return original(contract, inputs, attributes, kind_of)

    monkeypatch.setattr(Contract, "call", call)
    yield
    if findings:
        pytest.fail("\n".join(f"{place}{node}" for place, node in findings.items()), pytrace=False)
