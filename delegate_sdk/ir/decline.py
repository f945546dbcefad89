from collections.abc import Sequence
from dataclasses import field

from delegate_sdk.ir.frozen import Frozen
from delegate_sdk.ir.graph import Node


class Decline(Frozen):
    """Why a rule or a backend leaves something alone, in words that help its user. It is false in a test."""

    reason: str
    nodes: Sequence[Node] = field(default=(), kw_only=True, repr=False, compare=False)  # of a region: those at fault

    def __bool__(self) -> bool:
        return False
