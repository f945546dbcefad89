"""Frozen dataclasses that are quick to define.

`dataclass(frozen=True)` compiles six methods for each class, which came to a quarter of the runtime's import time.
These share theirs.
"""

import dataclasses
import inspect
from dataclasses import MISSING
from typing import TYPE_CHECKING, Any, ClassVar, dataclass_transform


class _Signature:
    def __get__(self, instance: object, owner: Any) -> inspect.Signature:
        parameters = [
            inspect.Parameter(
                field.name,
                inspect.Parameter.KEYWORD_ONLY if field.kw_only else inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=inspect.Parameter.empty if (default := _default(field)) is MISSING else default,
            )
            for field in dataclasses.fields(owner)
        ]
        return inspect.Signature(parameters)


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Record:
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    __signature__ = _Signature()

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # else dataclass makes one, slowly
        dataclasses.dataclass(cls, init=False, repr=False, eq=False)

    if not TYPE_CHECKING:  # which derives a better one from the fields

        def __init__(self, /, *args: Any, **kwargs: Any) -> None:
            fields = self.__dataclass_fields__
            given = dict(zip(self.__match_args__, args, strict=False), **kwargs)
            values = {name: given[name] if name in given else _default(field) for name, field in fields.items()}
            missing = any(value is MISSING for value in values.values())
            if missing or len(given) != len(args) + len(kwargs) or given.keys() - fields:
                try:
                    self.__signature__.bind(*args, **kwargs)
                except TypeError as error:
                    raise TypeError(f"{type(self).__name__}(): {error}") from None
            self.__dict__.update(values)

    def __setattr__(self, name: str, value: object) -> None:
        self.__delattr__(name)

    def __delattr__(self, name: str) -> None:
        raise dataclasses.FrozenInstanceError(f"a {type(self).__name__} cannot change; use dataclasses.replace")

    def _compared(self) -> tuple[Any, ...]:
        return tuple(getattr(self, field.name) for field in dataclasses.fields(self) if field.compare)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and type(other) is type(self) and self._compared() == other._compared()

    def __hash__(self) -> int:
        return hash(self._compared())

    def __repr__(self) -> str:
        fields = ", ".join(f"{field.name}={getattr(self, field.name)!r}" for field in dataclasses.fields(self))
        return f"{type(self).__qualname__}({fields})"
