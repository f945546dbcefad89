"""How long work takes on a chip of equal cores."""

import math
from dataclasses import dataclass
from typing import cast

from delegate_sdk.ir import Node


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """The figures of one core. Subclasses may override `seconds`."""

    operations_per_second: float = 32e9  # a multiply-add is two
    bytes_per_second: float = 10e9  # between a core and shared memory
    core_memory_bytes: int = 512 << 10
    launch_seconds: float = 10e-6  # to start one task; the chip starts one at a time
    sync_seconds: float = 30e-6  # for one core to learn that another has finished

    def seconds(self, node: Node) -> float:
        """One core's time for a static node, launch aside: its arithmetic, and the traffic for its values."""
        sizes = sorted((cast(int, value.type.nbytes) for value in dict.fromkeys(node.inputs)), reverse=True)
        traffic = sum(sizes) + sum(cast(int, value.type.nbytes) for value in node.outputs)
        if len(sizes) > 1 and not node.op.elementwise and not node.op.moves:
            # The second largest operand stays in the core, a tile at a time, while the largest streams past.
            traffic += sizes[0] * max(math.ceil(sizes[1] / self.core_memory_bytes) - 1, 0)
        return cast(int, node.op.arithmetic(node)) / self.operations_per_second + traffic / self.bytes_per_second
