"""Chooses sizes for a method's dynamic dimensions, where the user gave none."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from delegate_sdk.errors import GraphError, InputError
from delegate_sdk.format.parts import Method, Step, Variant
from delegate_sdk.ir import dims, formulas
from delegate_sdk.ir.signature import Guard
from delegate_sdk.tools.outline import controls

_MOST = 4096  # the search stops at this size


def dimensions(method: Method) -> dict[str, dims.Symbol]:
    return {symbol.name: symbol for value in method.inputs for dim in value.shape for symbol in dims.symbols(dim)}


def data_dimensions(variant: Variant) -> list[dims.Symbol]:
    return [symbol for step in controls(variant) for symbol in step.defines]


def completed(method: Method, sizes: Mapping[str, int]) -> dict[str, int]:
    """With the dimensions that follow from `sizes`. Raises GraphError if one has no value there."""
    return formulas.with_derived(sizes, method.signature.derived)


def check_sizes(methods: Sequence[Method], given: Mapping[str, int], from_data: bool = False) -> None:
    """With `from_data`, a size that the data decide may be given too."""
    known = [symbol for method in methods for symbol in dimensions(method).values()]
    measured = [symbol for method in methods for variant in method.variants for symbol in data_dimensions(variant)]
    known += measured if from_data else []
    origins = {symbol.name: "the data" for symbol in measured}
    origins |= {size.name: formulas.text(formula) for method in methods for size, formula in method.signature.derived}
    for name, size in given.items():
        if not (named := [symbol for symbol in known if symbol.name == name]):
            names = ", ".join(dict.fromkeys(symbol.name for symbol in known)) or "none"
            if name in origins:
                raise InputError(f"{name} follows from {origins[name]}, so it cannot be set; those that can: {names}")
            raise InputError(f"the model has no dimension called {name}; it has {names}")
        if not any(symbol.low <= size and (symbol.high is None or size <= symbol.high) for symbol in named):
            low, high = named[0].low, named[0].high
            raise InputError(f"{name} must be {f'at least {low}' if high is None else f'from {low} to {high}'}")


def choose_sizes(method: Method, variant: Variant, given: Mapping[str, int]) -> tuple[dict[str, int], str]:
    """Small sizes that the variant can run with, and ""; or else the least ones, and what stands in the way.

    Sizes that run without a warning come first, and then those that suit every body, though some may never run.
    """
    fixed, signature = {**given, **variant.sizes}, method.signature
    cautions = [caution for caution in signature.cautions if dims.substitute(caution.condition, fixed) != 0]
    for steps in (variant.calls, [step for step in variant.steps if isinstance(step, Step)])[: 1 + variant.has_control]:
        for guards in ([*signature.guards, *cautions], signature.guards)[not cautions :]:
            sizes, problem = _search(method, steps, fixed, guards)
            if not problem:
                return sizes, ""
    return sizes, problem


def _search(
    method: Method, steps: Sequence[Step], fixed: Mapping[str, int], guards: Sequence[Guard]
) -> tuple[dict[str, int], str]:
    def unmet(sizes: Mapping[str, int]) -> str:
        try:
            return _unmet_guard(guards, completed(method, sizes))
        except GraphError as error:
            return str(error)

    def problem(sizes: Mapping[str, int]) -> str:
        return unmet(sizes) or _type_error(steps, completed(method, sizes))

    symbols = dimensions(method)
    free = [symbol for name, symbol in symbols.items() if name not in fixed]
    least = {name: fixed.get(name, max(symbol.low, 1)) for name, symbol in symbols.items()}
    if not symbols or not (why := problem(least)):
        return least, ""
    found = next((sizes for sizes in _growing(unmet, free, least) if not problem(sizes)), None)
    if found is None:  # what is still wrong at large sizes is the fault of the given ones
        return least, problem(least | {s.name: min(max(_MOST, s.low), s.high or _MOST + s.low) for s in free}) or why
    for symbol in free:  # an image that must grow need not take its batch along
        lower = [n for n in (least[symbol.name], 2) if least[symbol.name] <= n < found[symbol.name]]
        found = next((smaller for n in lower if not problem(smaller := found | {symbol.name: n})), found)
    return found, ""


def _growing(
    unmet: Callable[[dict[str, int]], str], free: Sequence[dims.Symbol], least: dict[str, int]
) -> Iterator[dict[str, int]]:
    """Sizes that meet the guards: all equal, and then all different, since export may have assumed that."""
    for spread in (0, 1, -1)[: 3 if free[1:] else len(free)]:
        size = 2
        while size <= _MOST:
            wanted = {symbol: max(size + spread * index, least[symbol.name]) for index, symbol in enumerate(free)}
            sizes = least | {symbol.name: min(n, symbol.high or n) for symbol, n in wanted.items()}
            if unmet(sizes):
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


def _type_error(steps: Sequence[Step], sizes: Mapping[str, int]) -> str:
    try:
        for step in steps:
            if step.payload.keep_graph:
                step.graph.copy(sizes).verify()
    except GraphError as error:
        return str(error)
    return ""
