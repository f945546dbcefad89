"""The C runtime through ctypes, to check it and a backend's library as a C program would meet them."""

import ctypes as c
import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from delegate_sdk.errors import DelegateError
from delegate_sdk.ir import Array, DType
from delegate_sdk.ir.dtypes import DTYPES
from delegate_sdk.runtime.c_files import LIBRARY

_KINDS = "iuf.Vcb"  # numpy's, by DLPack's type code
_DTYPES = (*DTYPES.values(), np.dtype(np.complex64), np.dtype(np.complex128))
DTYPES_BY_CODE = {(_KINDS.index(dtype.kind), 8 * dtype.itemsize): dtype for dtype in _DTYPES}
FilePath = str | os.PathLike[str]


class CError(DelegateError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Tensor(c.Structure):
    _fields_ = (
        *(("data", c.c_void_p), ("device", c.c_int32 * 2), ("ndim", c.c_int32)),
        *(("code", c.c_uint8), ("bits", c.c_uint8), ("lanes", c.c_uint16)),
        *(("shape", c.POINTER(c.c_int64)), ("strides", c.POINTER(c.c_int64)), ("byte_offset", c.c_uint64)),
    )

    @classmethod
    def of(cls, array: Array) -> Self:
        """It shares the array's memory, and does not keep that alive."""
        shape, strides = ((c.c_int64 * array.ndim)(*sizes) for sizes in (array.shape, array.strides))
        strides[:] = [step // array.itemsize for step in array.strides]
        return cls(
            array.ctypes.data, (1, 0), array.ndim, _KINDS.index(array.dtype.kind), 8 * array.itemsize, 1, shape, strides
        )

    @property
    def type(self) -> tuple[DType, tuple[int, ...]]:
        return DTYPES_BY_CODE[self.code, self.bits], tuple(self.shape[: self.ndim])

    def copy(self) -> Array:
        array = np.empty(self.type[1], self.type[0])
        c.memmove(array.ctypes.data, self.data, array.nbytes)
        return array


class Options(c.Structure):
    """The start of dlg_options; its size says that the rest is absent."""

    _fields_ = (
        *(("size", c.c_size_t), ("threads", c.c_int), ("skip_weight_check", c.c_int)),
        *((name, c.c_uint64) for name in ("max_nodes", "max_rank", "max_nesting", "max_arena_bytes", "max_iterations")),
    )


@functools.cache
def library() -> Any:
    loaded = c.CDLL(str(LIBRARY))
    loaded.dlg_error.restype = loaded.dlg_model_method_name.restype = c.c_char_p
    return loaded


def call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise CError(status, library().dlg_error().decode(errors="replace"))


def tensors(arrays: Sequence[Array]) -> tuple[Any, c.c_size_t]:
    return (Tensor * len(arrays))(*map(Tensor.of, arrays)), c.c_size_t(len(arrays))


class CSession:
    def __init__(self, path: FilePath, backends: Iterable[FilePath], **options: int) -> None:
        self.runtime, self.model, self.session = c.c_void_p(), c.c_void_p(), c.c_void_p()
        try:
            call("dlg_runtime_create", c.byref(Options(c.sizeof(Options), **options)), c.byref(self.runtime))
            for backend in backends:
                call("dlg_runtime_load_backend", self.runtime, os.fsencode(os.path.abspath(backend)))
            call("dlg_model_open", self.runtime, os.fsencode(path), c.byref(self.model))
            call("dlg_session_create", self.model, c.byref(self.session))
        except BaseException:
            self.__exit__()
            raise

    def run(self, *inputs: Array, method: str | None = None) -> list[Array]:
        outputs, count = c.POINTER(Tensor)(), c.c_size_t()
        call("dlg_run", self.session, method and method.encode(), *tensors(inputs), c.byref(outputs), c.byref(count))
        return [outputs[index].copy() for index in range(count.value)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for kind in ("session", "model", "runtime"):
            getattr(library(), f"dlg_{kind}_free")(getattr(self, kind))
            setattr(self, kind, c.c_void_p())
