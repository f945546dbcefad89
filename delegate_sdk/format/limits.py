"""How much a file may ask for."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from delegate_sdk.errors import DelegateError, FormatError, GraphError, InputError
from delegate_sdk.format.program import Step, Variant
from delegate_sdk.ir import Dim, Graph, Value, dims
from delegate_sdk.ir.deferred import is_deferred
from delegate_sdk.ops import Fused


class LoadLimits(NamedTuple):
    """What `load` refuses at once, before it allocates. The defaults are far above real models."""

    nodes: int = 1_000_000  # in the whole file
    rank: int = 64  # of any tensor; numpy allows no more
    nesting: int = 64  # of the file's tables: arguments, size expressions and fused nodes
    arena_bytes: int = 1 << 36  # for the tensors that one call holds at once, and for state and all-zero weights


DEFAULT_LIMITS = LoadLimits()


def check_limits(limits: object) -> None:
    if not isinstance(limits, LoadLimits) or not all(type(limit) is int and 0 < limit < 2**63 for limit in limits):
        raise DelegateError(f"limits must be a LoadLimits of positive integers under 2**63, not {limits!r:.200}")


def check_limit(limits: LoadLimits, name: str, found: int, what: str) -> None:
    if found > getattr(limits, name):
        raise FormatError(
            f"{what}: {found}, over the limit of {getattr(limits, name)}; "
            f"if you trust the file, load it with limits=LoadLimits({name}=...), or --limit {name}=N"
        )


def check_arena(variant: Variant, sizes: Mapping[str, int], limits: LoadLimits, read_graphs: bool = False) -> None:
    """Refuses sizes at which the variant's tensors pass `limits.arena_bytes`. Call it before any step plans."""
    known: dict[Dim, int] = {}

    def length(dim: Dim) -> int:
        if dim not in known:
            try:
                size = dims.substitute(dim, sizes)
            except GraphError as error:
                raise InputError(f"the model cannot run with sizes {dict(sizes)}: {error}") from None
            known[dim] = int(max(dims.bounds(size)[0], 0))
        return known[dim]

    def size_of(value: Value) -> int:
        # An empty axis counts as one: backends make tables as long as the other axes.
        lengths = [max(dim if isinstance(dim, int) else length(dim), 1) for dim in value.type.shape]
        return math.prod(lengths) * value.type.dtype.itemsize

    def inside(graph: Graph) -> int:
        """Its own inputs and outputs are counted by whatever holds it."""
        if is_deferred(graph) and not read_graphs:  # check_workspace stands in
            return 0
        work = [(n.inputs, n.outputs, inside(n.op.body) if isinstance(n.op, Fused) else 0) for n in graph.nodes]
        return _peak(work, lambda value: 0 if graph.is_output(value) else size_of(value), ())

    # An empty input is how a number is passed, and nothing is as long as that number.
    inputs = sum(size_of(value) for value in variant.inputs if value.shape[1:] != (0,))
    peak = _peak([(step.inputs, step.outputs, inside(step.graph)) for step in variant.steps], size_of, variant.outputs)
    at = f" at the sizes {dict(sizes)}" if sizes else ""
    check_limit(limits, "arena_bytes", inputs + peak, f"the bytes of the tensors that a call holds at once{at}")


def check_workspace(step: Step, needed: int, sizes: Mapping[str, int], limits: LoadLimits) -> None:
    """For what a library asks for. Where check_arena has counted the graph, copies and scratch may come on top."""
    if is_deferred(step.graph) or needed > max(8 * limits.arena_bytes, 1 << 26):
        at = f" at the sizes {dict(sizes)}" if sizes else ""
        check_limit(limits, "arena_bytes", needed, f"the bytes that {step.backend} needs to work in{at}")


def _peak(
    work: Sequence[tuple[Sequence[Value], Sequence[Value], int]], size_of: Callable[[Value], int], kept: Iterable[Value]
) -> int:
    """The most bytes alive at once, given what each piece of work reads, makes, and needs while it runs."""
    last = {value: index for index, (reads, makes, _) in enumerate(work) for value in (*reads, *makes)}
    last.update(dict.fromkeys(kept, len(work)))
    freed, live, peak = [0] * (len(work) + 1), 0, 0
    for index, (_, makes, scratch) in enumerate(work):
        for value in makes:
            live += (size := size_of(value))
            freed[last[value]] += size
        peak = max(peak, live + scratch)
        live -= freed[index]
    return peak
