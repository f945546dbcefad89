"""Powers of two that bring a float weight's elements to about 1, for kernels/paired_floats.h."""

import math

import numpy as np

from delegate_sdk.ir import Array, Value
from delegate_xnnpack_like.fusion import FLOAT32

_DEPTHS, _FEWEST_COLUMNS = range(32, 4097), 64  # outside these, staging the rows costs more than it saves
_EXTREME = 2.0**30
_NEGLIGIBLE, _MOST_NEGLIGIBLE = 1 / 32, 0.25
_CHANCE_ZEROS = 1e-5  # more than rounding to 16 bits leaves
_COLUMNS_AT_ONCE = 1024


def _power_near(mean_squares: Array) -> Array:
    with np.errstate(divide="ignore"):
        return np.asarray(np.exp2(np.rint(np.log2(mean_squares) / 2)), FLOAT32)


def _inverse(powers: Array) -> Array:
    return np.asarray(np.divide(1, powers, out=np.zeros_like(powers), where=powers != 0))


def _signs(count: int) -> Array:
    """The Rudin-Shapiro sequence, which follows neither a constant nor any tone for long."""
    neighbouring_bits = np.arange(count)[:, None] >> np.arange(count.bit_length()) & 3
    return np.asarray((-1) ** np.count_nonzero(neighbouring_bits == 3, 1), FLOAT32)


def _is_sparse(matrix: Array, inputs: Array, outputs: Array) -> bool:
    """Whether it has zeros by design, a column all but ignores many inputs, or many columns do so to one input."""
    if np.count_nonzero(matrix) < (1 - _CHANCE_ZEROS) * np.count_nonzero(inputs) * np.count_nonzero(outputs):
        return True
    ignoring = np.zeros(len(inputs), int)
    for first in range(0, len(outputs), _COLUMNS_AT_ONCE):
        part = slice(first, first + _COLUMNS_AT_ONCE)
        negligible = np.abs(matrix[part]) < np.outer(outputs[part], inputs * _NEGLIGIBLE)
        if np.count_nonzero(negligible, 1).max() > _MOST_NEGLIGIBLE * np.count_nonzero(inputs):
            return True
        ignoring += np.count_nonzero(negligible, 0)
    return bool(ignoring.max() > _MOST_NEGLIGIBLE * np.count_nonzero(outputs))


def balance(weight: Value) -> tuple[Array, Array] | None:
    """A size for each input, tap by tap, and one for each column; a weight is about their product.

    There is none for a sparse weight. A large input that it ignores would add its rounding error to small results.
    """
    columns, channels, *window = weight.type.static_shape
    depth = channels * math.prod(window)
    if len(window) > 2 or depth not in _DEPTHS or columns < _FEWEST_COLUMNS:
        return None
    matrix = weight.data.reshape(columns, depth)
    with np.errstate(all="ignore"):
        rough = _inverse(_power_near(np.einsum("ij,ij->i", matrix, matrix) / depth))
        inputs = _power_near(np.einsum("ij,ij,i->j", matrix, matrix, rough**2) / columns)
        inputs /= inputs.max()
        outputs = _power_near(np.einsum("ij,ij,j->i", matrix, matrix, _inverse(inputs) ** 2) / depth)
    for sizes, axis in ((inputs, 1), (outputs, 0)):
        in_range = (sizes > 1 / _EXTREME) & (sizes < _EXTREME)
        if np.compress(~in_range, matrix, axis).any() or sizes[~in_range].any():
            return None
    if _is_sparse(matrix, inputs, outputs):
        return None
    inputs = inputs.reshape(channels, -1).T.flatten()
    inputs[1::4] *= _signs(len(inputs[1::4]))  # so that the products of neighbouring inputs do not pile up
    return inputs, outputs
