"""Turning what a caller passes into dense arrays, and saying what is wrong with it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.errors import InputError
from graphkiln.runtime.manifest import MAX_OPEN_SIZE, Manifest, TensorSpec

Array = NDArray[Any]
Shape = tuple[int, ...]


def wrong_names(feeds: object, inputs: Sequence[TensorSpec]) -> InputError:
    """The error for feeds that are not a mapping from exactly the inputs' names."""
    names = [spec.name for spec in inputs]
    if not isinstance(feeds, Mapping):
        return InputError(
            f"the inputs must be a dict from names to arrays, but they are of type "
            f"{type(feeds).__name__}. {listing('input', names)} "
            "To pass them by position, call the model itself."
        )
    missing = [name for name in names if name not in feeds]
    for name in feeds:
        if name not in names:
            return _unknown_name("input", name, names, candidates=missing)
    subject = f"input {missing[0]!r} is" if len(missing) == 1 else f"inputs {_quoted(missing)} are"
    return InputError(f"{subject} missing. {listing('input', names)}")


def listing(role: str, names: Sequence[str]) -> str:
    return f"The model's {role}s are {_quoted(names)}." if names else f"The model has no {role}s."


def convert(value: Any, spec: TensorSpec) -> Array:
    """`value` as a dense and aligned array of the input's dtype, copied only if it must be."""
    array = _as_array(value, spec)
    # NumPy takes an empty list for floats, but it holds none.
    if array.dtype != spec.dtype and (array.size or hasattr(value, "dtype")):
        _check_convertible(array, spec)
    with np.errstate(over="ignore"):
        return np.require(array, spec.dtype, ("C", "A"))


def bind_sizes(manifest: Manifest, shapes: Sequence[Shape]) -> list[int]:
    """Checks the inputs' shapes, and gives the value of each of the manifest's symbols."""
    bound = open_sizes(manifest.inputs, shapes)
    return [bound[symbol] for symbol in manifest.symbols]


def open_sizes(specs: Sequence[TensorSpec], shapes: Sequence[Shape]) -> dict[str, int]:
    """Checks the inputs' shapes, and gives the open sizes that they set."""
    bound: dict[str, tuple[int, str, int]] = {}
    for spec, shape in zip(specs, shapes, strict=True):
        found = f"input {spec.name!r} has shape {shape}"
        if len(shape) != len(spec.shape):
            raise InputError(
                f"{found}, but this model takes rank {len(spec.shape)}: {_pattern(spec.shape)}."
            )
        for axis, (size, wanted) in enumerate(zip(shape, spec.shape, strict=True)):
            if isinstance(wanted, int):
                if size != wanted:
                    raise InputError(
                        f"{found}, but this model takes {_pattern(spec.shape)}: axis {axis} must "
                        f"be {wanted}. To leave that size open, compile with `shapes`."
                    )
                continue
            if size > MAX_OPEN_SIZE:
                raise InputError(f"{found}, but an open size can be at most {MAX_OPEN_SIZE}.")
            first, other, other_axis = bound.setdefault(wanted, (size, spec.name, axis))
            if size != first:
                raise InputError(
                    f"{found}, which makes {wanted!r} {size} (axis {axis}), but input {other!r} "
                    f"makes it {first} (axis {other_axis}). They must agree."
                )
    return {name: size for name, (size, _, _) in bound.items()}


def check_out(
    out: object, manifest: Manifest, shapes: Sequence[Shape], inputs: Sequence[Array]
) -> None:
    """Checks the caller's output arrays. A size of -1 in `shapes` is not known yet."""
    if not isinstance(out, Mapping):
        raise InputError(
            "`out` must be a dict from output names to arrays, "
            f"but it is of type {type(out).__name__}."
        )
    outputs = {
        spec.name: (spec, shape) for spec, shape in zip(manifest.outputs, shapes, strict=True)
    }
    taken = [
        (f"input {spec.name!r}", array) for spec, array in zip(manifest.inputs, inputs, strict=True)
    ]
    for name, array in out.items():
        if name not in outputs:
            raise _unknown_name("output", name, list(outputs), candidates=list(outputs))
        spec, shape = outputs[name]
        subject = f"out[{name!r}]"
        if not isinstance(array, np.ndarray):
            raise InputError(f"{subject} is of type {type(array).__name__}, not a NumPy array.")
        if array.dtype != spec.dtype:
            raise InputError(f"{subject} has dtype {array.dtype}, but that output is {spec.dtype}.")
        if -1 not in shape:
            check_out_shape(name, array, shape)
        if not array.flags.writeable:
            raise InputError(f"{subject} is read-only. Pass a writable array.")
        if not (array.flags.c_contiguous and array.flags.aligned):
            raise InputError(
                f"{subject} is strided or misaligned. Pass a C-contiguous array, as np.empty makes."
            )
        for owner, other in taken:
            # Both are dense, so comparing their bounds is exact.
            if np.may_share_memory(array, other):
                raise InputError(f"{subject} overlaps {owner}. Give it memory of its own.")
        taken.append((subject, array))


def check_out_shape(name: str, array: Any, shape: Shape) -> None:
    if array.shape != shape:
        raise InputError(
            f"out[{name!r}] has shape {array.shape}, but for these inputs that output is {shape}."
        )


def _as_array(value: Any, spec: TensorSpec) -> Array:
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return np.from_dlpack(value)
        return np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"input {spec.name!r}, of type {type(value).__name__}, cannot be read as an array in "
            f"main memory: {error}"
        ) from error


def _kind(dtype: np.dtype[Any]) -> str:
    """By name, since the types of ml_dtypes have no kind of their own."""
    name = dtype.name.removeprefix("u").replace("bfloat", "float")
    return next((kind for kind in _KINDS if name.startswith(kind)), "other")


_KINDS = ("bool", "int", "float", "complex")


def _check_convertible(array: Array, spec: TensorSpec) -> None:
    given, wanted = _kind(array.dtype), _kind(spec.dtype)
    if array.dtype == object and all(isinstance(item, int) for item in array.flat):
        given = "int"  # too large for any of NumPy's types
    if given in ("bool", "int") and wanted in ("bool", "int"):
        _check_range(array, spec)
    elif given == "other" or _KINDS.index(given) > _KINDS.index(wanted):
        advice = "Pass numbers." if given == "other" else "Convert it yourself, if you mean to."
        raise InputError(
            f"input {spec.name!r} has dtype {array.dtype}, but this model takes {spec.dtype}. "
            f"{advice}"
        )


def _check_range(array: Array, spec: TensorSpec) -> None:
    name = spec.dtype.name
    bits = 1 if name == "bool" else int(name.partition("int")[2])
    low = -(2 ** (bits - 1)) if name.startswith("int") else 0
    high = low + 2**bits - 1
    for value in (int(array.min()), int(array.max())) if array.size else ():
        if not low <= value <= high:
            raise InputError(
                f"input {spec.name!r} holds {value}, but this model takes {name}, "
                f"which goes from {low} to {high}."
            )


def _unknown_name(
    role: str, name: object, names: Sequence[str], candidates: Sequence[str]
) -> InputError:
    import difflib

    nearest = difflib.get_close_matches(str(name), candidates, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"unknown {role} {name!r}.{hint} {listing(role, names)}")


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def _pattern(shape: Sequence[int | str]) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"
