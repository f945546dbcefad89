"""Fills a backend's options dataclass from what the user gave."""

import dataclasses
import types
import typing
from collections.abc import Collection, Mapping
from typing import Any, Literal

from delegate_sdk.errors import DelegateError, PluginError


def conforms(value: Any, kind: Any) -> bool:
    """Whether `value` is of the annotated type `kind`. An int passes for a float, but a bool for neither."""
    if type(value) is kind:
        return True
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return type(value) in arguments or any(conforms(value, member) for member in arguments)
    if origin is Literal:
        return any(value == choice and type(value) is type(choice) for choice in arguments)
    if origin is tuple and arguments[-1:] == (...,):
        return isinstance(value, tuple | list) and all(conforms(item, arguments[0]) for item in value)
    if kind in (int, float):
        return isinstance(value, int | kind) and not isinstance(value, bool)
    return kind is Any or isinstance(value, origin or kind)


def build_options(backend: str, definition: type, given: Mapping[str, Any] | None) -> Any:
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise DelegateError(f"the options for {backend} must be a dict of names and values, not {given!r}")
    hints = typing.get_type_hints(definition) if given else {}
    fields = [field for field in dataclasses.fields(definition) if field.init]
    known = [field.name for field in fields]
    for name, value in given.items():
        if name not in known:
            raise DelegateError(f"{backend} has no option {name!r} here; it has {', '.join(known) or 'none'}")
        if not conforms(value, hints[name]):
            expected = getattr(hints[name], "__name__", "") if isinstance(hints[name], type) else hints[name]
            raise DelegateError(f"the option {name} of {backend} must be {expected}, not {value!r}")
    for field in fields:
        if field.name not in given and field.default is field.default_factory is dataclasses.MISSING:
            raise DelegateError(
                f"{backend} needs the option {field.name}: options={{{backend!r}: {{{field.name!r}: ...}}}}"
            )
    try:
        return definition(**given)
    except ValueError as error:
        raise DelegateError(f"bad options for {backend}: {error}") from error
    except (DelegateError, MemoryError):
        raise
    except Exception as error:
        raise PluginError(f"the plugin {backend} failed while checking its options: {error!r}") from error


def check_option_owners(options: Mapping[str, Any], backends: Collection[str]) -> None:
    if not isinstance(options, Mapping):
        raise DelegateError(f"options must be a dict from a backend's name to its options, not {options!r}")
    for name in options:
        if name not in backends:
            raise DelegateError(
                f"there are options for {name!r}, which is not among the backends ({', '.join(backends) or 'none'}); "
                "options go under a backend's name, as in {'nnpi_like': {'chunks': 2}}"
            )
