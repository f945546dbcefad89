"""How much a file may ask for."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from delegate_sdk.errors import DelegateError, FormatError, GraphError, InputError
from delegate_sdk.format.parts import ControlStep, Step, Variant
from delegate_sdk.ir import Dim, Graph, Value, dims
from delegate_sdk.ir.deferred import is_deferred
from delegate_sdk.ops import Fused


class LoadLimits(NamedTuple):
    """What `load` refuses at once, before it allocates. The defaults are far above real models."""

    nodes: int = 1_000_000  # in the whole file
    rank: int = 64  # of any tensor; numpy allows no more
    nesting: int = 64  # of the file's tables: arguments, size expressions and fused nodes
    arena_bytes: int = 1 << 36  # for the tensors that one call holds at once, and for state and all-zero weights
    iterations: int = 10_000_000  # of all the loops in one call together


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


class Footprint:
    """How many bytes tensors take at some sizes. A dimension that they leave open counts as its lower bound."""

    def __init__(self, sizes: Mapping[str, int], read_graphs: bool = False) -> None:
        self._sizes, self._read_graphs = sizes, read_graphs
        self._lengths: dict[Dim, int] = {}

    def _length(self, dim: Dim) -> int:
        if dim not in self._lengths:
            try:
                size = dims.substitute(dim, self._sizes)
            except GraphError as error:
                raise InputError(f"the model cannot run with sizes {dict(self._sizes)}: {error}") from None
            self._lengths[dim] = int(max(dims.bounds(size)[0], 0))
        return self._lengths[dim]

    def of(self, value: Value) -> int:
        # An empty axis counts as one: backends make tables as long as the other axes.
        lengths = [max(dim if isinstance(dim, int) else self._length(dim), 1) for dim in value.type.shape]
        return math.prod(lengths) * value.type.dtype.itemsize

    def inside(self, graph: Graph) -> int:
        """Its own inputs and outputs are counted by whatever holds it."""
        if is_deferred(graph) and not self._read_graphs:  # check_workspace stands in
            return 0
        work = [(n.inputs, n.outputs, self.inside(n.op.body) if isinstance(n.op, Fused) else 0) for n in graph.nodes]
        return _peak(work, lambda value: 0 if graph.is_output(value) else self.of(value), ())


def check_arena(variant: Variant, sizes: Mapping[str, int], limits: LoadLimits, read_graphs: bool = False) -> None:
    """Refuses sizes at which the variant's tensors pass `limits.arena_bytes`. Call it before any step plans.

    Bodies, which may never run, and sizes from data are counted when they are met.
    """
    footprint = Footprint(sizes, read_graphs)
    # An empty input is how a number is passed, and nothing is as long as that number.
    inputs = sum(footprint.of(value) for value in variant.inputs if value.shape[1:] != (0,))
    work = [
        (s.inputs, s.outputs, 0 if isinstance(s, ControlStep) else footprint.inside(s.graph)) for s in variant.steps
    ]
    check_held(inputs + _peak(work, footprint.of, variant.outputs), sizes, limits)


def check_held(held: int, sizes: Mapping[str, int], limits: LoadLimits) -> None:
    if held > limits.arena_bytes:
        at = f" at the sizes {dict(sizes)}" if sizes else ""
        check_limit(limits, "arena_bytes", held, f"the bytes of the tensors that a call holds at once{at}")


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
