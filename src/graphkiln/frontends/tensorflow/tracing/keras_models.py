"""Programs from Keras models, as they compute for inference."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

from graphkiln.errors import InputError, UnsupportedError
from graphkiln.frontends.common.interface import Shapes
from graphkiln.frontends.tensorflow.graph.program import Program
from graphkiln.frontends.tensorflow.tracing.objects import Tracer, leaves, required


def declared_inputs(model: Any) -> Any:
    """Only a functional model, or a sequential one that is built, has any."""
    if (structure := getattr(model, "input", None)) is not None:
        return structure
    listed = getattr(model, "inputs", None)
    return listed[0] if listed and len(listed) == 1 else listed


def _by_name(inputs: Any) -> dict[str, Any]:
    """By key, or else by input layer. The tensor's own name changes when a model is saved."""
    if isinstance(inputs, Mapping):
        return {"_".join(path): x for path, x in leaves(inputs)}
    return {x._keras_history[0].name: x for _, x in leaves(inputs)}


def _example_shapes(names: list[str], examples: Any) -> list[Any]:
    if isinstance(examples, tuple) and len(examples) == 1:
        examples = examples[0]
    arrays = [x for _, x in leaves(examples)]
    if isinstance(examples, Mapping) and len(arrays) == len(names):
        arrays = list(map(_by_name(examples).get, names))
    if len(arrays) != len(names) or not all(hasattr(x, "shape") for x in arrays):
        raise InputError(f"`example_inputs` must have an array for each of {names}")
    return [x.shape for x in arrays]


def _undeclared(tracer: Tracer, model: Any, examples: Any) -> Program:
    """Where `call` takes one argument, a dict or a tuple of several arrays is that argument."""
    if examples is None:
        raise InputError("the model does not declare its inputs. Give `example_inputs`")
    signature = inspect.signature(model.call)
    first, *others = signature.parameters.values()
    if isinstance(examples, Mapping):
        is_packed = first.name not in examples
    else:
        takes_more = any(x.default is x.empty and x.kind is not x.VAR_KEYWORD for x in others)
        is_packed = isinstance(examples, tuple) and len(examples) > 1 and not takes_more
    return tracer.call(
        partial(model, training=False), signature, (examples,) if is_packed else examples
    )


def keras_program(model: Any, examples: Any, shapes: Shapes) -> Program:
    tracer = Tracer(shapes)
    if any(x.__module__.startswith("keras.") for x in type(model).__mro__):
        backend = required("keras", "this model").backend.backend()
        if backend != "tensorflow":
            raise UnsupportedError(f"Keras is running on {backend}. Set KERAS_BACKEND=tensorflow")
    if (inputs := declared_inputs(model)) is None:
        return _undeclared(tracer, model, examples)
    named = _by_name(inputs)
    sizes = [x.shape for x in named.values()]
    sizes = sizes if examples is None else _example_shapes(list(named), examples)
    specs = map(tracer.tf.TensorSpec, sizes, (x.dtype for x in named.values()), named)
    return tracer.trace(
        lambda inputs: model(inputs, training=False),
        {"inputs": tracer.tf.nest.pack_sequence_as(inputs, list(specs))},
        getattr(model, "output_names", None) or (),
    )
