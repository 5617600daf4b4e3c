"""Refuse a module that carries tensors from one call to the next."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from graphkiln.errors import UnsupportedError

# `self.table = self.table.to(x)` gives the same result at every call.
_CASTS = ("to", "type_as", "_to_copy", "alias", "clone", "contiguous", "detach")


def refusal(names: Iterable[str]) -> UnsupportedError:
    return UnsupportedError(
        f"the module changes its own {', '.join(map(repr, names))}, but a compiled model "
        "keeps no state between runs. Pass the state in and return the new one, or use "
        "torch.compile(module, backend='graphkiln')"
    )


def _held(module: Any) -> dict[str, Any]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, part in module.named_modules()
        for name, value in (vars(part) | part._buffers).items()
        if isinstance(value, torch.Tensor)
    }


def _uncast(node: Any) -> Any:
    while getattr(getattr(node, "target", None), "_opname", None) in _CASTS:
        node = node.args[0]
    return node


def _nodes_of(tensor: Any, tracer: Any) -> set[Any]:
    """A tensor that is no buffer has a node only from where it is read."""
    if (slot := get_proxy_slot(tensor, tracer, None)) is not None:
        return {_uncast(slot.proxy.node)}
    return {
        node
        for node in tracer.graph.find_nodes(op="get_attr")
        if functools.reduce(lambda x, k: getattr(x, k, None), node.target.split("."), tracer.root)
        is tensor
    }


@contextmanager
def refusing_replacements(module: Any) -> Iterator[None]:
    """For use while tracing. `torch.export` drops assignments such as `self.h = f(self.h, x)`.

    A tensor that is replaced without having been read is only a cache.
    """
    before = _held(module)
    yield
    tracer, changed = get_proxy_mode().tracer, []
    for name, new in _held(module).items():
        if (old := before.get(name, new)) is not new:
            read = {node for node in _nodes_of(old, tracer) if node.users}
            changed += [name] if read and read.isdisjoint(_nodes_of(new, tracer)) else []
    if changed:
        raise refusal(changed)
