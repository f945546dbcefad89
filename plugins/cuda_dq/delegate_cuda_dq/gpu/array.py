"""A result in GPU memory."""

import contextlib
import math
import weakref
from typing import Any

import numpy as np

from delegate_cuda_dq import _native
from delegate_cuda_dq.gpu.driver import EVENT_DISABLE_TIMING, Driver
from delegate_sdk.ir import Array, DType

_DLPACK_HOST, _DLPACK_CUDA, _DLPACK_FLOAT, _DLPACK_BFLOAT = (1, 0), 2, 2, 4
_LEGACY_STREAM = 1  # DLPack's numbers for the two default streams are also CUDA's handles for them
_NO_STREAM = -1


class DeviceArray:  # private constructor
    """A C-contiguous array on a GPU. `torch.from_dlpack(array)` shares its memory, and `numpy()` copies it.

    The memory is freed when the array and all tensors made from it are gone, and the GPU has done the work
    that was queued by then.
    """

    def __init__(self, driver: Driver, shape: tuple[int, ...], dtype: DType) -> None:
        self.shape, self.dtype, self._driver, self._address = shape, dtype, driver, 0
        with driver.current():
            self._ready = driver.call("cuEventCreate", EVENT_DISABLE_TIMING)
            owned = contextlib.ExitStack()
            weakref.finalize(self, owned.close).atexit = False
            owned.callback(driver.release, "cuEventDestroy", self._ready)
            if nbytes := self._nbytes:
                self._address = driver.allocate(nbytes)
                owned.callback(driver.free, self._address, self._ready)
                driver.mark_allocated(self._ready)

    @property
    def _nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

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

    def _copy_on(self, stream: int) -> "DeviceArray":
        twin, call = DeviceArray(self._driver, self.shape, self.dtype), self._driver.call
        with self._driver.current():
            for array in (self, twin):
                call("cuStreamWaitEvent", stream, array._ready, 0)
            if self._nbytes:
                call("cuMemcpyDtoDAsync", twin._address, self._address, self._nbytes, stream)
            call("cuEventRecord", twin._ready, stream)
        return twin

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
        device = own = self.__dlpack_device__()
        if dl_device is not None and (device := (int(dl_device[0]), int(dl_device[1]))) not in (own, _DLPACK_HOST):
            raise BufferError(
                f"a DeviceArray goes to its own GPU or the CPU, not to {device}; move the tensor afterwards"
            )
        if device != own and copy is False:
            raise BufferError("a DeviceArray reaches the CPU only as a copy; leave out copy=False")
        if stream is not None and (not isinstance(stream, int) or stream == 0 or stream < -1):
            raise ValueError(f"{stream!r} is not a DLPack stream; the default stream is 1")
        if device == own:
            shared = self._on(stream or _LEGACY_STREAM, bool(copy))
            memory: tuple[object, int] = shared, shared._address
        else:
            memory = (host := self.numpy()), host.ctypes.data
        kind = _DLPACK_FLOAT if self.dtype in (np.float32, np.float16) else _DLPACK_BFLOAT
        versioned = max_version is not None and max_version[0] >= 1
        bits, copied = 8 * self.dtype.itemsize, memory[0] is not self
        return _native.dlpack_capsule(*memory, *device, kind, bits, self.shape, versioned, copied)

    def _on(self, stream: int, copy: bool) -> "DeviceArray":
        """This array or a copy, which `stream` may read from now on."""
        with self._driver.current():
            if copy:
                twin = self._copy_on(_LEGACY_STREAM if stream == _NO_STREAM else stream)
                if stream == _NO_STREAM:  # the consumer cannot wait for a copy whose stream it does not know
                    self._driver.call("cuEventSynchronize", twin._ready)
                return twin
            if stream != _NO_STREAM:
                self._driver.call("cuStreamWaitEvent", stream, self._ready, 0)
        return self

    def __array__(self, *args: Any, **kwargs: Any) -> Array:
        raise TypeError("a DeviceArray is on the GPU; call its numpy() for a copy on the host")

    def __reduce__(self) -> Any:
        raise TypeError("a DeviceArray cannot be copied or pickled; call its numpy() first")

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)} on cuda:{self._driver.ordinal}>"
