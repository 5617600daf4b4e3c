"""Small modules, and their comparison with eager PyTorch."""

import copy

import numpy as np
import torch
from torch.utils import _pytree as pytree

from graphkiln.frontends import import_model
from graphkiln.ir.eval.evaluator import evaluate
from graphkiln.ir.verify import verify


def module_of(function, **parts):
    """A module in evaluation mode whose `forward` is a function, with its parameters' names."""
    module = type("Wrapped", (torch.nn.Module,), {"forward": staticmethod(function)})()
    for name, part in parts.items():
        setattr(module, name, part)
    return module.eval()


def floats(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def evaluator(source, examples=None, **arguments):
    """The imported graph as a function, which saves building native code."""
    graph = import_model(source, examples, **arguments).graph
    verify(graph)
    return lambda *inputs: evaluate(graph, [np.asarray(x) for x in inputs])


def assert_agrees(ours, module, *inputs, tolerance=1e-5):
    with torch.no_grad():
        expected = [x for x in pytree.tree_leaves(module(*inputs)) if x is not None]
    for found, wanted in zip(pytree.tree_leaves(ours(*inputs)), expected, strict=True):
        close = {"rtol": tolerance, "atol": tolerance}
        torch.testing.assert_close(
            torch.as_tensor(copy.copy(found)), torch.as_tensor(wanted), **close
        )
