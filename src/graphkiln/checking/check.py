"""Compile a model and compare it with a reference, or say all that stands in the way."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from graphkiln.checking import references
from graphkiln.checking.difference import Difference, compare, default_tolerance
from graphkiln.checking.locate import Culprit, Trial, locate
from graphkiln.checking.references import Reference, ReferenceFailedError
from graphkiln.checking.survey import Obstacle, survey
from graphkiln.compiler import Progress, compile_model
from graphkiln.errors import InputError, UnsupportedError
from graphkiln.frontends.interface import Shapes
from graphkiln.frontends.onnx.files import LocatedModel, read_model
from graphkiln.frontends.onnx.order import needed
from graphkiln.options import Options
from graphkiln.runtime import Model, TensorSpec
from graphkiln.runtime.feeds import Array, convert


@dataclass(frozen=True)
class Subject:
    """A model, and the arguments with which to compile it."""

    path: Path
    options: Options
    shapes: Shapes
    buckets: Mapping[str, Sequence[int]]
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None


@dataclass(frozen=True)
class Refusal:
    """`message` is the compiler's own, which stops at the first obstacle."""

    message: str
    obstacles: tuple[Obstacle, ...] = ()
    unexamined: tuple[str, ...] = ()


@dataclass(frozen=True)
class Comparison:
    """`reference_note` says why the reference is not ONNX Runtime, if it is not."""

    target: str
    reference: str
    reference_version: str | None
    reference_note: str | None
    tolerance: float
    outputs: tuple[Difference, ...]
    first_difference: Culprit | None = None

    @property
    def agrees(self) -> bool:
        return all(output.agrees for output in self.outputs)


def check(
    subject: Subject,
    feeds_for: Callable[[Sequence[TensorSpec]], Mapping[str, Array]],
    tolerance: float | None = None,
    progress: Progress | None = None,
) -> Refusal | Comparison:
    source = LocatedModel(read_model(subject.path), subject.path)

    def build(request: Subject) -> Model:
        return compile_model(
            source,
            shapes=request.shapes,
            buckets=request.buckets,
            inputs=request.inputs,
            outputs=request.outputs,
            options=request.options,
            progress=progress,
        )

    try:
        model = build(subject)
    except UnsupportedError as error:
        return _refusal(source, subject, error)
    given = feeds_for(model.inputs)
    feeds = {spec.name: convert(given[spec.name], spec) for spec in model.inputs}
    try:
        results = model.run(feeds, seed=0)
    except InputError as error:
        raise InputError(f"the model compiles, but refuses these inputs: {error}") from None
    reference, note, expected = _first_reference(source, feeds, list(results))
    allowed = default_tolerance(_dtypes(source.model, model)) if tolerance is None else tolerance

    def judge(compiled: Model, actual: Mapping[str, Array]) -> Trial:
        if missing := [name for name in actual if name not in expected]:
            expected.update(reference.compute(missing))
        differences = {x: compare(x, actual[x], expected[x], allowed) for x in actual}
        return Trial(differences, [kernel["nodes"] for kernel in compiled.summary()["kernels"]])

    def attempt(outputs: Sequence[str]) -> Trial:
        # The dump stays that of the model as the user gave it.
        options = replace(subject.options, dump_dir=None)
        with build(replace(subject, inputs=list(feeds), outputs=outputs, options=options)) as cut:
            return judge(cut, cut.run(feeds, seed=0))

    first = judge(model, results)
    outputs = tuple(first.differences.values())
    found = Comparison(model.target, reference.name, reference.version, note, allowed, outputs)
    model.close()
    if found.agrees:
        return found
    nodes, _ = needed(source.model.graph.node, [x.name for x in outputs if not x.agrees], feeds)
    tensors = survey(source, subject.shapes, subject.inputs, subject.outputs).tensors
    return replace(found, first_difference=locate(nodes, tensors, first, attempt))


def _refusal(source: LocatedModel, subject: Subject, error: UnsupportedError) -> Refusal:
    try:
        found = survey(source, subject.shapes, subject.inputs, subject.outputs)
    except UnsupportedError:
        # The file as a whole is refused, as for an opset that is too new.
        return Refusal(str(error))
    return Refusal(str(error), found.obstacles, found.unexamined)


def _first_reference(
    source: LocatedModel, feeds: Mapping[str, Array], names: Sequence[str]
) -> tuple[Reference, str | None, dict[str, Array]]:
    """The best reference that can run the model, why no better one did, and its outputs."""
    reference: Reference
    try:
        reference = references.OnnxRuntime(source, feeds)
        return reference, None, reference.compute(names)
    except ReferenceFailedError as error:
        reference = references.Evaluator(source, feeds)
        return reference, str(error), reference.compute(names)


def _dtypes(source: ModelProto, model: Model) -> list[np.dtype[Any]]:
    """Those of the inputs, the outputs, the weights and the casts."""
    casts = (x for node in source.graph.node if node.op_type == "Cast" for x in node.attribute)
    codes = {x.data_type for x in source.graph.initializer} | {x.i for x in casts if x.name == "to"}
    inner = map(helper.tensor_dtype_to_np_dtype, codes & set(helper.get_all_tensor_dtypes()))
    return [*inner, *(spec.dtype for spec in (*model.inputs, *model.outputs))]
