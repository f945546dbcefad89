"""The rowwise ops against known bytes, PyTorch and, where it is installed, FBGEMM."""

import importlib.util
import os
from fractions import Fraction

import numpy as np
import pytest
import torch
from support.helpers import check, module, steps

import delegate_sdk
from delegate_sdk.ops.rowwise import DequantizeRowwise, QuantizeRowwise

WIDTHS = {8: "byte", 4: "4bit", 2: "2bit"}
each_width = pytest.mark.parametrize("bits", WIDTHS)


def torch_op(bits, name):
    return getattr(torch.ops.quantized, f"embedding_bag_{WIDTHS[bits]}_{name}")


def finite_rows(columns):
    noise = torch.randn(40, columns, generator=torch.Generator().manual_seed(columns))
    flat = torch.tensor([0.0, 0.1, 0.3, -5, -7e4, 7e4])[:, None].expand(-1, columns)
    return torch.cat([noise * torch.logspace(-9, 6, 40)[:, None], noise * 1e-4 + noise[:, :1] * 50, flat])


@pytest.mark.parametrize(
    ("bits", "trailer", "expected"),
    [
        (8, None, "005580ff c1c0403c 000080bf"),
        (8, "float16", "005580ff 0622 00bc"),
        (4, None, "50f8 6632 00bc"),
        (2, None, "e4 003c 00bc"),
    ],
)
def test_known_bytes(bits, trailer, expected):
    packed = QuantizeRowwise(bits, trailer).evaluate(np.float32([-1, 0, 0.5, 2]))
    assert packed.tobytes() == bytes.fromhex(expected)


@each_width
@pytest.mark.parametrize("columns", [8, 24, 128])
def test_bytes_and_values_equal_pytorchs(bits, columns):
    x = finite_rows(columns)
    packed = torch_op(bits, "prepack")(x)
    np.testing.assert_array_equal(QuantizeRowwise(bits).evaluate(x.numpy()), packed)
    np.testing.assert_array_equal(DequantizeRowwise(bits).evaluate(packed.numpy()), torch_op(bits, "unpack")(packed))


def test_multiply_and_add_round_once():
    """3 * scale is a tie in float32, which a bias too small for float64 to hold must still break."""
    scale = np.float32(1 + 2**-23)
    for bias, direction in ((1e-30, 1), (-1e-30, -1)):
        row = np.frombuffer(b"\3" + np.float32([scale, bias]).tobytes(), np.uint8)
        (value,) = DequantizeRowwise().evaluate(row)
        assert Fraction(float(value)) == 3 * Fraction(float(scale)) + Fraction(direction, 2**23)


@each_width
def test_a_row_with_nan_or_infinity_decodes_to_nan_alone(bits):
    x = np.ones((4, 8), np.float32)
    x[:3, 5] = np.nan, np.inf, -np.inf
    back = DequantizeRowwise(bits).evaluate(QuantizeRowwise(bits).evaluate(x))
    assert np.isnan(back[:3]).all() and (back[3] == 1).all()


@each_width
def test_empty_tensors(bits):
    for shape in ((0, 8), (3, 0), (2, 0, 4)):
        packed = QuantizeRowwise(bits).evaluate(np.zeros(shape, np.float32))
        assert DequantizeRowwise(bits).evaluate(packed).shape == shape
    no_columns = torch.zeros(3, 0)
    np.testing.assert_array_equal(
        QuantizeRowwise(bits).evaluate(no_columns.numpy()), torch_op(bits, "prepack")(no_columns)
    )


@each_width
def test_prepack_and_unpack_import(bits):
    def forward(self, x):
        packed = torch_op(bits, "prepack")(x)
        return packed, packed[1:], torch_op(bits, "unpack")(packed).to(torch.bfloat16)

    program = check(module(forward), torch.randn(5, 16), rtol=0, atol=0)
    assert {"quantize_rowwise", "dequantize_rowwise"} <= set(steps(program)[0][1])


@each_width
def test_bags_import(bits):
    bags = torch_op(bits, "rowwise_offsets")
    closed = bits == 8  # torch cannot export the others with include_last_offset

    def forward(self, indices, offsets, weights):
        return (
            bags(self.table, indices, offsets),
            bags(self.table, indices, offsets, per_sample_weights=weights, include_last_offset=closed),
            bags(self.table, indices, offsets, pruned_weights=True, compressed_indices_mapping=self.mapping),
        )

    mapping = torch.tensor([3, -1, 0, 5, -1, 1], dtype=torch.int32)
    net = module(forward, table=torch_op(bits, "prepack")(torch.randn(6, 8)), mapping=mapping)
    check(net, torch.tensor([0, 5, 1, 1, 4, 2]), torch.tensor([0, 2, 2, 6]), torch.randn(6))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: torch_op(4, "prepack")(x, True), "optimized_qparams"),
        (lambda self, x: torch_op(8, "prepack")(x).float() * 300, "records wrongly"),
    ],
)
def test_what_would_differ_from_pytorch_is_refused(forward, message):
    with pytest.raises(delegate_sdk.UnsupportedError, match=message):
        delegate_sdk.lower(torch.export.export(module(forward), (torch.randn(2, 8),)))


@pytest.fixture
def fbgemm():
    if not importlib.util.find_spec("fbgemm_gpu"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs FBGEMM: pip install fbgemm-gpu-cpu")
    importlib.import_module("fbgemm_gpu")
    return torch.ops.fbgemm


def test_fbgemms_conversions_import(fbgemm):
    def forward(self, x):
        wide = fbgemm.FloatOrHalfToFused8BitRowwiseQuantized(x)
        results = [wide, fbgemm.Fused8BitRowwiseQuantizedToFloat(wide), fbgemm.Fused8BitRowwiseQuantizedToHalf(wide)]
        for bits in WIDTHS:
            packed = fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(x, bits)
            results += [packed, *(fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(packed, bits, t) for t in (0, 1))]
        return results

    check(module(forward), finite_rows(24), rtol=0, atol=0)


@pytest.mark.parametrize("columns", [1, 7, 10, "any"])
def test_fbgemms_8_bit_rows_are_not_padded(fbgemm, columns):
    def forward(self, x):
        packed = fbgemm.FloatToFused8BitRowwiseQuantized(x)
        back = fbgemm.Fused8BitRowwiseQuantizedToFloat(packed)
        half = fbgemm.Fused8BitRowwiseQuantizedToFloatOrHalf(fbgemm.HalfToFused8BitRowwiseQuantized(x.half()), 1)
        return packed, packed[1:, :-8], back, back.amax(1), torch.cat([back, x], 1).flatten(), half

    if columns == "any":
        shapes, more = ({1: torch.export.Dim.AUTO},), [(torch.randn(3, n),) for n in (5, 8, 10)]
        check(module(forward), torch.randn(3, 7), dynamic_shapes=shapes, more=more, rtol=0, atol=0)
    else:
        check(module(forward), torch.randn(3, columns), rtol=0, atol=0)


def test_a_model_that_fits_only_padded_rows_is_refused(fbgemm):
    net = module(lambda self, packed: fbgemm.Fused8BitRowwiseQuantizedToFloat(packed).view(3, 2, 4))
    with pytest.raises(delegate_sdk.UnsupportedError, match="padded rows"):
        delegate_sdk.lower(torch.export.export(net, (torch.zeros(3, 15, dtype=torch.uint8),)))
