"""How much a file may ask for."""

from collections.abc import Mapping
from typing import NamedTuple

from delegate_sdk.errors import DelegateError, FormatError
from delegate_sdk.format.program import Variant


class LoadLimits(NamedTuple):
    """What `load` refuses at once, before it allocates. The defaults are far above real models."""

    nodes: int = 1_000_000  # in the whole file
    rank: int = 64  # of any tensor; numpy allows no more
    nesting: int = 64  # of the file's tables: arguments, size expressions and fused nodes
    arena_bytes: int = 1 << 36  # for the tensors that one call holds at once, and for state and all-zero weights


DEFAULT_LIMITS = LoadLimits()


def check_limits(limits: object) -> None:
    if not isinstance(limits, LoadLimits) or not all(type(limit) is int and limit > 0 for limit in limits):
        raise DelegateError(f"limits must be a LoadLimits of positive integers, not {limits!r:.200}")


def check_limit(limits: LoadLimits, name: str, found: int, what: str) -> None:
    if found > getattr(limits, name):
        raise FormatError(
            f"{what}: {found}, over the limit of {getattr(limits, name)}; "
            f"if you trust the file, load it with limits=LoadLimits({name}=...)"
        )


def check_arena(variant: Variant, sizes: Mapping[str, int], limits: LoadLimits) -> None:
    """Refuses sizes at which the variant's tensors pass `limits.arena_bytes`. Call it before any step plans."""
