"""Programs from TensorFlow's own objects: graphs, functions, modules and Keras models."""

import importlib
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphkiln.errors import InputError, UnsupportedError
from graphkiln.frontends import interface
from graphkiln.frontends.interface import Shapes
from graphkiln.frontends.tensorflow.messages import CLASSES
from graphkiln.frontends.tensorflow.nodes import Node, Ref
from graphkiln.frontends.tensorflow.program import Program

_Path = tuple[str, ...]


def required(package: str, subject: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise UnsupportedError(
            f"{subject} needs TensorFlow, which cannot be imported ({error}). Install it with: "
            "pip install 'graphkiln[tensorflow]'"
        ) from None


def refuse_examples(example_inputs: object, kind: str) -> None:
    if example_inputs is not None:
        raise UnsupportedError(
            f"`example_inputs` is for sources that must be traced, and {kind} is not one. "
            "Leave it out, and fix sizes with `shapes`."
        )


def _of_graph(graph_def: Any) -> Program:
    return Program.of(CLASSES["Graph"].FromString(graph_def.SerializeToString()))


def _leaves(structure: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    """In the order of `tf.nest.flatten`."""
    if isinstance(structure, Mapping):
        items = [(key, structure[key]) for key in sorted(structure)]
    elif isinstance(structure, tuple | list):
        items = list(
            zip(getattr(structure, "_fields", range(len(structure))), structure, strict=True)
        )
    else:
        yield path, structure
        return
    for key, item in items:
        yield from _leaves(item, (*path, str(key)))


def _names(paths: Sequence[_Path]) -> list[str]:
    """A key stands alone where it can. A position needs what it is a position in."""
    uses = Counter(path[-1] for path in paths)
    return [x[-1] if uses[x[-1]] == 1 and not x[-1].isdecimal() else "_".join(x) for x in paths]


class _Tracer:
    def __init__(self, shapes: Shapes) -> None:
        self.tf = required("tensorflow", "this model")
        self.shapes = shapes if isinstance(shapes, Mapping) else {}

    def specs(self, structure: Any) -> Any:
        """Arrays become descriptions of tensors. Numbers, flags and text stay as they are."""

        def spec(x: Any) -> Any:
            if not hasattr(x, "dtype") or isinstance(x, self.tf.TensorSpec):
                return x
            return self.tf.TensorSpec(x.shape, self.tf.as_dtype(x.dtype))

        return self.tf.nest.map_structure(spec, structure)

    def trace(self, function: Any, arguments: dict[str, Any], call: Callable[..., Any]) -> Program:
        """Trace `call(**arguments)`, with the sizes that `shapes` gives or opens."""
        tf = self.tf
        leaves = [x for name, value in arguments.items() for x in _leaves(value, (name,))]
        found = [(path, x) for path, x in leaves if isinstance(x, tf.TensorSpec)]
        names = [
            x.name or name
            for (_, x), name in zip(found, _names([p for p, _ in found]), strict=True)
        ]
        if len(set(names)) < len(names):
            names = _names([path for path, _ in found])

        def rebuilt(*given: Any) -> Any:
            left = iter(given)

            def fill(x: Any) -> Any:
                return next(left) if isinstance(x, tf.TensorSpec) else x

            return call(**{name: tf.nest.map_structure(fill, x) for name, x in arguments.items()})

        specs = [self._reshaped(name, x) for name, (_, x) in zip(names, found, strict=True)]
        try:
            concrete = tf.function(rebuilt).get_concrete_function(*specs)
        # The user's own code runs here.
        except Exception as error:
            raise InputError(f"TensorFlow cannot trace the model on {specs}: {error}") from error
        return self._program(concrete, names, getattr(function, "output_names", None))

    def _reshaped(self, name: str, spec: Any) -> Any:
        given = self.shapes.get(name, self.shapes.get(f"{name}:0"))
        if given is None:
            return self.tf.TensorSpec(spec.shape, spec.dtype)
        axes = interface.requested_axes(name, given, spec.shape.rank)
        return self.tf.TensorSpec([x if isinstance(x, int) else None for x in axes], spec.dtype)

    def _program(
        self, concrete: Any, names: Sequence[str], labels: Sequence[str] | None
    ) -> Program:
        program = _of_graph(concrete.graph.as_graph_def())
        nodes, variables = dict(program.nodes), {id(x.handle): x for x in concrete.variables}
        for outer, inner in zip(
            concrete.captured_inputs, concrete.inputs[len(names) :], strict=True
        ):
            held = variables.get(id(outer), outer)
            if held.dtype.is_numpy_compatible and held.dtype != self.tf.string:
                value = np.asarray(held.numpy())
                nodes[inner.op.name] = Node(inner.op.name, "Const", attributes={"value": value})
            else:
                nodes[inner.op.name] = Node(inner.op.name, f"a captured {held.dtype.name}")
        results = [
            (p, x) for p, x in _leaves(concrete.structured_outputs, ("output",)) if x is not None
        ]
        if len(results) != len(concrete.outputs):
            raise UnsupportedError(
                "the model's outputs must be dense tensors, not sparse or ragged"
            )
        ends = _names([("output", "0") if path == ("output",) else path for path, _ in results])
        if labels and len(set(labels)) == len(ends) and all(x.startswith("output_") for x in ends):
            ends = list(labels)
        return replace(
            program,
            nodes=nodes,
            inputs={name: Ref(x.op.name) for name, x in zip(names, concrete.inputs, strict=False)},
            outputs={
                name: Ref.parse(x.name) for name, x in zip(ends, concrete.outputs, strict=True)
            },
            effects=tuple(x.name for x in concrete.graph.control_outputs),
        )

    def concrete(self, function: Any) -> Program:
        """One that is traced already. Its placeholders have the names of its arguments."""
        placeholders = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
        specs = self.tf.nest.flatten(function.structured_input_signature)
        names = [x.name for x in specs if isinstance(x, self.tf.TensorSpec)]
        if None in names or len(set(names)) != len(placeholders):
            names = [x.op.name for x in placeholders]
        return self._program(function, names, None)

    def bound(self, function: Any, parameters: inspect.Signature, examples: Any) -> Program:
        """Examples are a dict of keywords, a tuple of arguments, or a single one."""
        is_keywords = isinstance(examples, Mapping)
        positional = () if is_keywords else examples if isinstance(examples, tuple) else (examples,)
        try:
            bound = parameters.bind(*positional, **(examples if is_keywords else {}))
        except TypeError as error:
            raise InputError(f"`example_inputs` does not fit the function: {error}") from None

        def call(**arguments: Any) -> Any:
            bound.arguments.update(arguments)
            return function(*bound.args, **bound.kwargs)

        return self.trace(function, self.specs(dict(bound.arguments)), call)

    def keras_model(self, model: Any, examples: Any) -> Program:
        keras = required("keras", "this model")
        if type(model).__module__.startswith("keras") and keras.backend.backend() != "tensorflow":
            raise UnsupportedError(
                f"Keras is running on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow"
            )
        inputs = declared_inputs(model)
        if examples is None and inputs is None:
            raise InputError("the model does not declare its inputs. Give `example_inputs`")
        if examples is not None:
            given = self.specs(
                examples[0] if isinstance(examples, tuple) and len(examples) == 1 else examples
            )
            if inputs is None:
                return self.trace(model, {"inputs": given}, lambda inputs: model(inputs))
        # A dict's keys name the inputs. Otherwise the input layers do.
        leaves = list(_leaves(inputs))
        names = [path[-1] if isinstance(inputs, Mapping) else _layer_name(x) for path, x in leaves]
        shapes = [x.shape for _, x in leaves]
        if examples is not None:
            by_name = (
                given
                if isinstance(given, Mapping)
                else dict(zip(names, self.tf.nest.flatten(given), strict=False))
            )
            if by_name.keys() != set(names) or not all(
                hasattr(x, "shape") for x in by_name.values()
            ):
                raise InputError(f"`example_inputs` must have an array for each of {names}")
            shapes = [by_name[name].shape for name in names]
        specs = [
            self.tf.TensorSpec(shape, x.dtype, name)
            for shape, (_, x), name in zip(shapes, leaves, names, strict=True)
        ]
        arguments = {"inputs": self.tf.nest.pack_sequence_as(inputs, specs)}
        return self.trace(model, arguments, lambda inputs: model(inputs, training=False))


def _layer_name(symbolic: Any) -> str:
    """The tensor's own name changes when a model is saved and loaded. Its layer's does not."""
    return str(symbolic._keras_history[0].name)


def declared_inputs(model: Any) -> Any:
    """Only a functional model, or a sequential one that is built, has any."""
    for attribute in ("input", "inputs"):
        if (found := getattr(model, attribute, None)) is not None:
            return found[0] if attribute == "inputs" and len(found) == 1 else found
    return None


def program_of(source: Any, examples: object, shapes: Shapes) -> Program:
    if hasattr(source, "as_graph_def") or type(source).__name__ == "GraphDef":
        refuse_examples(examples, "a graph")
        return _of_graph(source.as_graph_def() if hasattr(source, "as_graph_def") else source)
    tracer = _Tracer(shapes)
    if hasattr(source, "compute_output_shape"):
        return tracer.keras_model(source, examples)
    if examples is None and "serving_default" in getattr(source, "signatures", ()):
        source = source.signatures["serving_default"]
    if isinstance(source, tracer.tf.Module) and callable(source):
        source = source.__call__
    if not callable(source):
        raise UnsupportedError(
            f"cannot compile a {type(source).__name__}. Pass a tf.function, a Keras model, or the "
            "path of a SavedModel"
        )
    if hasattr(source, "structured_input_signature"):
        refuse_examples(examples, "a concrete function")
        return tracer.concrete(source)
    declared = getattr(source, "input_signature", None)
    if examples is None and declared is None:
        raise InputError("the function has no input signature. Give `example_inputs`")
    return tracer.bound(
        source, inspect.signature(source), tuple(declared or ()) if examples is None else examples
    )
