"""What we ask of the driver, against the double."""

import ctypes
import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from delegate_cuda_dq import CudaError, DeviceArray, dequantize_rowwise
from delegate_cuda_dq.gpu import choice, pipeline

from .samples import assert_same_bits, dequantized, quantized

PACKED = quantized(np.random.default_rng(0).standard_normal((40, 16)))


def assert_all_freed(fake):
    while choice._devices.opened:
        choice._devices.opened.popitem()[1].close()
    assert (fake.live, fake.retained, sum(fake.contexts.values())) == ({}, 0, 0)


def test_work_goes_on_the_callers_stream_and_copies_beside_it(fake, monkeypatch):
    monkeypatch.setattr(pipeline, "SLAB_BYTES", 400)
    stream = fake.new("stream")
    result = dequantize_rowwise(PACKED, stream=SimpleNamespace(cuda_stream=stream))
    assert [arguments[8] for arguments in fake.made("cuLaunchKernel")] == [stream] * 3
    assert stream not in [int(arguments[3]) for arguments in fake.made("cuMemcpyHtoDAsync")]
    assert not any(fake.done.values()), "the host waited for the GPU"
    assert_same_bits(result.numpy(), dequantized(PACKED))


def test_stages_are_reused_and_everything_is_freed(fake):
    results = [dequantize_rowwise(np.roll(PACKED, shift, 0)) for shift in range(5)]
    for shift in range(5):
        assert_same_bits(results.pop(0).numpy(), dequantized(np.roll(PACKED, shift, 0)))
    assert (len(fake.made("cuMemHostAlloc")), len(fake.made("cuModuleLoadData"))) == (3, 1)
    assert_all_freed(fake)


def test_a_dropped_result_is_freed_after_every_stream_s_work_and_nobody_waits(fake):
    result, unknown, read = dequantize_rowwise(PACKED), fake.new("stream"), []
    address, memory = result._address, fake.memory
    result.__dlpack__(stream=unknown)
    fake.queues[unknown].append(lambda: read.append(bytes(memory[address])))
    del result
    assert not any(fake.done.values()), "the host waited for the GPU"
    ((_, frees),) = fake.made("cuMemFreeAsync")
    fake.advance(int(frees), len(fake.queues[int(frees)]))
    assert read == [dequantized(PACKED).tobytes()] and address not in memory
    fake.free(unknown, "stream")
    assert_all_freed(fake)


@pytest.mark.parametrize("lacking", ["pools", "cuCtxRecordEvent"])
def test_where_freeing_cannot_be_queued_it_waits(fake, lacking):
    fake.attributes["SUPPORTED"], fake.failures = int(lacking != "pools"), {lacking: "CUDA_ERROR_NOT_SUPPORTED"}
    assert_same_bits(dequantize_rowwise(PACKED).numpy(), dequantized(PACKED))
    names = [name for name, _ in fake.calls]
    assert names[names.index("cuMemFree") - 1] == "cuCtxSynchronize"
    assert_all_freed(fake)


def test_empty_input_allocates_and_launches_nothing(fake):
    assert dequantize_rowwise(PACKED[:0]).numpy().shape == (0, 16)
    assert not fake.made("cuMemAllocAsync") and not fake.made("cuLaunchKernel")


def test_threads_share_one_gpu(fake):
    def convert(shift):
        assert_same_bits(dequantize_rowwise(PACKED[shift:]).numpy(), dequantized(PACKED[shift:]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(convert, range(8)))
    assert_all_freed(fake)


def test_a_failure_of_any_call_is_reported_and_leaks_nothing(fake):
    result = dequantize_rowwise(PACKED, device="cuda")
    result.numpy()
    names = [name for name, _ in fake.calls]
    del result
    assert_all_freed(fake)
    for index, name in enumerate(names):
        if name != "cuCtxPopCurrent":
            fake.calls, fake.failures = [], {index: "CUDA_ERROR_OUT_OF_MEMORY"}
            with pytest.raises(CudaError, match=f"{name} failed on GPU 0 with CUDA_ERROR_OUT_OF_MEMORY"):
                dequantize_rowwise(PACKED, device="cuda").numpy()
            gc.collect(1)
            assert_all_freed(fake)


def test_the_gpu_works_again_after_a_failed_launch(fake):
    fake.failures = {"cuLaunchKernel": "CUDA_ERROR_INVALID_HANDLE"}
    with pytest.raises(CudaError, match="the stream must be alive"):
        dequantize_rowwise(PACKED)
    fake.failures = {}
    assert_same_bits(dequantize_rowwise(PACKED).numpy(), dequantized(PACKED))


@pytest.mark.parametrize(
    ("call", "status", "message"),
    [
        ("cuInit", "CUDA_ERROR_NO_DEVICE", "no NVIDIA GPU"),
        ("cuInit", "CUDA_ERROR_STUB_LIBRARY", "install the NVIDIA driver"),
        ("cuInit", "CUDA_ERROR_NOT_INITIALIZED", "spawn"),
        ("cuModuleLoadData", "CUDA_ERROR_NO_BINARY_FOR_GPU", "upgrade the driver"),
    ],
)
def test_with_no_usable_gpu_cuda_fails_and_auto_says_so_once(fake, caplog, call, status, message):
    fake.failures = {call: status}
    with pytest.raises(CudaError, match=message):
        dequantize_rowwise(PACKED, device="cuda")
    for _ in range(2):
        assert_same_bits(dequantize_rowwise(PACKED), dequantized(PACKED))
    assert len(caplog.messages) == 1 and message in caplog.text and "on the CPU" in caplog.text


def test_missing_bindings_name_the_extra(no_bindings):
    with pytest.raises(CudaError, match=r"cuda-bindings is missing.*delegate-cuda-dq\[cuda\]"):
        dequantize_rowwise(PACKED, device="cuda")


def test_a_missing_driver_is_named():
    from .fake_driver import _has_real_driver

    if _has_real_driver():
        pytest.skip("applies only to a machine with no NVIDIA driver")
    with pytest.raises(CudaError, match=r"NVIDIA driver \(libcuda\) is missing"):
        dequantize_rowwise(PACKED, device="cuda")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_frees_nothing(fake):
    results = [dequantize_rowwise(PACKED)]
    if (child := os.fork()) == 0:
        try:
            fake.calls.clear()
            for touch in (lambda: dequantize_rowwise(PACKED), lambda: results[0].numpy()):
                with pytest.raises(CudaError, match=r"forked.*spawn"):
                    touch()
            results.clear()
            gc.collect(1)
            assert_same_bits(dequantize_rowwise(PACKED, device="cpu"), dequantized(PACKED))
            os._exit(len(fake.calls))
        finally:
            os._exit(99)
    assert os.waitpid(child, 0)[1] == 0


def pointer_in(capsule, name):
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)


def test_dlpack_shares_memory_and_makes_the_consumer_wait(fake):
    result, consumer = dequantize_rowwise(PACKED, device="cuda:1"), fake.new("stream")
    assert isinstance(result, DeviceArray) and result.__dlpack_device__() == (2, 1)
    capsule, address = result.__dlpack__(stream=consumer, max_version=(1, 0)), result._address
    assert ctypes.c_uint64.from_address(pointer_in(capsule, b"dltensor_versioned") + 32).value == address
    assert [*(ctypes.c_int32 * 2).from_address(pointer_in(capsule, b"dltensor_versioned") + 40)] == [2, 1]
    del result
    fake.advance(consumer, len(fake.queues[consumer]))
    assert fake.memory[address] == dequantized(PACKED).tobytes()
    del capsule
    assert address not in fake.live


def test_dlpack_streams_and_refusals(fake):
    result = dequantize_rowwise(PACKED)
    fake.calls.clear()
    for stream in (None, -1, 1):
        result.__dlpack__(stream=stream)
    assert [arguments[0] for arguments in fake.made("cuStreamWaitEvent")] == [1, 1]
    for error, arguments in [
        (ValueError, {"stream": 0}),
        (BufferError, {"dl_device": (2, 1)}),
        (BufferError, {"dl_device": (1, 0), "copy": False}),
    ]:
        with pytest.raises(error):
            result.__dlpack__(**arguments)


@pytest.mark.parametrize("stream", [None, -1, "own"])
def test_dlpack_copies_on_the_gpu(fake, stream):
    result, stream = (
        dequantize_rowwise(PACKED, stream=fake.new("stream")),
        fake.new("stream") if stream == "own" else stream,
    )
    capsule = result.__dlpack__(stream=stream, max_version=(1, 0), copy=True)
    flags, address = (ctypes.c_uint64 * 2).from_address(pointer_in(capsule, b"dltensor_versioned") + 24)
    assert flags == 2 and address != result._address
    del result
    if stream != -1:
        fake.advance(stream or 0, len(fake.queues[stream or 0]))
    assert fake.memory[address] == dequantized(PACKED).tobytes()


@pytest.mark.parametrize("rows", [0, 40])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_numpy_takes_a_copy_on_the_cpu(gpu, dtype, rows):
    got = np.from_dlpack(dequantize_rowwise(PACKED[:rows], 8, dtype, "cuda"), device="cpu")
    assert_same_bits(got, dequantized(PACKED[:rows], dtype=dtype))


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_torch_reads_our_capsules(fake, version, monkeypatch):
    """On the CPU, since that is all that torch can open here."""
    import torch

    result, owners = dequantize_rowwise(PACKED.reshape(2, 20, -1)), []
    host = result.numpy
    monkeypatch.setattr(result, "numpy", lambda: (array := host(), owners.append(weakref.ref(array)))[0])
    tensor = torch.from_dlpack(result.__dlpack__(max_version=version, dl_device=(1, 0)))
    assert (tensor.dtype, tensor.shape, tensor.data_ptr()) == (torch.bfloat16, (2, 20, 16), owners[0]().ctypes.data)
    assert tensor.view(torch.int16).numpy().tobytes() == dequantized(PACKED).tobytes()
    del tensor
    assert owners[0]() is None
