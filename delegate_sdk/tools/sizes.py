"""Chooses sizes for a method's dynamic dimensions, where the user gave none."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from delegate_sdk.errors import GraphError, InputError
from delegate_sdk.format.program import Method, Step, Variant
from delegate_sdk.ir import dims
from delegate_sdk.ir.signature import Guard

_MOST = 4096  # the search stops at this size


def dimensions(method: Method) -> dict[str, dims.Symbol]:
    return {symbol.name: symbol for value in method.inputs for dim in value.shape for symbol in dims.symbols(dim)}


def check_sizes(methods: Sequence[Method], given: Mapping[str, int]) -> None:
    known = [symbol for method in methods for symbol in dimensions(method).values()]
    for name, size in given.items():
        if not (named := [symbol for symbol in known if symbol.name == name]):
            names = ", ".join(dict.fromkeys(symbol.name for symbol in known)) or "none"
            raise InputError(f"the model has no dimension called {name}; it has {names}")
        if not any(symbol.low <= size and (symbol.high is None or size <= symbol.high) for symbol in named):
            low, high = named[0].low, named[0].high
            raise InputError(f"{name} must be {f'at least {low}' if high is None else f'from {low} to {high}'}")


def choose_sizes(method: Method, variant: Variant, given: Mapping[str, int]) -> tuple[dict[str, int], str]:
    """Small sizes that the variant can run with, and ""; or else the least ones, and what stands in the way.

    Sizes that run without a warning come first.
    """
    fixed, signature = {**given, **variant.sizes}, method.signature
    if cautions := [caution for caution in signature.cautions if dims.substitute(caution.condition, fixed) != 0]:
        sizes, problem = _search(method, variant, fixed, [*signature.guards, *cautions])
        if not problem:
            return sizes, ""
    return _search(method, variant, fixed, signature.guards)


def _search(
    method: Method, variant: Variant, fixed: Mapping[str, int], guards: Sequence[Guard]
) -> tuple[dict[str, int], str]:
    def problem(sizes: Mapping[str, int]) -> str:
        return _unmet_guard(guards, sizes) or _type_error(variant, sizes)

    symbols = dimensions(method)
    free = [symbol for name, symbol in symbols.items() if name not in fixed]
    least = {name: fixed.get(name, max(symbol.low, 1)) for name, symbol in symbols.items()}
    if not symbols or not (why := problem(least)):
        return least, ""
    found = next((sizes for sizes in _growing(guards, free, least) if not _type_error(variant, sizes)), None)
    if found is None:  # what is still wrong at large sizes is the fault of the given ones
        return least, problem(least | {s.name: min(max(_MOST, s.low), s.high or _MOST + s.low) for s in free}) or why
    for symbol in free:  # an image that must grow need not take its batch along
        lower = [n for n in (least[symbol.name], 2) if least[symbol.name] <= n < found[symbol.name]]
        found = next((smaller for n in lower if not problem(smaller := found | {symbol.name: n})), found)
    return found, ""


def _growing(guards: Sequence[Guard], free: Sequence[dims.Symbol], least: dict[str, int]) -> Iterator[dict[str, int]]:
    """Sizes that meet the guards: all equal, and then all different, since export may have assumed that."""
    for spread in (0, 1, -1)[: 3 if free[1:] else len(free)]:
        size = 2
        while size <= _MOST:
            wanted = {symbol: max(size + spread * index, least[symbol.name]) for index, symbol in enumerate(free)}
            sizes = least | {symbol.name: min(n, symbol.high or n) for symbol, n in wanted.items()}
            if _unmet_guard(guards, sizes):
                size += 1
            else:
                yield sizes
                size *= 2  # checking a graph costs far more than checking its guards


def _unmet_guard(guards: Sequence[Guard], sizes: Mapping[str, int]) -> str:
    for guard in guards:
        with contextlib.suppress(GraphError):  # a division by zero
            if dims.substitute(guard.condition, sizes):
                continue
        return f"the model was exported for sizes where {guard.text}"
    return ""


def _type_error(variant: Variant, sizes: Mapping[str, int]) -> str:
    try:
        for step in variant.steps:
            if isinstance(step, Step) and step.payload.keep_graph:
                step.graph.copy(sizes).verify()
    except GraphError as error:
        return str(error)
    return ""
