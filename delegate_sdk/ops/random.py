"""Random numbers, as a pure function of a counter."""

import math
from typing import Any, cast

import numpy as np

from delegate_sdk.ir.dims import Dim
from delegate_sdk.ir.graph import Node
from delegate_sdk.ir.op import Op
from delegate_sdk.ir.types import FLOAT32, FLOAT64, INT64, Array, DType, TensorType, require
from delegate_sdk.ops.registry import register

_LOW = 0xFFFFFFFF
_MULTIPLIERS, _KEY_STEPS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10
_BLOCKS_AT_ONCE = 1 << 13  # so that the rounds' temporaries stay in cache


def philox(key: int, blocks: Array, stream: int) -> Array:
    """Philox4x32-10: four 32-bit words for each block, whose counter is the block and then `stream`, low half first."""
    words = [blocks & _LOW, blocks >> 32, np.full_like(blocks, stream & _LOW), np.full_like(blocks, stream >> 32)]
    keys = [key & _LOW, key >> 32]
    for _ in range(_ROUNDS):
        first, second = words[0] * _MULTIPLIERS[0], words[2] * _MULTIPLIERS[1]
        words = [second >> 32 ^ words[1] ^ keys[0], second & _LOW, first >> 32 ^ words[3] ^ keys[1], first & _LOW]
        keys = [(half + step) & _LOW for half, step in zip(keys, _KEY_STEPS, strict=True)]
    return np.stack(words, -1)


@register
class Random(Op):
    """Uniform numbers: float32 or float64 from 0 up to but not including 1, or int64 from 0 to 2**63 - 1.

    The operand is int64[2]: the seed, and how many draws came before. They are the key and the upper half of the
    counter of Philox4x32-10, whose lower half counts blocks from 0. A float32 is the top 24 bits of one word. The other
    two take two words, low half first, and keep the top 53 or 63 bits.
    """

    name = "random"
    shape: tuple[Dim, ...]
    dtype: DType = FLOAT32

    def infer(self, generator: TensorType) -> TensorType:
        require(generator == TensorType(INT64, (2,)), "the generator is int64[2]")
        require(self.dtype in (FLOAT32, FLOAT64, INT64), "it draws float32, float64 or int64")
        return TensorType(self.dtype, self.shape)

    def evaluate(self, generator: Array) -> Any:
        shape = cast(tuple[int, ...], self.shape)
        seed, draws = generator.astype(np.uint64).tolist()
        count = math.prod(shape)
        words = np.empty((-(-count * self.dtype.itemsize // 16), 4), "<u4")
        for start in range(0, len(words), _BLOCKS_AT_ONCE):
            part = words[start : start + _BLOCKS_AT_ONCE]
            part[:] = philox(seed, np.arange(start, start + len(part), dtype=np.uint64), draws)
        bits = words.reshape(-1).view(f"<u{self.dtype.itemsize}")[:count].reshape(shape)
        kept = 63 if self.dtype == INT64 else np.finfo(self.dtype).nmant + 1
        top = (bits >> 8 * self.dtype.itemsize - kept).astype(self.dtype)
        return top if self.dtype == INT64 else top * 2.0**-kept

    def arithmetic(self, node: Node) -> Dim:
        return 16 * node.output.type.size
