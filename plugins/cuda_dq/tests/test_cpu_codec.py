import ctypes
import mmap

import numpy as np
import pytest
from delegate_cuda_dq import _native, cpu, dequantize_rowwise, quantize_rowwise
from delegate_cuda_dq.formats import LAYOUTS as NUMBERS

from delegate_sdk import DelegateError, InputError

from .samples import FLOATS, LAYOUTS, assert_same_bits, awkward_packed, awkward_rows, dequantized, quantized

COLUMNS = (0, 1, 2, 4, 7, 8, 9, 10, 12, 16, 28, 31, 32, 33, 34, 36, 60, 64, 100, 128, 260)
each_format = pytest.mark.parametrize(("bits", "trailer", "dtype"), [(*a, b) for a in LAYOUTS for b in FLOATS])


def column_counts(bits):
    return [columns for columns in COLUMNS if columns * bits % 8 == 0]


@each_format
def test_quantize_gives_the_references_bytes(isa, bits, trailer, dtype):
    for columns in column_counts(bits):
        x = awkward_rows(columns, dtype)
        np.testing.assert_array_equal(quantize_rowwise(x, bits, trailer=trailer), quantized(x, bits, trailer))


@each_format
def test_dequantize_gives_the_references_bits(isa, bits, trailer, dtype):
    for columns in column_counts(bits):
        packed = awkward_packed(columns, bits, trailer)
        got = dequantize_rowwise(packed, bits, dtype, "cpu", trailer=trailer)
        assert_same_bits(got, dequantized(packed, bits, trailer, dtype))


def fenced(array, at_end):
    """A copy of `array` right beside a page that faults when it is touched."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, page * (array.nbytes // page + 3)), np.uint8)
    for fence in (memory, memory[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(page), 0) == 0
    start = len(memory) - page - array.nbytes if at_end else page
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@each_format
def test_kernels_stay_inside_their_buffers(isa, bits, trailer, dtype):
    for index, columns in enumerate(column_counts(bits)):
        x = awkward_rows(columns, dtype)[10 : 11 + index % 9]
        want = quantized(x, bits, trailer)
        for at_end in (False, True):
            packed, back = fenced(np.zeros_like(want), at_end), fenced(np.zeros_like(x), at_end)
            cpu.quantize(NUMBERS[bits, trailer], fenced(x, at_end), packed)
            cpu.dequantize(NUMBERS[bits, trailer], packed, back)
            assert_same_bits(back, dequantized(want, bits, trailer, dtype))


def test_every_float16_survives_as_a_bias(isa):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = np.repeat(halves[np.isfinite(halves) & (halves != 0), None], 2, 1)
    assert_same_bits(dequantize_rowwise(quantize_rowwise(x, 4), 4, "float16", "cpu"), x)


def test_any_rank_strides_and_byte_order():
    x = np.random.default_rng(0).standard_normal((3, 4, 5, 16)).astype(np.float32)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    views = x, x[0, 0, 0], x[::-1, :, ::2, ::-2], x.swapaxes(1, 3), x[:0], x[:, :0], x.astype(">f4"), unaligned
    for view in (*views, np.broadcast_to(x[0, 0, :, :1], (5, 8))):
        packed = quantize_rowwise(view, 2)
        np.testing.assert_array_equal(packed, quantized(view, 2))
        assert_same_bits(dequantize_rowwise(np.asfortranarray(packed), 2, device="cpu"), dequantized(packed, 2))


ROWS, PACKED = np.zeros((2, 6), np.float32), np.zeros((2, 12), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize_rowwise(ROWS, 2), "multiple of 4 columns, and there are 6; pad"),
        (lambda: quantize_rowwise(ROWS, 3), "bits must be 8, 4 or 2"),
        (lambda: quantize_rowwise(ROWS, 8.0), "bits must be 8, 4 or 2"),
        (lambda: quantize_rowwise(ROWS, 4, trailer="float32"), "trailer of 4-bit rows is float16"),
        (lambda: quantize_rowwise(ROWS.astype(float)), "is float64; convert it"),
        (lambda: quantize_rowwise(ROWS[0, 0, ...]), "no axis"),
        (lambda: quantize_rowwise([1.0]), "numpy array or a CPU tensor"),
        (lambda: dequantize_rowwise(ROWS), "must be uint8"),
        (lambda: dequantize_rowwise(PACKED[:, :7]), "7 bytes cannot hold"),
        (lambda: dequantize_rowwise(PACKED, dtype="int8"), "dtype must be"),
        (lambda: dequantize_rowwise(PACKED, dtype="nonsense"), "dtype must be"),
        (lambda: dequantize_rowwise(PACKED, device="tpu"), "device must be"),
        (lambda: dequantize_rowwise(PACKED, stream="main"), "stream must be"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_an_unknown_isa_is_refused(monkeypatch):
    monkeypatch.setenv(cpu.ISA_VARIABLE, "mmx")
    with pytest.raises(DelegateError, match="portable"):
        quantize_rowwise(ROWS)


@pytest.mark.parametrize(
    "numbers", [(0, 0, 0, 2, 6), (0, 0, 0, 3, 4), (9, 0, 0, 2, 4), (0, 4, 0, 2, 4), (0, 0, 0, -2, 4)]
)
def test_native_code_checks_its_buffers(numbers):
    with pytest.raises(ValueError, match="do not fit"):
        _native.dequantize(*numbers[:3], PACKED, np.zeros((2, 4), np.float32), *numbers[3:])
