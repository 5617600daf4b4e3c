"""Names for the tensors inside nested inputs and outputs."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from graphkiln.errors import InputError


def keys_of(context: Any, count: int) -> list[str] | None:
    """The keys of a container, from its pytree context. One that only counts has none."""
    context = getattr(context, "_fields", context)
    if not isinstance(context, list | tuple):
        return None
    # A dataclass and a defaultdict keep their keys in a list, beside something else.
    for keys in (context, *context):
        fits = isinstance(keys, list | tuple) and len(keys) == count
        if fits and all(isinstance(key, str | int) for key in keys):
            return list(map(str, keys))
    return None


def leaf_names(spec: Any, names: Sequence[str] = (), stem: str = "output") -> list[str]:
    """Such as "logits", "output_1" and "cache.0.1". `names` goes with the outermost container."""
    if spec.is_leaf():
        return [stem]
    children = spec.children()
    names = names or keys_of(spec.context, len(children)) or ()
    return [
        leaf
        for k, child in enumerate(children)
        for leaf in _paths(child, names[k] if names else f"{stem}_{k}")
    ]


def _paths(spec: Any, name: str) -> list[str]:
    if spec.is_leaf():
        return [name]
    children = spec.children()
    keys = keys_of(spec.context, len(children)) or range(len(children))
    return [
        x for k, child in zip(keys, children, strict=True) for x in _paths(child, f"{name}.{k}")
    ]


def plain(value: Any) -> Any:
    """A module's result in dicts and tuples, which `torch.export` takes without registration."""
    if hasattr(value, "_fields"):
        value = value._asdict()
    elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {x.name: getattr(value, x.name) for x in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        if len({str(key) for key in value}) < len(value):
            raise InputError(f"two keys of the result {list(value)} give one name. Rename one")
        return {str(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, torch.Tensor | str | bytes):
        return tuple(map(plain, value))
    return value


def hides_tensors(value: Any, depth: int = 6) -> bool:
    """Whether an object that pytree takes for a leaf, such as a cache, has tensors inside."""
    if isinstance(value, torch.Tensor):
        return True
    if isinstance(value, Mapping):
        value = list(value.values())
    inner = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
    return depth > 0 and not callable(value) and any(hides_tensors(x, depth - 1) for x in inner)
