"""The cases: which model, at which sizes, on which inputs.

`prepare("resnet50")` exports the model if it is not cached yet, and returns its path, the shapes
to fix and seeded inputs.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import platformdirs

Feeds = dict[str, np.ndarray]
Shapes = dict[str, tuple[int | str, ...]]

MINILM = "Xenova/all-MiniLM-L6-v2"


def _floats(name: str, shape: tuple[int, ...], batch: int) -> Feeds:
    return {name: np.random.default_rng(0).standard_normal((batch, *shape), dtype=np.float32)}


def _tokens(length: int, batch: int, *, with_types: bool = False) -> Feeds:
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length), dtype=np.int64)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return feeds | {"token_type_ids": np.zeros_like(ids)} if with_types else feeds


@dataclass(frozen=True)
class Case:
    """`model` names a builder in `benchmarks.models`; None is the published MiniLM file.

    A case with a `quantization` is that form of the float32 case which `model` names.
    """

    name: str
    model: str | None
    feeds: Callable[[int], Feeds]
    in_suite: bool = True
    can_open_axes: bool = False
    quantization: str | None = None


_image = partial(_floats, "pixel_values", (3, 224, 224))
_sentence = partial(_tokens, 128, with_types=True)

CASES = {
    case.name: case
    for case in (
        Case("resnet50", "resnet50", _image),
        Case("mobilenetv2", "mobilenetv2", _image),
        Case("minilm128", None, _sentence, can_open_axes=True),
        Case("minilm16", None, partial(_tokens, 16, with_types=True), can_open_axes=True),
        Case("distilbert", "distilbert", partial(_tokens, 128), can_open_axes=True),
        Case("vit", "vit", _image),
        Case("distilgpt2", "distilgpt2", partial(_tokens, 64)),
        Case("whisper", "whisper", partial(_floats, "input_features", (80, 3000))),
        Case("towers", "towers", partial(_floats, "features", (32, 64)), in_suite=False),
        Case("unet", "unet", partial(_floats, "pixel_values", (3, 128, 128)), in_suite=False),
        Case("densenet", "densenet", _image, in_suite=False),
        Case("one_operator", "one_operator", partial(_floats, "x", (16,)), in_suite=False),
        Case("minilm_int8", "minilm128", _sentence, in_suite=False, quantization="dynamic"),
        Case("resnet50_int8", "resnet50", _image, in_suite=False, quantization="qdq"),
        Case("resnet50_qlinear", "resnet50", _image, in_suite=False, quantization="qlinear"),
    )
}
SUITE = tuple(name for name, case in CASES.items() if case.in_suite)


@dataclass(frozen=True)
class Workload:
    """An ONNX file, the `shapes` to compile it with, and the inputs to run it on.

    `original` is the float32 file from which a quantised one was made.
    """

    case: Case
    path: Path
    shapes: Shapes
    feeds: Feeds
    original: Path | None = None


def _cached(name: str, write: Callable[[Path], None]) -> Path:
    cache = platformdirs.user_cache_path("graphkiln-benchmarks", ensure_exists=True)
    if not (cache / name).exists():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            unfinished = Path(scratch, name)
            unfinished.mkdir()
            write(unfinished / "model.onnx")
            unfinished.rename(cache / name)
    return cache / name / "model.onnx"


def prepare(name: str, batch: int = 1, *, open_axes: bool = False) -> Workload:
    """Fetch or export a case. `open_axes` leaves batch and length open where the case can."""
    case = CASES[name]
    feeds = case.feeds(batch)
    open_axes = open_axes and case.can_open_axes
    shapes: Shapes = {
        input_name: ("batch", "sequence") if open_axes else array.shape
        for input_name, array in feeds.items()
    }
    if case.model is None:
        from huggingface_hub import hf_hub_download

        return Workload(case, Path(hf_hub_download(MINILM, "onnx/model.onnx")), shapes, feeds)

    folder = f"{name}-open" if open_axes else f"{name}-batch{batch}"
    if case.quantization:
        from benchmarks.quantized import quantize

        original = prepare(case.model, batch).path
        path = _cached(folder, partial(quantize, case.quantization, original, feeds))
        return Workload(case, path, shapes, feeds, original)

    def export(path: Path) -> None:
        from benchmarks import models

        # The exporter takes an axis of size one to be fixed.
        example = case.feeds(2) if open_axes else feeds
        models.export(case.model, example, path, open_axes=open_axes)

    return Workload(case, _cached(folder, export), shapes, feeds)
