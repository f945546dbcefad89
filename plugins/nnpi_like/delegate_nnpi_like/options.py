"""What `lower(options={"nnpi_like": ...})` may set."""

from dataclasses import dataclass, field
from typing import Any

from delegate_sdk.passes import CostModel, SplitPolicy

CORE = CostModel()
MAX_CORES = 1024
_VECTOR_LANES = 16


@dataclass(frozen=True)
class Options:
    cores: int = 12
    chunks: int | None = None  # None lets the cost model choose
    alignment: int | None = None  # of model-parallel chunks; None is whole vectors, or 1 for a forced count
    overrides: dict[str, Any] = field(default_factory=dict)  # node name: count, or ("data" or "model", count)
    fp16: bool = False

    def __post_init__(self) -> None:
        if self.policy().cores > MAX_CORES:
            raise ValueError(f"cores must be at most {MAX_CORES}, not {self.cores}")

    def policy(self) -> SplitPolicy:
        default = 1 if self.chunks or self.overrides else _VECTOR_LANES
        alignment = default if self.alignment is None else self.alignment
        return SplitPolicy(
            cores=self.cores, chunks=self.chunks, alignment=alignment, overrides=self.overrides, cost=CORE
        )
