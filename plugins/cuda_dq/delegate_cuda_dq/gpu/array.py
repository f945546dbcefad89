"""A result in GPU memory."""

import math
import weakref
from typing import Any

import numpy as np

from delegate_cuda_dq import _native
from delegate_cuda_dq.gpu.driver import EVENT_DISABLE_TIMING, Driver
from delegate_sdk.ir import Array, DType

_DLPACK_CUDA, _DLPACK_FLOAT, _DLPACK_BFLOAT = 2, 2, 4
_LEGACY_STREAM = 1  # DLPack's numbers for the two default streams are also CUDA's handles for them


class DeviceArray:
    """A C-contiguous array on a GPU. `torch.from_dlpack(array)` shares its memory, and `numpy()` copies it.

    The memory is freed when the array and all tensors made from it are gone; that waits for the GPU.
    """

    def __init__(self, driver: Driver, shape: tuple[int, ...], dtype: DType) -> None:
        self.shape, self.dtype, self._driver, self._address = shape, dtype, driver, 0
        with driver.current():
            self._ready = driver.call("cuEventCreate", EVENT_DISABLE_TIMING)
            weakref.finalize(self, driver.release, "cuEventDestroy", self._ready).atexit = False
            if nbytes := math.prod(shape) * dtype.itemsize:
                self._address = int(driver.call("cuMemAlloc", nbytes))
                # A consumer may have work queued on streams that we know nothing of, hence the wait.
                weakref.finalize(self, driver.release, "cuMemFree", self._address, wait=True).atexit = False

    def numpy(self) -> Array:
        """Waits for the values, and copies them to the host."""
        result = np.empty(self.shape, self.dtype)
        self._copy_to(result)
        return result

    def _copy_to(self, array: Array) -> None:
        with self._driver.current():
            self._driver.call("cuEventSynchronize", self._ready)
            if array.size:
                self._driver.call("cuMemcpyDtoH", array.ctypes.data, self._address, array.nbytes)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._driver.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        # The protocol fixes these exceptions' types.
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a DeviceArray is shared on its own GPU only; copy the tensor, or call numpy()")
        if stream is not None and (not isinstance(stream, int) or stream == 0 or stream < -1):
            raise ValueError(f"{stream!r} is not a DLPack stream; the default stream is 1")
        with self._driver.current():
            if stream != -1:
                self._driver.call("cuStreamWaitEvent", stream or _LEGACY_STREAM, self._ready, 0)
        kind = _DLPACK_FLOAT if self.dtype in (np.float32, np.float16) else _DLPACK_BFLOAT
        versioned = max_version is not None and max_version[0] >= 1
        bits = 8 * self.dtype.itemsize
        return _native.dlpack_capsule(self, self._address, self._driver.ordinal, kind, bits, self.shape, versioned)

    def __array__(self, *args: Any, **kwargs: Any) -> Array:
        raise TypeError("a DeviceArray is on the GPU; call its numpy() for a copy on the host")

    def __reduce__(self) -> Any:
        raise TypeError("a DeviceArray cannot be copied or pickled; call its numpy() first")

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)} on cuda:{self._driver.ordinal}>"
