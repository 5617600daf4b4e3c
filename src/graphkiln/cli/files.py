"""The files that commands read tensors from and write results to."""

import io
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from graphkiln.errors import FormatError, InputError
from graphkiln.runtime.atomic import write_atomically
from graphkiln.runtime.feeds import Array

_DAMAGE = (ValueError, EOFError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)


def read_inputs(arguments: Sequence[str]) -> dict[str, Array]:
    """Read each `IN.npz` or `NAME=X.npy`."""
    arrays: dict[str, Array] = {}
    for argument in arguments:
        name, equals, path = argument.partition("=")
        is_named = equals and not Path(argument).is_file()
        found = _read(path, name) if is_named else _read(argument, None)
        if twice := arrays.keys() & found.keys():
            raise InputError(f"input {min(twice)!r} is given twice. Give it in one --input only.")
        arrays |= found
    return arrays


def _read(path: str, name: str | None) -> dict[str, Array]:
    try:
        with Path(path).open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            contents = loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise FormatError(f"cannot read '{path}': {error.strerror or error}.") from None
    except _DAMAGE:
        raise FormatError(
            f"'{path}' is not a complete NumPy file of numbers. "
            "Write it with numpy.save or numpy.savez."
        ) from None
    if isinstance(contents, np.ndarray):
        if name is None:
            raise InputError(f"'{path}' holds one unnamed array. Write --input NAME={path}.")
        return {name: contents}
    if name is not None:
        raise InputError(f"'{path}' holds arrays with their own names. Write --input {path}.")
    for member, array in contents.items():
        if not isinstance(array, np.ndarray):
            raise FormatError(f"{member!r} in '{path}' is not an array. Write it with numpy.savez.")
    return contents


def require_writable(path: Path, *, model: Path) -> None:
    """Refuse a destination now, rather than after the work that fills it."""
    if path.is_dir():
        flaw = "it is a folder. Name a file"
    elif not path.parent.is_dir():
        flaw = f"the folder '{path.parent}' does not exist. Create it, or choose another"
    elif not os.access(path.parent, os.W_OK | os.X_OK):
        flaw = f"the folder '{path.parent}' is not writable. Choose another"
    elif path.exists() and not path.is_file():
        flaw = "it is not a regular file. Choose another name"
    elif path.resolve() == model.resolve():
        flaw = "that would overwrite the model. Choose another name"
    else:
        return
    raise InputError(f"cannot write '{path}': {flaw}.")


def write_outputs(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write an .npz file. `numpy.savez` would take an output named "file" for its own argument."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    write(path, buffer.getbuffer())


def write(path: Path, data: bytes | memoryview) -> None:
    try:
        write_atomically(path, data, durable=True)
    except OSError as error:
        raise InputError(f"cannot write '{path}': {error.strerror}.") from None
