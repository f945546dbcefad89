"""Checked calls to the CUDA driver, in one device's primary context, which PyTorch uses too."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from typing import Any

from delegate_sdk import DelegateError

INSTALL = "install the extra delegate-cuda-dq[cuda]"
EVENT_DISABLE_TIMING = 2
STREAM_NON_BLOCKING = 1
_ATTRIBUTES = [
    f"CU_DEVICE_ATTRIBUTE_{name}"
    for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MEMORY_POOLS_SUPPORTED")
]
_SPAWN = "CUDA does not survive a fork, so start processes with the 'spawn' method"
_RESTART = "CUDA is unusable until the process restarts"
_ADVICE = {
    "CUDA_ERROR_NO_DEVICE": "there is no NVIDIA GPU, or CUDA_VISIBLE_DEVICES hides it",
    "CUDA_ERROR_INVALID_DEVICE": "there is no GPU of that number",
    "CUDA_ERROR_STUB_LIBRARY": "libcuda is the toolkit's stub; install the NVIDIA driver",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "the driver's library and kernel module differ; reinstall it, or reboot",
    "CUDA_ERROR_NOT_INITIALIZED": f"if this process was forked: {_SPAWN}",
    "CUDA_ERROR_OUT_OF_MEMORY": "drop earlier results, or dequantize fewer rows at once",
    "CUDA_ERROR_INVALID_HANDLE": "the stream must be alive, and belong to this GPU",
    **dict.fromkeys(
        ("CUDA_ERROR_NO_BINARY_FOR_GPU", "CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "CUDA_ERROR_INVALID_IMAGE"),
        "the driver is older than NVRTC; upgrade the driver",
    ),
    **dict.fromkeys(("CUDA_ERROR_ILLEGAL_ADDRESS", "CUDA_ERROR_MISALIGNED_ADDRESS"), _RESTART),
}


class CudaError(DelegateError):
    """There is no usable GPU, or a call to its driver failed."""


def bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise CudaError(f"the package cuda-bindings is missing ({error}); {INSTALL}") from None


class Driver:
    def __init__(self, ordinal: int) -> None:
        self.ordinal, self._process, self._api = ordinal, os.getpid(), bindings("driver")
        try:
            self.call("cuInit", 0)
        except RuntimeError as error:  # with no library, the bindings raise in place of returning a status
            raise CudaError("the NVIDIA driver (libcuda) is missing; install it, on a machine with a GPU") from error
        self._device = self.call("cuDeviceGet", ordinal)
        major, minor, has_pools = (
            self.call("cuDeviceGetAttribute", getattr(self._api.CUdevice_attribute, name), self._device)
            for name in _ATTRIBUTES
        )
        self.architecture: int = 10 * major + minor
        self._context = self.call("cuDevicePrimaryCtxRetain", self._device)
        self._streams: list[Any] = []  # one for allocating and one for freeing, so that neither waits for the other
        try:
            with self.current():
                for _ in range(2 if has_pools else 0):
                    self._streams.append(self.call("cuStreamCreate", STREAM_NON_BLOCKING))
        except BaseException:
            self.close()
            raise

    def call(self, name: str, *arguments: Any) -> Any:
        """The function's result, if it has one."""
        if os.getpid() != self._process:
            raise CudaError(f"this process was forked from one that had opened the GPU; {_SPAWN}, or use device='cpu'")
        status, *results = getattr(self._api, name)(*arguments)
        if status.name != "CUDA_SUCCESS":
            advice = f": {_ADVICE[status.name]}" if status.name in _ADVICE else ""
            raise CudaError(f"{name} failed on GPU {self.ordinal} with {status.name}{advice}")
        return results[0] if results else None

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes our context the thread's, and then gives the thread its own back."""
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            with contextlib.suppress(CudaError):  # after a fault, the first error is the one to see
                self.call("cuCtxPopCurrent")

    def allocate(self, nbytes: int) -> int:
        """Memory for `free`. A stream may use it once it has waited for `mark_allocated`'s event."""
        if not self._streams:
            return int(self.call("cuMemAlloc", nbytes))
        return int(self.call("cuMemAllocAsync", nbytes, self._streams[0]))

    def mark_allocated(self, event: Any) -> None:
        if self._streams:
            self.call("cuEventRecord", event, self._streams[0])

    def free(self, address: int, event: Any) -> None:
        """Queues the freeing behind all work so far, since a consumer may be reading on a stream unknown to us.

        Nothing else waits for that work, unless the GPU lacks memory pools. `event` is overwritten.
        """
        if self._streams:
            with contextlib.suppress(CudaError), self.current():
                self.call("cuCtxRecordEvent", self._context, event)
                self.call("cuStreamWaitEvent", self._streams[1], event, 0)
                self.call("cuMemFreeAsync", address, self._streams[1])
                return
        self.release("cuMemFree", address, wait=True)

    def release(self, name: str, handle: Any, *, wait: bool = False) -> None:
        """Frees something; with `wait`, once no stream can be using it. A broken or inherited context is left be."""
        with contextlib.suppress(CudaError), self.current():
            if wait:
                self.call("cuCtxSynchronize")
            self.call(name, handle)

    def close(self) -> None:
        while self._streams:
            self.release("cuStreamDestroy", self._streams.pop(), wait=True)
        with contextlib.suppress(CudaError):
            self.call("cuDevicePrimaryCtxRelease", self._device)
