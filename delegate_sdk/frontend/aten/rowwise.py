"""PyTorch's quantized embedding bags, and FBGEMM's rowwise conversions."""

from functools import partial
from typing import Any

from delegate_sdk import ops
from delegate_sdk.frontend.builder import Builder, converts
from delegate_sdk.frontend.tensors import Refusal
from delegate_sdk.ir import Value
from delegate_sdk.ir.types import FLOAT32
from delegate_sdk.ops.rowwise import DequantizeRowwise, Layout, QuantizeRowwise


def _prepack(bits: int, b: Builder, x: Value, optimized: bool = False, *search: Any) -> Value:
    if optimized:
        raise Refusal("optimized_qparams searches for each row's range; pass False, or pack the table before export")
    return b.add(QuantizeRowwise(*Layout.of(bits)), x)


def _unpack(layout: Layout, b: Builder, packed: Value) -> Value:
    return b.add(DequantizeRowwise(*layout, b.result.dtype), packed)


def _bags(
    bits: int,
    b: Builder,
    table: Value,
    indices: Value,
    offsets: Value | None,
    scale_grad_by_freq: bool,
    mode: int,
    pruned: bool,
    weights: Value | None,
    mapping: Value | None,
    include_last_offset: bool,
) -> Value:
    if mode != 0:
        raise Refusal("quantized bags only sum, whatever their mode; pass mode=0")
    if (offsets is None) != (indices.type.rank == 2):
        raise Refusal("give a vector of indices with offsets, or a matrix of them without")
    if offsets is None:
        offsets, include_last_offset = b.apply("mul", b.add(ops.Arange(indices.shape[0])), indices.shape[1]), False
    indices, kept = b.reshape(indices, (indices.type.size,)), None
    if pruned and mapping is not None and mapping.shape != (1,):  # PyTorch takes one entry to mean "not pruned"
        indices = b.add(ops.Take(), mapping, indices)
        kept = b.apply("ne", indices, -1)
        indices = b.add(ops.Where(), kept, indices, b.cast(0, indices.dtype))
    rows = b.add(DequantizeRowwise(*Layout.of(bits)), b.add(ops.Take(), table, indices))
    if kept is not None:
        rows = b.add(ops.Where(), b.reshape(kept, (*indices.shape, 1)), rows, b.cast(0, FLOAT32))
    in_order = b.add(ops.Arange(indices.shape[0]))
    factors = [] if weights is None else [b.reshape(b.cast(weights, FLOAT32), indices.shape)]
    return b.reshape(
        b.add(ops.EmbeddingBag("sum", include_last_offset), rows, in_order, offsets, *factors), b.result.shape
    )


for _word, _bits in {"byte": 8, "4bit": 4, "2bit": 2}.items():
    converts(f"quantized::embedding_bag_{_word}_prepack")(partial(_prepack, _bits))
    converts(f"quantized::embedding_bag_{_word}_unpack")(partial(_unpack, Layout.of(_bits)))
    converts(f"quantized::embedding_bag_{_word}_rowwise_offsets")(partial(_bags, _bits))

_SOURCES = ("Float", "Half", "FloatOrHalf")
_TRAILER_FIRST = "rows with the scale and bias in front are not supported; pack them with scale_bias_last=True"

converts(*(f"fbgemm::{source}ToFused8BitRowwiseQuantized" for source in _SOURCES))(partial(_prepack, 8))


@converts(*(f"fbgemm::{source}ToFusedNBitRowwiseQuantizedSBHalf" for source in _SOURCES))
def _to_n_bits(b: Builder, x: Value, bits: int) -> Value:
    return b.add(QuantizeRowwise(bits, "float16"), x)


@converts(*(f"fbgemm::Fused8BitRowwiseQuantizedTo{target}" for target in (*_SOURCES, "Bfloat16")))
def _from_8_bits(b: Builder, packed: Value, dtype: int = 0, trailer_last: bool = True, wide: bool = True) -> Value:
    if not trailer_last:
        raise Refusal(_TRAILER_FIRST)
    if not wide:
        raise Refusal("quant_padding_float_type=False is a padded CUDA layout; use the N-bit op with 8 bits")
    return _unpack(Layout.of(8), b, packed)


@converts(*(f"fbgemm::FusedNBitRowwiseQuantizedSBHalfTo{target}" for target in _SOURCES))
def _from_n_bits(b: Builder, packed: Value, bits: int, dtype: int = 0, trailer_last: bool = True) -> Value:
    if not trailer_last:
        raise Refusal(_TRAILER_FIRST)
    return _unpack(Layout.of(bits, "float16"), b, packed)
