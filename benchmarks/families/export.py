"""A case's two ONNX files, exported once and cached. The frameworks are imported only for that."""

import importlib
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from benchmarks import sources
from benchmarks.families.cases import CASES, Case

_OPSET = 17
_CALIBRATION_BATCH = 4


def exported(name: str) -> dict[str, Path]:
    """The file of each form. They hold the same graph, and differ in the sizes of its inputs."""
    path = sources.cached(f"family-{name}", partial(_write, CASES[name]))
    return {"fixed": path.with_name("fixed.onnx"), "open": path}


def _write(case: Case, path: Path) -> None:
    networks = importlib.import_module(f"benchmarks.families.networks.{case.family}")
    with warnings.catch_warnings(action="ignore"):
        export = _from_keras if case.exporter == "keras" else _from_torch
        export(case, getattr(networks, case.name), path)
    fix_sizes(path, case.feeds(), path.with_name("fixed.onnx"))


def fix_sizes(source: Path, feeds: sources.Feeds, path: Path) -> None:
    """In the file, so that ONNX Runtime too can fold whatever depends only on sizes."""
    model = onnx.load(source, load_external_data=False)
    for given in model.graph.input:
        axes = given.type.tensor_type.shape.dim
        for axis, extent in zip(axes, feeds[given.name].shape, strict=True):
            axis.dim_value = extent
    onnx.save(model, path)


def _from_torch(case: Case, build: Any, path: Path) -> None:
    import torch

    from benchmarks.families.networks.layers import seed_weights

    def tensors(feeds: sources.Feeds) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.from_numpy, feeds.values()))

    torch.manual_seed(0)
    module = build().eval()
    seed_weights(module, tensors(case.feeds(1, batch=_CALIBRATION_BATCH)))
    # An exporter takes an axis of size one to be fixed.
    larger = {name: max(size, 2) for name, size in {"batch": 1, **case.sizes}.items()}
    example = tensors(case.feeds(**larger))
    axes = {
        name: {k: extent for k, extent in enumerate(x.shape) if isinstance(extent, str)}
        for name, x in case.inputs.items()
    }
    if case.exporter == "dynamo":
        shapes = torch.export.ShapesCollection()
        for tensor, open_axes in zip(example, axes.values(), strict=True):
            shapes[tensor] = open_axes
        settings = {"dynamic_shapes": shapes.dynamic_shapes(module, example)}
    else:
        settings = {"dynamo": False, "dynamic_axes": axes, "opset_version": _OPSET}
    with torch.no_grad():
        torch.onnx.export(module, example, path, input_names=list(axes), verbose=False, **settings)


def _from_keras(case: Case, build: Any, path: Path) -> None:
    import keras

    from benchmarks.keras_networks import calibrate

    keras.utils.set_random_seed(0)
    ((name, example),) = case.feeds(1, batch=_CALIBRATION_BATCH).items()
    shape = [None if isinstance(extent, str) else extent for extent in case.inputs[name].shape]
    dtype = example.dtype.name
    given = keras.Input(batch_shape=shape, dtype=dtype, name=name)
    model = keras.Model(given, build(given))
    # With half of its units cut off by each ReLU, a deep seeded network amplifies rounding errors.
    calibrate(model, example, shift=0.5)
    signature = [keras.InputSpec(dtype, shape, name=name)]
    model.export(path, "onnx", verbose=False, input_signature=signature, opset_version=_OPSET)
