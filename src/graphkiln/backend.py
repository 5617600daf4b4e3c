"""ONNX's standard backend interface. The module itself is the backend.

import graphkiln.backend
(y,) = graphkiln.backend.prepare(model).run([x])
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.base import BackendRep, namedtupledict

from graphkiln.adapters.ondemand.model import OnDemand, Precompiled, open_model
from graphkiln.adapters.ondemand.source import OnnxSource
from graphkiln.errors import GraphkilnError, InputError, InternalError, OptionError, TargetError
from graphkiln.runtime.feeds import listing
from graphkiln.runtime.forks import delaying_forks

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

# ONNX's test runner hands its own tolerances to `prepare`.
_RUNNER_KEYWORDS = ("rtol", "atol")


class _Prepared(BackendRep):
    def __init__(self, model: OnDemand | Precompiled) -> None:
        self._model = model
        self._inputs = [x.name for x in model.interface.inputs]
        self._outputs = [x.name for x in model.outputs]
        self._result: Any = namedtupledict("Outputs", self._outputs)

    def run(self, inputs: Any, **keywords: Any) -> tuple[Any, ...]:
        """Takes a list, a dict or a model's only input. Gives outputs by position and by name."""
        if keywords:
            raise OptionError(
                f"`run` takes no options, but got {min(keywords)!r}. Give it to `prepare`."
            )
        results = self._model.run(_by_name(inputs, self._inputs))
        outputs: tuple[Any, ...] = self._result(*(results[name] for name in self._outputs))
        return outputs


def supports_device(device: str) -> bool:
    return device in ("CPU", "CPU:0")


@delaying_forks()
def is_compatible(model: Any, device: str = "CPU", **options: Any) -> bool:
    """Whether graphkiln can read the model. It compiles nothing."""
    from graphkiln.adapters.ondemand.protos import require_importable

    try:
        require_importable(OnnxSource(model))
    except InternalError:
        raise
    except GraphkilnError:
        return False
    return supports_device(device)


def prepare(model: Any, device: str = "CPU", **options: Any) -> BackendRep:
    """Compiles an `onnx.ModelProto`, its bytes or its path, with any of graphkiln's options."""
    if not supports_device(device):
        raise TargetError(f"the device is {device!r}, but graphkiln runs only on 'CPU'.")
    settings = {name: value for name, value in options.items() if name not in _RUNNER_KEYWORDS}
    return _Prepared(open_model(model, settings))


def run_model(model: Any, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Runs one node, by default in the newest opset. Its outputs' types need not be given."""
    if not isinstance(node, onnx.NodeProto):
        raise InputError(f"expected an onnx.NodeProto, but got {type(node).__name__}.")
    names = [name for name in node.input if name]
    if not (isinstance(inputs, Sequence) and len(inputs) == len(names)):
        names = list(dict.fromkeys(names))
    feeds = {name: np.asarray(value) for name, value in _by_name(inputs, names).items()}
    graph = helper.make_graph(
        [node],
        node.op_type,
        [_declare(name, array) for name, array in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
    )
    if missing := set(names) - feeds.keys():
        raise InputError(f"input {min(missing)!r} is missing. {listing('input', names)}")
    opsets = {node.domain: 1, "": opset_version or onnx.defs.onnx_opset_version()}
    opsets.pop("ai.onnx", None)
    imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
    return run_model(helper.make_model(graph, opset_imports=imports), feeds, device, **options)


def _declare(name: str, array: np.ndarray[Any, Any]) -> onnx.ValueInfoProto:
    try:
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
    except (KeyError, ValueError):
        raise InputError(f"input {name!r} has dtype {array.dtype}, which ONNX lacks.") from None
    return helper.make_tensor_value_info(name, element, array.shape)


def _by_name(inputs: Any, names: Sequence[str]) -> dict[str, Any]:
    if not isinstance(inputs, Mapping):
        values = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(values) != len(names):
            raise InputError(
                f"the model takes {len(names)} input(s), but got {len(values)}. "
                f"{listing('input', names)}"
            )
        inputs = dict(zip(names, values, strict=True))
    return {
        name: numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
        for name, value in inputs.items()
    }
