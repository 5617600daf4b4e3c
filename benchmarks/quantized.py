"""8-bit models, made as the manual of ONNX Runtime's quantiser recommends."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

_CALIBRATION_INPUTS = 16
_STATIC = {
    "qdq": {"quant_format": QuantFormat.QDQ},
    # ONNX Runtime's operator form is slow on x86-64 with signed activations.
    "qlinear": {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8},
}


class _Calibration(quantization.CalibrationDataReader):
    """Inputs drawn like the benchmark's own, from another seed."""

    def __init__(self, example: dict[str, np.ndarray]) -> None:
        rng = np.random.default_rng(1)
        self._feeds: Iterator[dict[str, np.ndarray]] = (
            {name: rng.standard_normal(x.shape, np.float32) for name, x in example.items()}
            for _ in range(_CALIBRATION_INPUTS)
        )

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def quantize(form: str, source: Path, example: dict[str, np.ndarray], path: Path) -> None:
    """`form` is "dynamic", or one of the static "qdq" and "qlinear"."""
    with tempfile.TemporaryDirectory() as scratch:
        prepared = Path(scratch, "prepared.onnx")
        quantization.quant_pre_process(source, prepared, auto_merge=True)
        if form == "dynamic":
            quantization.quantize_dynamic(prepared, path)
        else:
            calibration = _Calibration(example)
            quantization.quantize_static(
                prepared, path, calibration, per_channel=True, **_STATIC[form]
            )
