"""Turn ONNX's stored tensors into arrays. External data is mapped, not read."""

import math
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from graphkiln.errors import FormatError, UnsupportedError
from graphkiln.frontends.onnx.arguments import any_dtype_of
from graphkiln.frontends.onnx.files import refuse_stand_in
from graphkiln.ir import limits
from graphkiln.ir.dtypes import DType
from graphkiln.ops.small_types import bit_count

Array: TypeAlias = np.ndarray[Any, Any]


class WeightReader:
    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._mapped: dict[str, Array] = {}

    def read(self, tensor: TensorProto | SparseTensorProto) -> Array:
        stored = tensor.values if isinstance(tensor, SparseTensorProto) else tensor
        try:
            dtype = any_dtype_of(stored.data_type)
            if min(tensor.dims, default=0) < 0:
                raise ValueError(f"its shape is {tuple(tensor.dims)}")
            if isinstance(tensor, SparseTensorProto):
                return self._dense(tensor, dtype)
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external(tensor, dtype)
            return numpy_helper.to_array(tensor)
        except (ValueError, IndexError) as error:
            raise FormatError(f"the tensor '{stored.name}' is damaged: {error}") from None
        except (FormatError, UnsupportedError) as error:
            raise type(error)(f"tensor '{stored.name}': {error}") from None

    def _dense(self, tensor: SparseTensorProto, dtype: DType) -> Array:
        what = "elements of a sparse tensor"
        limits.require_within(math.prod(tensor.dims), limits.MOST_IMPLIED_ELEMENTS, what)
        values, indices = self.read(tensor.values), self.read(tensor.indices)
        dense = np.zeros(tuple(tensor.dims), dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return dense

    def _external(self, tensor: TensorProto, dtype: DType) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset", 0))
        length = (math.prod(tensor.dims) * bit_count(dtype) + 7) // 8
        if offset < 0 or int(entries.get("length", length)) < length:
            raise ValueError(f"it needs {length} bytes, but its external data is {entries}")
        if location not in self._mapped:
            self._mapped[location] = self._map(location)
        content = self._mapped[location]
        if offset + length > content.size:
            raise FormatError(
                f"the external data file '{location}' is cut short: it has {content.size} bytes, "
                f"but at least {offset + length} are needed. Download it again"
            )
        own = content[offset : offset + length]
        if bit_count(dtype) < 8:
            return numpy_helper.to_array(
                TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=own.tobytes())
            )
        return own.view(dtype).reshape(tuple(tensor.dims))

    def _map(self, location: str) -> Array:
        path = self._locate(location)
        try:
            if path.stat().st_size == 0:
                return np.zeros(0, np.uint8)
            content = np.asarray(np.memmap(path, np.uint8, "r"))
        except OSError as error:
            raise FormatError(f"'{path}' cannot be read: {error.strerror}") from None
        refuse_stand_in(content[:256].tobytes(), f"the external data file '{location}'")
        return content

    def _locate(self, location: str) -> Path:
        if self._model_path is None:
            raise FormatError(
                f"its external data is in '{location}', but a model in memory has no folder to "
                "look in. Pass the model's path instead"
            )
        folder = self._model_path.parent
        path = (folder / location).resolve()
        plain = not Path(location).is_absolute() and ".." not in Path(location).parts
        # In a download cache, the model and its data are both links into one store of files.
        beside_model = path.parent == self._model_path.resolve().parent
        if not (plain and (beside_model or path.is_relative_to(folder.resolve()))):
            raise FormatError(
                f"the external data file '{location}' lies outside the model's folder, and is "
                "not read. Keep the data in that folder"
            )
        if not path.is_file():
            raise FormatError(
                f"the external data file '{location}' is missing. Put it beside the model, "
                f"at '{folder / location}'"
            )
        return path
