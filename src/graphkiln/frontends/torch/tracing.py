"""Export a module at the sizes that `shapes` asks for."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from graphkiln.errors import GraphkilnError, InputError, UnsupportedError
from graphkiln.frontends import interface
from graphkiln.frontends.interface import Axis, Shapes
from graphkiln.frontends.torch import state, trees
from graphkiln.frontends.torch.names import distinct
from graphkiln.frontends.torch.operators.recurrent import WholeRecurrences
from graphkiln.frontends.torch.tensors import from_array

ROOT = "module"
# PyTorch takes an axis of 0 or 1 elements to be fixed.
_LEAST_OPEN = 2
_MOST_LINES = 6


@contextmanager
def blaming_pytorch(task: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            # PyTorch warns of what its own modules and passes do.
            warnings.filterwarnings("ignore", "The tensor attributes? .*_flat_weights")
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            yield
    except GraphkilnError:
        raise
    except GuardOnDataDependentSymNode as error:
        raise UnsupportedError(
            f"PyTorch cannot {task}, since Python code in it depends on a tensor's values: "
            f"{_first_lines(error, 1)}\nWrite that with torch.cond, torch.while_loop or "
            "torch.where, or use torch.compile(module, backend='graphkiln')"
        ) from error
    # Tracing runs the user's code, which may raise anything.
    except Exception as error:
        raise UnsupportedError(
            f"PyTorch cannot {task}: {type(error).__name__}: {_first_lines(error, _MOST_LINES)}"
        ) from error


def _first_lines(error: Exception, count: int) -> str:
    return "\n".join(str(error).strip().splitlines()[:count])


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Takes only tensors, by position, which spares `torch.export` any signature and any class."""

    def __init__(self, module: Any, arguments: Callable[[Sequence[Any]], Any]) -> None:
        super().__init__()
        self.add_module(ROOT, module)
        self.arguments = arguments

    def forward(self, *flat_args: Any) -> Any:
        positional, keywords = self.arguments(flat_args)
        module = self.get_submodule(ROOT)
        with state.refusing_replacements(module), WholeRecurrences():
            return trees.plain(module(*positional, **keywords))


def export(module: Any, example_inputs: object, shapes: Shapes) -> tuple[Any, list[str]]:
    """The exported program, and the names of its inputs."""
    module = getattr(module, "_orig_mod", module)
    # The module of an exported program has no mode to set.
    if module.training and not isinstance(module, torch.fx.GraphModule):
        raise InputError(
            "the module is in training mode, and graphkiln compiles only inference. "
            "Call `module.eval()` first"
        )
    positional, keywords, names = _arguments(module, example_inputs)
    leaves, structure = pytree.tree_flatten((positional, keywords))
    by_position, by_keyword = structure.children()
    labels = distinct([*trees.leaf_names(by_position, names), *trees.leaf_names(by_keyword)])
    given = dict(zip(labels, leaves, strict=True))
    arrays = {name: x for name, x in given.items() if isinstance(x, torch.Tensor | np.ndarray)}
    tensors = {name: _tensor(name, x) for name, x in arrays.items()}
    for name, x in given.items():
        if name not in tensors and trees.hides_tensors(x):
            raise UnsupportedError(
                f"the argument '{name}' is a {type(x).__name__}, whose tensors would become "
                "constants. Wrap the module in one that takes tensors, tuples, lists or dicts"
            )
    axes = {
        name: interface.requested_axes(name, shapes[name], x.ndim) if name in shapes else x.shape
        for name, x in tensors.items()
    }

    def arguments(traced: Sequence[Any]) -> Any:
        values = given | dict(zip(tensors, traced, strict=True))
        return pytree.tree_unflatten(list(values.values()), structure)

    free = torch.export.Dim.AUTO
    dynamic = [{k: free for k, n in enumerate(x) if not isinstance(n, int)} for x in axes.values()]
    with blaming_pytorch("export the module with these inputs"), torch.no_grad():
        exported = torch.export.export(
            _Flat(module, arguments),
            _stand_ins(tensors, axes),
            dynamic_shapes=(tuple(dynamic),) if any(dynamic) else None,
        )
    return exported, list(tensors)


def _tensor(name: str, example: Any) -> Any:
    if isinstance(example, np.ndarray):
        try:
            return from_array(np.empty(example.shape, example.dtype.newbyteorder("=")))
        except TypeError:
            raise InputError(
                f"the argument '{name}' is an array of type {example.dtype}, but must hold numbers"
            ) from None
    if example.is_nested:
        raise UnsupportedError(f"the argument '{name}' is a nested tensor. Pad it, and pass a mask")
    return example


def _arguments(module: Any, examples: Any) -> tuple[tuple[Any, ...], dict[str, Any], list[str]]:
    """The positional arguments, the keywords in the order of `forward`, and the former's names."""
    signature = inspect.signature(module.forward)
    takes = f"`forward` takes ({', '.join(signature.parameters)})"
    if isinstance(examples, torch.Tensor | np.ndarray):
        examples = (examples,)
    if not isinstance(examples, tuple | list | Mapping):
        raise InputError(
            "a module must be traced, so `example_inputs` must be a tuple or a dict of its "
            f"arguments, such as (torch.zeros(1, 3, 224, 224),). {takes}"
        )
    positional, keywords = ((), examples) if isinstance(examples, Mapping) else (examples, {})
    try:
        bound = signature.bind(*positional, **keywords)
    except TypeError as error:
        raise InputError(f"`example_inputs` does not fit: {error}. {takes}") from None
    names: list[str] = []
    for name, value in bound.arguments.items():
        several = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}_{k}" for k in range(len(value))] if several else [name]
    ordered = {name: keywords[name] for name in (*names, *keywords) if name in keywords}
    return tuple(positional), ordered, names[: len(positional)]


def _stand_ins(tensors: Mapping[str, Any], axes: Mapping[str, Sequence[Axis]]) -> tuple[Any, ...]:
    """Tensors to trace with. Their values are never read, and none is another's alias."""
    largest: dict[Axis, int] = {}
    for name, x in tensors.items():
        for axis, size in zip(axes[name], x.shape, strict=True):
            if isinstance(axis, str):
                largest[axis] = max(largest.get(axis, 0), size)
    return tuple(
        x.new_empty(
            [
                axis if isinstance(axis, int) else max(largest.get(axis, size), _LEAST_OPEN)
                for axis, size in zip(axes[name], x.shape, strict=True)
            ]
        )
        for name, x in tensors.items()
    )
