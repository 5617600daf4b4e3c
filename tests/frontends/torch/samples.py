"""PyTorch's own OpInfo samples, each as a function of tensors with its eager result."""

import functools
import random
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from graphkiln.frontends import import_model
from graphkiln.frontends.torch import nodes
from graphkiln.frontends.torch.operators.randomness import draws, refuse_training
from graphkiln.frontends.torch.program import Program
from graphkiln.frontends.torch.tensors import from_array
from graphkiln.ir.eval.evaluator import evaluate
from graphkiln.ir.verify import verify

# Their values are whatever was in memory.
UNINITIALISED = ("empty", "new_empty", "resize_", "resize_as_")
# Their last result holds positions, which may differ between equal values.
TIED = ("topk", "sort", "argsort", "kthvalue", "median")
# In integers they truncate a rounded float, so PyTorch's own kernels differ among themselves.
TRUNCATED = ("linspace", "logspace")
# The evaluator takes seconds for larger samples, which differ from the others only in size.
MOST_ELEMENTS = 50_000


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


@dataclass(frozen=True)
class Sample:
    operator: str
    description: str
    function: Callable[..., list[torch.Tensor]]
    inputs: list[torch.Tensor]
    expected: list[torch.Tensor]

    def compare(self, found: list[np.ndarray], *, values: bool = True) -> None:
        pairs = list(zip((from_array(np.array(x)) for x in found), self.expected, strict=True))
        for ours, theirs in pairs:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), self.description
        for ours, theirs in pairs if values and not self.operator.startswith(UNINITIALISED) else ():
            finite = theirs[theirs.isfinite()].abs() if theirs.is_floating_point() else None
            scale = 1 if finite is None or not finite.numel() else max(float(finite.mean()), 1)
            close = {} if finite is None else {"rtol": 1e-4, "atol": 1e-5 * scale}
            if finite is None and self.operator.startswith(TRUNCATED):
                close = {"rtol": 1e-6, "atol": 1}
            torch.testing.assert_close(
                ours, theirs, equal_nan=True, msg=lambda m: f"{self.description}: {m}", **close
            )


def _real(value):
    if isinstance(value, torch.Tensor) and value.is_complex():
        return torch.view_as_real(value.resolve_conj())
    return value if isinstance(value, torch.Tensor) else torch.scalar_tensor(value)


def _results(info, args, kwargs):
    results = [_real(x) for x in pytree.tree_leaves(info.op(*args, **kwargs)) if x is not None]
    if (
        info.name in TIED
        and not kwargs.get("stable")
        and len(results) == 1 + (info.name != "argsort")
    ):
        x, positions = args[0], results.pop()
        place = {"topk": 2, "kthvalue": 2}.get(info.name, 1)
        axis = kwargs.get("dim", args[place] if len(args) > place else -1)
        axis = -1 if axis is None else axis
        results.append(
            x.gather(axis, positions if positions.ndim == x.ndim else positions.unsqueeze(axis))
        )
    if info.name == "topk" and not kwargs.get("sorted", args[4] if len(args) > 4 else True):
        results = [x.sort(axis).values for x in results]
    return results


def samples(info, dtype, most: int | None = None) -> Iterator[Sample]:
    """Of more than `most`, a seeded choice."""
    if not info.supports_dtype(dtype, "cpu") or info.name.startswith("jiterator"):
        return
    torch.manual_seed(0)
    every = list(enumerate(info.sample_inputs("cpu", dtype)))
    for number, given in random.Random(0).sample(every, min(most or len(every), len(every))):
        leaves, structure = pytree.tree_flatten(((given.input, *given.args), given.kwargs))
        places = [k for k, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
        if any(
            leaves[k].layout != torch.strided or leaves[k].numel() > MOST_ELEMENTS for k in places
        ):
            continue

        def function(*tensors, leaves=leaves, structure=structure, places=places):
            filled = dict(enumerate(leaves)) | dict(zip(places, tensors, strict=True))
            return _results(info, *pytree.tree_unflatten(list(filled.values()), structure))

        inputs = [leaves[k].detach().clone(memory_format=torch.contiguous_format) for k in places]
        try:
            with warnings.catch_warnings(action="ignore"):
                expected = function(*(x.clone() for x in inputs))
        except (RuntimeError, TypeError, IndexError, ValueError):
            continue
        description = f"{info.full_name} {dtype} #{number} {given.summary()}"
        if expected:
            yield Sample(info.full_name, description, function, inputs, expected)


def trace(sample: Sample, decompositions) -> torch.fx.GraphModule | None:
    """As `torch.compile` would, at a tenth of the cost. None where PyTorch cannot."""
    function = dispatch_functionalize(lambda *xs: sample.function(*(x.clone() for x in xs)))
    try:
        with enable_python_dispatcher(), warnings.catch_warnings(action="ignore"):
            tracer = make_fx(function, decompositions, "fake", _allow_non_fake_inputs=True)
            return tracer(*sample.inputs)
    except Exception:
        return None


def check_by_evaluator(sample: Sample, module: torch.fx.GraphModule) -> set:
    """Gives the operators that were converted."""
    refuse_training(module)
    inputs = {x.name: x for x in module.graph.find_nodes(op="placeholder")}
    outputs = {f"output_{k}": x for k, x in enumerate(nodes.results(module.graph))}
    graph = import_model(Program(module, inputs, {}, outputs)).graph
    verify(graph)
    sample.compare(evaluate(graph, [x.numpy() for x in sample.inputs]), values=not draws(module))
    return {node.target for node in nodes.needed(module.graph, outputs.values())}
