"""The kernel's results: on the host under the sanitizers, or on a GPU under `make gpu-check`."""

import re

import numpy as np
import pytest
from delegate_cuda_dq import CudaError, DeviceArray, dequantize_rowwise
from delegate_cuda_dq.formats import INTEGERS
from delegate_cuda_dq.formats import LAYOUTS as NUMBERS
from delegate_cuda_dq.gpu import pipeline
from delegate_cuda_dq.gpu.choice import find_gpu
from delegate_cuda_dq.gpu.compiler import compile_kernel
from delegate_cuda_dq.gpu.slabs import Channels, Job, Piece, Slab

from .samples import FLOATS, LAYOUTS, assert_same_bits, awkward_packed, dequantized, quantized


@pytest.mark.parametrize("architecture", [75, 80, 90])
def test_it_compiles_to_a_cubin(architecture):
    cubin = compile_kernel(architecture)
    assert cubin.startswith(b"\x7fELF") and b".text.dequantize" in cubin


def test_a_gpu_newer_than_nvrtc_gets_ptx_with_wide_stores():
    ptx = compile_kernel(990)
    assert ptx.endswith(b"\0") and b".entry dequantize" in ptx
    assert b".v4." in ptx and b".local" not in ptx


def test_a_thread_s_loads_come_together_and_the_hardware_converts():
    ptx = compile_kernel(990).decode()
    blocks = [block for block in re.split(r"\bbra\b|^\$L\w+:", ptx, flags=re.MULTILINE) if "ld.global" in block]
    together = [block for block in blocks if block.count("ld.global") >= 8 and "fma.rn" in block]
    assert len(together) >= len(LAYOUTS)
    for block in together:
        assert not re.search(r"\b(div|rem)\.", block) and "st.global" not in block[: block.rindex("ld.global")]
    assert all(name in ptx for name in ("cvt.rn.bf16x2.f32", "cvt.rn.f16x2.f32", "cvt.f32.f16"))


def test_a_gpu_older_than_nvrtc_is_refused():
    with pytest.raises(CudaError, match="sm_35"):
        compile_kernel(35)


@pytest.mark.parametrize(("bits", "trailer"), LAYOUTS)
def test_rows_match_the_reference(gpu, bits, trailer):
    device, jobs, wanted = find_gpu("cuda"), [], []
    for columns in (0, 1, 2, 4, 7, 8, 12, 24, 100, 128):
        if columns * bits % 8 == 0:
            packed = awkward_packed(columns, bits, trailer)
            for dtype in FLOATS:
                wanted.append(dequantized(packed, bits, trailer, dtype))
                jobs.append(Job(NUMBERS[bits, trailer], packed, DeviceArray(device.driver, wanted[-1].shape, dtype)))
    device.dequantize(jobs, 0)
    for job, want in zip(jobs, wanted, strict=True):
        assert_same_bits(job.target.numpy(), want)


@pytest.mark.parametrize(("bits", "trailer"), LAYOUTS)
def test_groups_find_their_rows_across_turns_and_blocks(gpu, bits, trailer):
    rng = np.random.default_rng(0)
    for shape in [(1025, 8), (257, 8), (700, 24), (3, 8 * 1031)]:
        packed = quantized(rng.standard_normal(shape), bits, trailer)
        got = dequantize_rowwise(packed, bits, device="cuda", trailer=trailer)
        assert_same_bits(got.numpy(), dequantized(packed, bits, trailer))


def test_every_float16_survives_as_a_bias(gpu):
    trailers = np.stack([np.zeros(1 << 16, np.uint16), np.arange(1 << 16, dtype=np.uint16)], 1)
    packed = np.concatenate([np.zeros((1 << 16, 1), np.uint8), trailers.view(np.uint8)], 1)
    got = dequantize_rowwise(packed, 8, "float16", "cuda", trailer="float16")
    assert_same_bits(got.numpy(), dequantized(packed, 8, "float16", np.float16))


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (5,), (2, 3, 9), (203, 13), (17, 3000)])
def test_any_shape_goes_through_small_slabs(gpu, monkeypatch, shape):
    monkeypatch.setattr(pipeline, "SLAB_BYTES", 1000)
    packed = quantized(np.random.default_rng(0).standard_normal(shape))
    want, got = dequantized(packed), dequantize_rowwise(packed, device="cuda")
    packed[...] = 0
    assert_same_bits(got.numpy(), want)


@pytest.mark.parametrize("run", [3, 8, 24, 8 * ((1 << 30) - 1), 8 << 30])  # about the longest run of the fast way
def test_element_indices_have_64_bits(gpu, monkeypatch, run):
    """One piece from far inside a tensor that is too large to allocate here."""
    device, first, float32 = find_gpu("cuda"), -(-(5 << 32) // run) * run // 8 * 8 - 16, np.dtype(np.float32)
    pairs = np.array([[1, 0], [2, 0], [3, 0], [4, 0], [5, 0], [6, 0], [7, 0]], float32)
    target = DeviceArray(device.driver, (43,), float32)
    whole = type("Whole", (), {"dtype": float32, "_address": target._address - 4 * first})
    ones, slab = np.ones(43, np.uint8), Slab()
    slab.add(Piece(Job(INTEGERS[ones.dtype], ones, whole, Channels(pairs, run)), ones, first, 43))
    monkeypatch.setattr(pipeline, "slabs", lambda *arguments: [slab])
    device.dequantize([Job(0, ones, target)], 0)
    np.testing.assert_array_equal(target.numpy(), (first + np.arange(43)) // run % 7 + 1)


def test_torch_takes_the_result_on_another_stream(real_gpu):
    import torch

    packed = quantized(np.random.default_rng(0).standard_normal((200_000, 128)))
    result = dequantize_rowwise(packed, device="cuda", stream=torch.cuda.Stream())
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.from_dlpack(result)
        assert (tensor.data_ptr(), tensor.dtype) == (result._address, torch.bfloat16)
        del result
        np.testing.assert_array_equal(tensor.float().cpu().numpy(), dequantized(packed).astype(np.float32))
