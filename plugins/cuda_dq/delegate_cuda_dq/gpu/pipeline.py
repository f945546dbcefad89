"""Moves slabs through pinned memory to the kernel. While one is filled, another is copied and a third decoded."""

import contextlib
import ctypes
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from delegate_cuda_dq.gpu.compiler import compile_kernel
from delegate_cuda_dq.gpu.driver import EVENT_DISABLE_TIMING, STREAM_NON_BLOCKING, Driver
from delegate_cuda_dq.gpu.slabs import THREADS, Job, Slab, slabs
from delegate_sdk.hooks import Lock

SLAB_BYTES = 8 << 20
_STAGES = 3


class Stage:
    """Room for one slab, in pinned memory and on the device."""

    def __init__(self, driver: Driver, nbytes: int) -> None:
        self.nbytes = nbytes
        with contextlib.ExitStack() as owned:
            self.host = int(driver.call("cuMemHostAlloc", nbytes, 0))
            owned.callback(driver.release, "cuMemFreeHost", self.host, wait=True)
            self.device = int(driver.call("cuMemAlloc", nbytes))
            owned.callback(driver.release, "cuMemFree", self.device, wait=True)
            self.copied = driver.call("cuEventCreate", EVENT_DISABLE_TIMING)
            owned.callback(driver.release, "cuEventDestroy", self.copied)
            self.decoded = driver.call("cuEventCreate", EVENT_DISABLE_TIMING)
            owned.callback(driver.release, "cuEventDestroy", self.decoded)
            self.close = owned.pop_all().close
        self.memory = np.ctypeslib.as_array((ctypes.c_ubyte * nbytes).from_address(self.host))


class Gpu:
    """One device's kernel, copy stream and stages. Threads take turns to queue their work."""

    def __init__(self, ordinal: int) -> None:
        self.driver = driver = Driver(ordinal)
        self._stages: deque[Stage] = deque()  # the least recently used first
        self._turns = Lock("cuda_dq")
        with contextlib.ExitStack() as owned:
            owned.callback(driver.close)
            image = compile_kernel(driver.architecture)
            with driver.current():
                module = driver.call("cuModuleLoadData", image)
                owned.callback(driver.release, "cuModuleUnload", module, wait=True)
                self._kernel = driver.call("cuModuleGetFunction", module, b"dequantize")
                self._copies = driver.call("cuStreamCreate", STREAM_NON_BLOCKING)
                owned.callback(driver.release, "cuStreamDestroy", self._copies)
            self._owned = owned.pop_all()

    def dequantize(self, jobs: Sequence[Job], stream: int) -> None:
        """Queues the jobs on `stream`. Their sources have been read when this returns."""
        call = self.driver.call
        with self.driver.current(), self._turns:
            for job in jobs:
                call("cuStreamWaitEvent", stream, job.target._ready, 0)  # its memory
            for slab in slabs(jobs, SLAB_BYTES):
                stage = self._free_stage(slab.nbytes)
                try:
                    slab.write(stage.memory)
                    call("cuMemcpyHtoDAsync", stage.device, stage.host, slab.nbytes, self._copies)
                    call("cuEventRecord", stage.copied, self._copies)
                    call("cuStreamWaitEvent", stream, stage.copied, 0)
                    self.launch(slab, stage.device, stream)
                    call("cuEventRecord", stage.decoded, stream)
                except BaseException:
                    stage.close()  # no event tells when its copy ends
                    raise
                self._stages.append(stage)
            for job in jobs:
                call("cuEventRecord", job.target._ready, stream)

    def launch(self, slab: Slab, address: int, stream: Any) -> None:
        arguments = (address, len(slab.pieces)), (ctypes.c_void_p, ctypes.c_ulonglong)
        self.driver.call("cuLaunchKernel", self._kernel, slab.blocks, 1, 1, THREADS, 1, 1, 0, stream, arguments, 0)

    def _free_stage(self, nbytes: int) -> Stage:
        if len(self._stages) == _STAGES:
            self.driver.call("cuEventSynchronize", self._stages[0].decoded)
            stage = self._stages.popleft()
            if stage.nbytes >= nbytes:
                return stage
            stage.close()
        return Stage(self.driver, max(nbytes, SLAB_BYTES) + SLAB_BYTES // 16)  # the margin is for tables

    def close(self) -> None:
        while self._stages:
            self._stages.pop().close()
        self._owned.close()
