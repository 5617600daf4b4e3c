"""Open a .keras file, unless that would run code from it."""

import json
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from graphkiln.errors import FormatError, UnsupportedError
from graphkiln.frontends.tensorflow.reading.files import read_part
from graphkiln.frontends.tensorflow.tracing.objects import required

# Keras' safe mode covers these, but a process can turn that off, and older releases miss some.
_CODE = {
    "__lambda__": "a Lambda layer with Python bytecode",
    "TorchModuleWrapper": "a pickled PyTorch module",
    "TFSMLayer": "a layer that loads another model from a path",
}
# Keras finds a function by its public name, which could be that of a download or a setting.
_NUMERICAL = {
    "activations",
    "ops",
    "initializers",
    "regularizers",
    "constraints",
    "losses",
    "metrics",
}


def _hazards(config: Any) -> Iterator[str]:
    stack = [config]
    while stack:
        item = stack.pop()
        if isinstance(item, list):
            stack += item
        elif isinstance(item, dict):
            stack += item.values()
            kind, path = str(item.get("class_name")), str(item.get("module")).split(".")
            if kind in _CODE:
                yield _CODE[kind]
            elif kind == "function" and path[0] == "keras" and _NUMERICAL.isdisjoint(path):
                yield f"a call of {'.'.join(path)}.{item.get('config')}"


def load_keras_file(path: Path) -> Any:
    read_part(path, length=0)
    try:
        with zipfile.ZipFile(path) as archive:
            config = json.loads(archive.read("config.json"))
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, RecursionError, EOFError):
        raise FormatError(
            f"'{path}' is cut short, damaged or not a Keras model. Download or save it again"
        ) from None
    if hazard := next(_hazards(config), None):
        raise UnsupportedError(
            f"'{path}' holds {hazard}, so opening it could run any code. If you trust it, open it "
            "with keras.saving.load_model(path, safe_mode=False) and pass the model"
        )
    required("tensorflow", f"'{path}'")
    keras = required("keras", f"'{path}'")
    try:
        return keras.saving.load_model(path.absolute(), compile=False, safe_mode=True)
    # Keras and the HDF5 library raise errors of every kind.
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ or cause.__context__:
            cause = cause.__cause__ or cause.__context__ or cause
        reason = " ".join(str(cause).split("Full object config")[0].split())
        kind = UnsupportedError if isinstance(error, TypeError) else FormatError
        raise kind(
            f"Keras cannot open '{path}': {reason:.400}\nIf it has custom layers, open it with "
            "keras.saving.load_model and pass the model"
        ) from error
