import dataclasses
from typing import dataclass_transform


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Frozen:
    """Each subclass is a frozen dataclass, so a plugin's own subclass of a hook's answer can add fields."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)
