"""Tensors in device memory, taken from other libraries and given to them without a copy."""

import ctypes
import math
import weakref
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from graphkiln.errors import InputError
from graphkiln.runtime.cuda.resources import Holdings
from graphkiln.runtime.feeds import Shape

_CUDA, _CUDA_MANAGED = 2, 13
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
_TYPE_KINDS = {code: kind for kind, code in _TYPE_CODES.items()}


class _Tensor(ctypes.Structure):
    """DLTensor, with which the DLManagedTensor in a capsule begins."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: Any) -> _Tensor:
    return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))


@dataclass(frozen=True)
class View:
    """A dense tensor in device memory, which is valid while `owner` lives."""

    address: int
    shape: Shape
    dtype_name: str
    owner: Any


def is_on_device(value: Any) -> bool:
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return False
    try:
        return value.__dlpack_device__()[0] in (_CUDA, _CUDA_MANAGED)
    except (BufferError, RuntimeError, TypeError, ValueError):
        # Converting it on the host then says what is wrong with it.
        return False


def borrow(value: Any, subject: str, ordinal: int, stream: int) -> View:
    """The producer makes `stream` wait until the tensor is ready.

    The capsule is kept unconsumed, so that dropping it calls the producer's deleter.
    """
    if (found := value.__dlpack_device__()[1]) != ordinal:
        raise InputError(f"{subject} is on GPU {found}, but the model is on GPU {ordinal}.")
    try:
        capsule = value.__dlpack__(stream=stream)
        tensor = _tensor_in(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{subject}, of type {type(value).__name__}, cannot be read through DLPack: {error}"
        ) from error
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides and 0 not in shape:
        dense = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        axes = zip(shape, tensor.strides[: tensor.ndim], dense, strict=True)
        if any(stride != wanted and extent > 1 for extent, stride, wanted in axes):
            raise InputError(
                f"{subject} is a strided tensor on the GPU, which is read where it lies. "
                "Make it contiguous."
            )
    kind = _TYPE_KINDS.get(tensor.code, f"DLPack's type {tensor.code} of bits ")
    name = kind if kind == "bool" else f"{kind}{tensor.bits}"
    return View(tensor.data + tensor.byte_offset, shape, name, capsule)


class DeviceArray:
    """An output in device memory. `from_dlpack` of PyTorch, CuPy or JAX takes it without a copy."""

    def __init__(self, holdings: Holdings, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype
        self._holdings = holdings
        self._address = holdings.pool.take(math.prod(shape) * dtype.itemsize)
        weakref.finalize(self, holdings.pool.returned.append, self._address).atexit = False

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._holdings.context.device.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The run that made the array has finished, so no stream has to wait for it."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this array can only be shared, on its own GPU. Copy it after that.")
        if (code := _TYPE_CODES.get(self.dtype.name.rstrip("0123456789"))) is None:
            raise BufferError(f"{self.dtype} cannot be passed through DLPack.")
        # NumPy never reads the memory. Its capsule has a deleter in C, which any thread may call
        # at any time, as one written with ctypes could not be.
        layout = {"shape": self.shape, "typestr": f"<u{self.dtype.itemsize}", "version": 3}
        interface = layout | {"data": (self._address, False)}
        capsule = np.asarray(
            SimpleNamespace(__array_interface__=interface, owner=self)
        ).__dlpack__()
        tensor = _tensor_in(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code = code
        return capsule

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("an array on the GPU cannot be read without a copy.")
        array, context = np.empty(self.shape, self.dtype), self._holdings.context
        if array.nbytes:
            with context:
                context.driver.cuMemcpyDtoH(array.ctypes.data, self._address, array.nbytes)
        return array.astype(dtype or self.dtype, copy=False)

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on GPU {self.__dlpack_device__()[1]}>"

    def _view(self) -> View:
        return View(self._address, self.shape, self.dtype.name, self)
