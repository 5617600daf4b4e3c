"""Tell TensorFlow's files apart, and read its protocol buffers in either encoding."""

import codecs
import re
from contextlib import suppress
from pathlib import Path

from google.protobuf import text_format  # type: ignore[import-untyped, unused-ignore]
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from graphkiln.errors import FormatError, UnsupportedError
from graphkiln.frontends.common.downloads import refuse_failed_download
from graphkiln.frontends.tensorflow.reading.messages import CLASSES, Message

_HEAD_BYTES = 4096
_TEXT = re.compile(
    rb"(?:\s|#[^\n]*\n)*(node|library|versions|meta_graphs|saved_model_schema_version) ?[:{<]"
)
# A GraphDef begins with a node. A SavedModel begins with the number 1, where ONNX has its version.
_GRAPH, _SAVED_MODEL, _ONNX = b"\n", b"\x08\x01\x12", b"\x08"
_HDF5 = b"\x89HDF"

_CHECKPOINT = (
    "a TensorFlow checkpoint, which holds variables but no model to run. Restore it in TensorFlow, "
    "and export a SavedModel (tf.saved_model.save) or a frozen graph"
)
_LITE = (
    "a TensorFlow Lite model, which graphkiln does not read. Compile the SavedModel or the Keras "
    "model that it was converted from, or convert it to ONNX with tf2onnx"
)
_WEIGHTS = (
    "a file of Keras weights without a model. Build the model, call its load_weights, and pass it "
    "to graphkiln.compile"
)
_OLD_KERAS = (
    "in Keras' older HDF5 format. If you trust it, open it with keras.saving.load_model, then pass "
    "the model to graphkiln.compile or save it as a .keras file"
)


def head(path: Path) -> bytes:
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_HEAD_BYTES).removeprefix(codecs.BOM_UTF8)
    return b""


def saved_model_file(path: Path) -> Path | None:
    """The message of the SavedModel that a folder is, or that a file belongs to."""
    start = head(path)
    match = _TEXT.match(start)
    is_text = match is not None and match[1] in (b"meta_graphs", b"saved_model_schema_version")
    if is_text or (path.suffix.lower() == ".pb" and start.startswith(_SAVED_MODEL)):
        return path
    files = (path / "saved_model.pb", path / "saved_model.pbtxt")
    return next((x for x in files if x.is_file()), None)


def is_graph(path: Path) -> bool:
    start = head(path)
    is_named_so = path.suffix.lower() in (".pb", ".pbtxt", ".graphdef") and not start.startswith(
        _ONNX
    )
    return bool(start and (is_named_so or _TEXT.match(start)))


def other_format(path: Path) -> UnsupportedError | None:
    """The error for a file of TensorFlow's that is not a model which can be compiled."""
    start, kind = head(path), None
    if start[4:8] == b"TFL3" or (start and path.suffix.lower() == ".tflite"):
        kind = _LITE
    elif start.startswith(_HDF5) or (start and path.suffix.lower() in (".h5", ".hdf5")):
        kind = _WEIGHTS if path.name.lower().endswith(".weights.h5") else _OLD_KERAS
    elif path.is_dir():
        kind = _CHECKPOINT if any(path.glob("*.data-*-of-*")) else None
    elif not path.exists():
        kind = _CHECKPOINT if Path(f"{path}.index").is_file() else None
    elif (
        re.search(r"\.(index|meta|data-\d+-of-\d+)$", path.name)
        or start.startswith(b"model_checkpoint")
        or (path.suffix.lower() == ".ckpt" and not start.startswith((b"PK", b"\x80")))
    ):
        kind = _CHECKPOINT
    return UnsupportedError(f"'{path}' is {kind}") if kind else None


def read_part(path: Path, start: int = 0, length: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            refuse_failed_download(file.read(_HEAD_BYTES), f"'{path}'")
            file.seek(start)
            return file.read(length)
    except FileNotFoundError:
        raise FormatError(f"'{path}' does not exist. Check the path") from None
    except OSError as error:
        raise FormatError(f"'{path}' cannot be read: {error.strerror}") from None


def is_binary(path: Path) -> bool:
    """By its content, since `tf.io.write_graph` writes text whatever the file's name."""
    start = head(path)
    return start.startswith((_GRAPH, _SAVED_MODEL)) and not _TEXT.match(start)


def read_message(path: Path, kind: str) -> Message:
    content, binary = read_part(path), is_binary(path)
    try:
        if binary:
            return CLASSES[kind].FromString(content)
        text = content.decode("utf-8-sig")
        return text_format.Parse(text, CLASSES[kind](), allow_unknown_field=True)
    except (DecodeError, UnicodeDecodeError, text_format.ParseError) as error:
        found = f"its {len(content)} bytes do not parse" if binary else f"{error!s:.120}"
        raise FormatError(
            f"'{path}' is cut short, damaged or not a TensorFlow model: {found}. "
            "Download or export it again"
        ) from None
