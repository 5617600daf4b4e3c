"""Write operators.md from the ONNX front end's registry: `make docs`."""

import textwrap
from collections.abc import Iterable
from pathlib import Path

from onnx import defs, helper

from graphkiln.frontends.onnx.registry import CONVERTERS
from graphkiln.frontends.onnx.translation.definitions import OLDEST_OPSET, Definitions
from graphkiln.ir import dtypes
from graphkiln.ops.quantization.small_types import SMALL_TYPES

PAGE = Path(__file__).with_name("operators.md")

_TEMPLATE = """\
<!-- Written by `make docs` from the registry in src/graphkiln/frontends/onnx/. -->

# Operators

graphkiln reads ONNX opsets {oldest} to {newest}. A model with unsupported operators is refused in
one message that lists each with its opset, its count and a node's name. An attribute that
graphkiln does not know is refused too, never ignored.

## Supported

Each name is a module in `src/graphkiln/frontends/onnx/operators/`, or in `ops/` for an operator
that needs no translation.

| Module | Operators |
|---|---|
{rows}

These are expanded from the function bodies that the standard gives them, as are a model's own
functions:

{functions}

## Refused

{refused}

So is all of `ai.onnx.ml` and `ai.onnx.preview.training`, and any operator of another domain that
is neither listed above nor defined by a function in the model.

| Also refused | Way out |
|---|---|
| Strings and complex numbers | Cut the model with `inputs` and `outputs` |
| A sequence, an optional or a map as an input or output | The same |
| An optional whose presence depends on data | |
| `If` branches or `Loop` iterations of different ranks | Fix the deciding sizes with `shapes` |
| A list of sizes or axes whose length is open | Fix its length with `shapes` |
| `Scan` of opset 8 with `sequence_lens` | Export with opset 9 or later |

## Types

Kernels compute in {computed}.

The storage types take one byte for each element, as in `ml_dtypes`: {stored}.
Casts, the quantising operators, views and gathers take them. Constants of fewer than 8 bits are
unpacked when the model is read.

Quantised operators follow their definitions. [Numerics](numerics.md#quantised-models) says which
products run on 8-bit kernels.

## Sizes that depend on data

Ranks are fixed at compile time, but any size may come from data: the results of `NonZero`,
`Compress`, `Unique` and `NonMaxSuppression`, and shapes, bounds, steps, pads, counts and axes that
are computed or are inputs of the model. A size below 0 or above 2^31 - 1 is an `InputError` that
names the node, as is an index out of range.

| Case | Behaviour |
|---|---|
| Element-wise operators and `Expand` | A size from data stretches if it turns out to be 1 |
| The same, on open sizes of inputs | These never stretch, and must be equal |
| `Squeeze` without axes | An open axis stays, and it is an error if it has size 1 |
| `If` whose condition is known at compile time | Only the chosen branch is read |
| `If` with a branch that cannot fit the sizes | Taking that branch is an `InputError` |
| A sequence of known length, used at known positions | Costs nothing at run time |
| Any other sequence | Lives in one padded tensor, which each insertion copies |
| `DFT` and `STFT` of a fixed length | A fast transform in float64 |
| The same, of an open or prime length | Quadratic time |

## Random operators

`RandomUniform`, `RandomNormal`, their `Like` forms, `Bernoulli`, `Multinomial` and `Dropout` in
training mode draw from graphkiln's own [generator](numerics.md#random-numbers), so their values
match another runtime's only in distribution.

| Seed | Draws |
|---|---|
| None | New in every run, and different for every node |
| `run(feeds, seed=n)` | The same in every run with that seed, and different for every node |
| A node's `seed` attribute | New in every run, in a sequence that each load starts again |
| Both | Run number `n` of that sequence, counted from 0. The sequence does not move on |

Nodes with one `seed` attribute draw alike. Each iteration of a `Loop` or `Scan` draws anew in all
cases, and the thread count never matters.
A `Dropout` ratio outside [0, 1) is an `InputError` in training mode.

## Big models

External data is mapped, not read, and weights that the compiler rescales or merges go to a file in
`TMPDIR`, which should be on disk. The compiled model itself is in memory until it is saved.
Compiling a float32 transformer of 2.18 GB holds 1.04 times that at its peak, not counting mapped
pages, which the kernel can drop (`pytest -s -m full tests/test_big_models.py`, on x86-64 Linux).
Large matrices of float16 or of integer codes keep their size. Other narrow weights become float32,
unless an 8-bit kernel takes them, and memory follows that larger size.

## Conformance

`python -m tests.node_cases [PATTERN...]` runs, through `graphkiln.backend`, the node tests of the
`onnx` package whose inputs and outputs are all numeric tensors, each at its own tolerance.
`make test` runs a fixed sample, and `make test-full` all of them. Of the 2,173 in onnx 1.24,
97.6% are right:

| Cases | Verdict | Which |
|---|---|---|
| 2,107 | Right | |
| 4 | Right, though ONNX's evaluator misses them | `Range` as its function body |
| 10 | Random, and right in distribution | `Bernoulli`, and `Dropout` in training mode |
| 18 | Off by rounding, as ONNX's evaluator is | `LogSoftmax` as its function body |
| 2 | Off by the rounding in their expected values | An inverse `DFT` |
| 32 | Refused by name | The operators and domains under [Refused](#refused) |

A random case is checked for shape, type, possible values and each element's frequency in 20,000
draws. `LogSoftmax`'s body rounds 1 + tiny to 1 before its logarithm; the operator itself is right.
The `DFT` cases expect 1.9e-7, give or take 1e-7, where the answer is 0, and agree with float64.

`make test-full` also compares whole models with ONNX Runtime, each at several sizes from one
compile: a Piper voice, DETR, DistilGPT2 with its key-value cache, and a bidirectional LSTM.

## Adding an operator

Write its formula over the primitives in `ops/`, and register a converter. The signature is the
contract: inputs are positional, and attributes are keywords. Annotations are checked: an
attribute's type, and an input's rank with `Matrix`, `Rank4` and the others in
`frontends/common/contract.py`.

```python
@converts("Softmax", since=13)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return ops.softmax(x, axis)
```
"""


def _listed(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _qualified(domain: str, operator: str) -> str:
    return f"{domain}.{operator}" if domain else operator


def render() -> str:
    families: dict[str, list[str]] = {}
    for key, versions in sorted(CONVERTERS.items()):
        module = versions[0].function.__module__.rpartition(".")[2]
        families.setdefault(module, []).append(_qualified(*key))
    newest, functions, refused = defs.onnx_opset_version(), [], []
    for schema in sorted(defs.get_all_schemas(), key=lambda x: (x.domain, x.name)):
        if (schema.domain, schema.name) not in CONVERTERS:
            definitions = Definitions({"": newest, schema.domain: schema.since_version}, {})
            if definitions.find(helper.make_node(schema.name, [], [], domain=schema.domain)):
                functions.append(_qualified(schema.domain, schema.name))
            elif not schema.domain:
                refused.append(schema.name)
    return _TEMPLATE.format(
        oldest=OLDEST_OPSET,
        newest=newest,
        rows="\n".join(f"| {x} | {_listed(names)} |" for x, names in sorted(families.items())),
        functions=textwrap.fill(_listed(functions), 100),
        refused=textwrap.fill(_listed(refused), 100),
        computed=_listed(dtypes.ALL),
        stored=_listed(SMALL_TYPES),
    )


if __name__ == "__main__":
    PAGE.write_text(render())
