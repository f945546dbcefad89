"""Awkward data, and the reference's answers for it."""

import ml_dtypes
import numpy as np

from delegate_sdk import load, lower
from delegate_sdk.ops import rowwise

FLOATS = tuple(map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16)))
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
LAYOUTS = [(8, "float32"), (8, "float16"), (4, "float16"), (2, "float16")]


def awkward_rows(columns, dtype=np.float32):
    rng = np.random.default_rng(columns)
    noise = rng.standard_normal((40, columns))
    rows = [
        *(noise[:20] * np.logspace(-10, 6, 20)[:, None]),
        *(noise[20:30] * 1e-4 + rng.standard_normal((10, 1)) * 100),  # float16's bias may pass the maximum
        *(np.full(columns, value) for value in (0.0, -0.0, 0.1, 0.3, -5, 7e4, -7e4, 1e-42)),
        np.abs(noise[30]),
        -np.abs(noise[31]),
        np.maximum(noise[32], 0),
        noise[33] * 0.0,
        np.sign(noise[34]) * 3e38,
        np.arange(columns) % 7 * 0.5,  # ties
    ]
    for bad in (np.nan, -np.nan, np.inf, -np.inf):
        rows += [np.where(np.arange(columns) == place, bad, noise[35]) for place in (0, columns // 2, columns - 1)]
    with np.errstate(all="ignore"):
        return np.array([*rows, noise[36]]).astype(np.float32).astype(dtype)


def awkward_packed(columns, bits, trailer):
    """Real rows, and rows of random bytes, whose trailers can be any float at all."""
    packed = quantized(awkward_rows(columns), bits, trailer)
    return np.concatenate([packed, np.random.default_rng(0).integers(0, 256, (100, packed.shape[1]), np.uint8)])


def quantized(x, bits=8, trailer=None):
    return rowwise.QuantizeRowwise(bits, trailer).evaluate(x.astype(np.float32))


def dequantized(packed, bits=8, trailer=None, dtype=BFLOAT16):
    with np.errstate(all="ignore"):
        return rowwise.DequantizeRowwise(bits, trailer).evaluate(packed).astype(dtype)


def assert_same_bits(got, want):
    """Any NaN equals any other."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(nans := np.isnan(got), np.isnan(want))
    np.testing.assert_array_equal(*(array[~nans].view(f"u{array.itemsize}") for array in (got, want)))


def lowered(graph):
    return lower(graph, ["cuda_dq"])


def sessions(program, folder, **options):
    """The plugin's session, and the reference runtime's."""
    program.save(folder / "model.dlg")
    return load(folder / "model.dlg", options={"cuda_dq": options}), load(folder / "model.dlg", reference=True)
