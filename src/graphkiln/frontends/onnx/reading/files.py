"""Read an ONNX file, and say what it is when it is something else."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import ModelProto

from graphkiln.errors import FormatError, UnsupportedError
from graphkiln.frontends.common.downloads import refuse_failed_download
from graphkiln.frontends.onnx.reading.encodings import (
    HEAD_BYTES,
    is_protobuf_text,
    other_format,
    parse_text,
)

_OTHER_FORMATS = {
    ".pt2": "an exported PyTorch program",
    ".pt": "a PyTorch checkpoint",
    ".pth": "a PyTorch checkpoint",
    ".safetensors": "a file of weights without a graph",
}


@dataclass(frozen=True)
class LocatedModel:
    """A model in memory, with the path beside which its external data lies."""

    model: ModelProto
    path: Path | None
    is_private: bool = False


def read_model(path: Path) -> ModelProto:
    """External data is left where it is."""
    if "\0" in str(path):
        raise FormatError(f"{str(path)!r:.60} is no path. Pass a model's contents as bytes")
    if path.is_dir():
        patterns = ("*.onnx", "*.pt2", "*.keras", "*.pb", "*/saved_model.pb")
        inside = next((f", such as '{x}'" for y in patterns for x in sorted(path.glob(y))), "")
        raise FormatError(f"'{path}' is a folder. Give the path of a model{inside}")
    try:
        return parse_model(path.read_bytes(), f"'{path}'")
    except FileNotFoundError:
        raise FormatError(f"'{path}' does not exist. Check the path") from None
    except OSError as error:
        raise FormatError(f"'{path}' cannot be read: {error.strerror}") from None
    except FormatError:
        suffix = path.suffix.lower()
        if suffix == ".kiln":
            raise FormatError(f"'{path}' is already compiled. Open it with `load`") from None
        if suffix in _OTHER_FORMATS:
            raise _other_format(path, _OTHER_FORMATS[suffix]) from None
        raise


def holds_protobuf_text(path: Path) -> bool:
    """ONNX and TensorFlow both name such files .pbtxt."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return is_protobuf_text(file.read(HEAD_BYTES))
    return False


def _other_format(path: Path, kind: str) -> UnsupportedError:
    return UnsupportedError(
        f"'{path}' seems to be {kind}, which graphkiln cannot read. Export the model to ONNX"
    )


def parse_model(content: bytes, name: str) -> ModelProto:
    if not content:
        raise FormatError(f"{name} is empty. Download or export it again")
    refuse_failed_download(content, name)
    try:
        return _parse_binary(content, name)
    except FormatError:
        if kind := other_format(content):
            raise FormatError(f"{name} is {kind}") from None
        if (model := parse_text(content, name)) is None:
            raise
    require_whole(model, name)
    return model


def _parse_binary(content: bytes, name: str) -> ModelProto:
    try:
        model: ModelProto = ModelProto.FromString(content)
    except DecodeError:
        raise FormatError(
            f"{name} is cut short, damaged or not an ONNX model: its {len(content)} bytes do not "
            "parse. Download or export it again"
        ) from None
    require_whole(model, name)
    return model


def require_whole(model: ModelProto, name: str) -> None:
    """A file that is cut between two fields still parses."""
    if not model.HasField("graph") or not model.opset_import:
        missing = "opset" if model.HasField("graph") else "graph"
        raise FormatError(
            f"{name} is cut short or not an ONNX model: it has no {missing}. "
            "Download or export it again"
        )
