"""A test double for cuda.bindings.driver, whose launches run the real kernel source on the host.

Streams do their work as late as CUDA allows, so a missing wait gives wrong values. It checks that handles are
alive and a context is current, and that the real bindings accept each kind of call.
"""

import contextlib
import ctypes
import itertools
import struct
import subprocess
import threading
from collections import defaultdict

from cuda.bindings import driver as real
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

NEEDS_NO_CONTEXT = ("cuInit", "cuDevice", "cuCtxPushCurrent")
_accepted = set()


def _has_real_driver():
    try:
        return bool(load_nvidia_dynamic_lib("cuda"))
    except DynamicLibNotFoundError:
        return False


_CHECK_SIGNATURES = not _has_real_driver()  # our made-up handles must never reach a real driver


class FakeDriver:
    CUdevice_attribute = real.CUdevice_attribute

    def __init__(self, launcher):
        self.launcher, self.attributes = launcher, {"MAJOR": 9, "MINOR": 0, "SUPPORTED": 1}
        self.calls, self.failures = [], {}  # failures: {index into calls, or name: status name}
        self.live = {}  # handle -> kind
        self.memory, self.pinned, self.events, self.copied_bytes = {}, {}, {}, {}
        self.queues, self.done = defaultdict(list), defaultdict(int)
        self.contexts, self.retained = defaultdict(int), 0
        self.handles = itertools.count(1 << 44, 1 << 36)
        self.lock = threading.RLock()

    def __getattr__(self, name):
        behaviour = object.__getattribute__(self, f"_{name}")

        def call(*arguments):
            kind = (name, *map(type, arguments))
            if _CHECK_SIGNATURES and kind not in _accepted:
                # The bindings convert their arguments, and only then find that there is no driver.
                with contextlib.suppress(DynamicLibNotFoundError):
                    getattr(real, name)(*arguments)
                _accepted.add(kind)
            with self.lock:
                assert name.startswith(NEEDS_NO_CONTEXT) or self.contexts[threading.get_ident()], name
                failure = self.failures.get(len(self.calls)) or self.failures.get(name)
                self.calls.append((name, arguments))
                if failure:
                    return (getattr(real.CUresult, failure), None)
                result = behaviour(*arguments)
            return (real.CUresult.CUDA_SUCCESS,) if result is None else (real.CUresult.CUDA_SUCCESS, result)

        return call

    def made(self, name):
        return [arguments for called, arguments in self.calls if called == name]

    def new(self, kind):
        self.live[handle := next(self.handles)] = kind
        return handle

    def alive(self, handle, kind):
        assert self.live.get(int(handle)) == kind, f"not a live {kind}"
        return int(handle)

    def free(self, handle, kind):
        del self.live[self.alive(handle, kind)]

    def queue(self, stream):
        return 0 if int(stream) <= 1 else self.alive(stream, "stream")

    def advance(self, stream, position):
        while self.done[stream] < position:
            self.done[stream] += 1
            self.queues[stream][self.done[stream] - 1]()

    def _cuInit(self, flags):
        assert flags == 0

    def _cuDeviceGet(self, ordinal):
        return real.CUdevice(ordinal)

    def _cuDeviceGetAttribute(self, attribute, device):
        return self.attributes[attribute.name.rpartition("_")[2]]

    def _cuDevicePrimaryCtxRetain(self, device):
        self.retained += 1
        return real.CUcontext(7)

    def _cuDevicePrimaryCtxRelease(self, device):
        self.retained -= 1

    def _cuCtxPushCurrent(self, context):
        self.contexts[threading.get_ident()] += 1

    def _cuCtxPopCurrent(self):
        self.contexts[threading.get_ident()] -= 1
        return real.CUcontext(7)

    def _cuCtxSynchronize(self):
        for stream, work in list(self.queues.items()):
            self.advance(stream, len(work))

    def _cuCtxRecordEvent(self, context, event):
        marks, stream = [(stream, len(work)) for stream, work in self.queues.items()], next(self.handles)
        self.queues[stream].append(lambda: [self.advance(*mark) for mark in marks])
        self.events[self.alive(event, "event")] = (stream, 1)

    def _cuModuleLoadData(self, image):
        self.image = image
        return real.CUmodule(self.new("module"))

    def _cuModuleGetFunction(self, module, name):
        assert name in self.image
        return real.CUfunction(self.alive(module, "module"))

    def _cuModuleUnload(self, module):
        self.free(module, "module")

    def _cuStreamCreate(self, flags):
        assert flags == real.CUstream_flags.CU_STREAM_NON_BLOCKING
        return real.CUstream(self.new("stream"))

    def _cuStreamDestroy(self, stream):
        self.free(stream, "stream")

    def _cuEventCreate(self, flags):
        assert flags == real.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self.events[event := self.new("event")] = (0, 0)
        return real.CUevent(event)

    def _cuEventDestroy(self, event):
        self.free(event, "event")

    def _cuEventRecord(self, event, stream):
        self.events[self.alive(event, "event")] = (self.queue(stream), len(self.queues[self.queue(stream)]))

    def _cuEventSynchronize(self, event):
        self.advance(*self.events[self.alive(event, "event")])

    def _cuStreamWaitEvent(self, stream, event, flags):
        mark = self.events[self.alive(event, "event")]
        self.queues[self.queue(stream)].append(lambda: self.advance(*mark))

    def _cuMemAlloc(self, size):
        assert size > 0
        self.memory[address := self.new("memory")] = bytearray(b"\xa5") * size
        return real.CUdeviceptr(address)

    def _cuMemFree(self, address):
        self.free(address, "memory")
        del self.memory[address]

    def _cuMemAllocAsync(self, size, stream):
        assert size > 0
        address = self.new("memory")
        self.queues[self.queue(stream)].append(lambda: self.memory.update({address: bytearray(b"\xa5") * size}))
        return real.CUdeviceptr(address)

    def _cuMemFreeAsync(self, address, stream):
        self.free(address, "memory")
        self.queues[self.queue(stream)].append(lambda: self.memory.pop(address))

    def _cuMemcpyDtoDAsync(self, target, source, size, stream):
        def copy():
            assert size == len(self.memory[source]) == len(self.memory[target])
            self.memory[target][:] = self.memory[source]

        self.queues[self.queue(stream)].append(copy)

    def _cuMemHostAlloc(self, size, flags):
        buffer = ctypes.create_string_buffer(size)
        self.pinned[address := ctypes.addressof(buffer)], self.live[address] = buffer, "pinned"
        return address

    def _cuMemFreeHost(self, address):
        self.free(address, "pinned")

    def _cuMemcpyHtoDAsync(self, target, source, size, stream):
        def copy():
            assert size <= min(len(self.memory[target]), len(self.pinned[self.alive(source, "pinned")]))
            self.memory[target][:size], self.copied_bytes[target] = ctypes.string_at(source, size), size

        self.queues[self.queue(stream)].append(copy)

    def _cuMemcpyDtoH(self, target, source, size):
        assert size == len(self.memory[source])
        ctypes.memmove(target, bytes(self.memory[source]), size)

    def _cuLaunchKernel(self, function, blocks, y, z, threads, block_y, block_z, shared, stream, parameters, extra):
        assert (y, z, block_y, block_z, shared, extra) == (1, 1, 1, 1, 0, 0) and blocks > 0 and threads <= 256
        (address, pieces), types = parameters
        assert [ctypes.sizeof(kind) for kind in types] == [8, 8]

        def launch():
            self.alive(function, "module")
            slab = self.memory[address][: self.copied_bytes[address]]
            targets = {struct.unpack_from("<Q", slab, 96 * index + 24)[0] >> 36 << 36 for index in range(pieces)}
            buffers = {address: slab} | {target: self.memory[target] for target in targets}
            request = struct.pack("<4Q", blocks, threads, pieces, len(buffers))
            request += b"".join(struct.pack("<2Q", start, len(data)) + data for start, data in buffers.items())
            done = subprocess.run([self.launcher], input=request, capture_output=True, env=self.environment)
            assert done.returncode == 0, done.stderr.decode()
            answer = done.stdout
            for data in list(buffers.values())[1:]:
                data[:], answer = answer[: len(data)], answer[len(data) :]

        self.queues[self.queue(stream)].append(launch)

    @property
    def environment(self):
        return {"ASAN_OPTIONS": "detect_leaks=0"}  # the leak checker needs ptrace, which containers often deny
