"""Shape buckets: the sizes for which a dynamic method gets a variant with static shapes."""

import itertools
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

from delegate_sdk.errors import DelegateError, GraphError
from delegate_sdk.ir import Graph, Value, dims
from delegate_sdk.ir.formulas import with_derived
from delegate_sdk.ir.signature import Signature

Buckets: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]
_FORMS = "as in buckets={'batch': [1, 8]}, buckets=[{'batch': 1, 'length': 16}] or buckets=[{'x': (8, 64)}]"


def resolve_buckets(
    buckets: Buckets | None, methods: Mapping[str, tuple[Graph, Signature]]
) -> dict[str, list[dict[str, int]]]:
    """For each method, the sizes of its named dimensions in each bucket that mentions it."""
    inputs = {name: graph.inputs[: signature.arguments.leaves] for name, (graph, signature) in methods.items()}
    values = [value for group in inputs.values() for value in group]
    named = {name for value in values for name in _symbols(value)}
    shaped = {value.name for value in values if not value.type.is_static}
    found: dict[str, list[dict[str, int]]] = {name: [] for name in methods}
    for bucket in _listed(buckets, named):
        for key, given in bucket.items():
            if key not in named | shaped:
                raise DelegateError(
                    f"a bucket names {key!r}, but the model's dynamic dimensions are {sorted(named)} and its dynamic "
                    f"inputs {sorted(shaped)}; name those, or export with dynamic_shapes"
                )
            is_shape = isinstance(given, list | tuple) and all(map(_is_size, given))
            if not ((key in named and _is_size(given)) or (key in shaped and is_shape)):
                needed = "an integer" if key in named else "a shape"
                raise DelegateError(f"a bucket gives {given!r} for {key}, which needs {needed}, {_FORMS}")
        for name, (_, signature) in methods.items():
            sizes = _sizes(bucket, name, inputs[name], signature)
            if sizes and sizes not in found[name]:
                found[name].append(sizes)
    return found


def _is_size(given: object) -> bool:
    return isinstance(given, Integral) and not isinstance(given, bool)


def _symbols(value: Value) -> dict[str, dims.Symbol]:
    return {symbol.name: symbol for dim in value.shape for symbol in dims.symbols(dim)}


def _listed(buckets: Buckets | None, named: set[str]) -> list[Mapping[str, Any]]:
    """A dict of choices stands for every combination of them."""
    if buckets is None:
        return []
    if isinstance(buckets, Mapping):
        choices = []
        for key, given in buckets.items():
            several = isinstance(given, list | tuple | range) and (key in named or not all(map(_is_size, given)))
            if several and not given:
                raise DelegateError(f"the buckets list no size for {key}; list some, {_FORMS}")
            choices.append(given if several else [given])
        return [dict(zip(buckets, sizes, strict=True)) for sizes in itertools.product(*choices)]
    if isinstance(buckets, list | tuple) and len(named) == 1 and all(map(_is_size, buckets)):
        return [dict.fromkeys(named, size) for size in buckets]
    if not isinstance(buckets, list | tuple) or not all(isinstance(bucket, Mapping) for bucket in buckets):
        raise DelegateError(f"buckets name sizes, {_FORMS}; got {buckets!r}, for the dimensions {sorted(named)}")
    return list(buckets)


def _sizes(bucket: Mapping[str, Any], method: str, inputs: Sequence[Value], signature: Signature) -> dict[str, int]:
    symbols = {name: symbol for value in inputs for name, symbol in _symbols(value).items()}
    sizes = {key: int(size) for key, size in bucket.items() if key in symbols and _is_size(size)}
    shapes = [(v, tuple(bucket[v.name])) for v in inputs if _symbols(v) and not _is_size(bucket.get(v.name, 0))]
    if not sizes and not shapes:
        return {}

    def refusal(problem: str) -> DelegateError:
        return DelegateError(f"the bucket {dict(bucket)} does not fit {method}: {problem}")

    for value, shape in shapes:
        for dim, size in zip(value.shape, shape, strict=False):
            names = {symbol.name for symbol in dims.symbols(dim)}
            if len(names) == 1:  # export allows a multiple of one named dimension, plus a constant
                offset, unit = (dims.substitute(dim, dict.fromkeys(names, n)) for n in (0, 1))
                assert isinstance(offset, int) and isinstance(unit, int)
                sizes.setdefault(names.pop(), (int(size) - offset) // max(unit - offset, 1))
    for value, shape in shapes:
        if value.type.substitute(sizes).shape != shape:
            raise refusal(f"{value.name} has the shape {list(value.shape)}, which cannot be {list(shape)} here")
    if missing := sorted(symbols.keys() - sizes.keys()):
        raise refusal(f"it leaves {', '.join(missing)} open; give every dynamic dimension a size")
    for name, (_, low, high) in symbols.items():
        if sizes[name] < low or (high is not None and sizes[name] > high):
            allowed = f"at least {low}" if high is None else f"from {low} to {high}"
            raise refusal(f"{name} must be {allowed}; export with wider bounds to allow {sizes[name]}")
    try:
        known = with_derived(sizes, signature.derived)
    except GraphError as error:
        raise refusal(str(error)) from None
    for guard in signature.guards:
        if dims.substitute(guard.condition, known) == 0:
            raise refusal(f"it was exported for sizes where {guard.text}")
    return {name: sizes[name] for name in symbols}
