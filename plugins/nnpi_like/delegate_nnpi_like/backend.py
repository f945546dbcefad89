"""The hooks."""

import difflib
import math
import warnings
import weakref
from typing import Any

from delegate_nnpi_like import support
from delegate_nnpi_like.executable import Chip
from delegate_nnpi_like.half import use_half
from delegate_nnpi_like.layout import Layout
from delegate_nnpi_like.options import Options
from delegate_nnpi_like.payload import read_schedule, write_schedule
from delegate_nnpi_like.schedule import make_schedule
from delegate_sdk.hooks import Backend, Decline, Executable, Limits, Payload, Qdq, QuantizationNeeds, hookimpl
from delegate_sdk.ir import Graph, Node
from delegate_sdk.passes import (
    EXACT_RULES,
    PRECISION_RULES,
    Replacement,
    constant_folder,
    merge_duplicates,
    parallelize,
    rewrite,
    rule,
)

_fold = constant_folder(math.inf)
_checked_for_overrides: weakref.WeakSet[Graph] = weakref.WeakSet()


@hookimpl
def delegate_backend() -> Backend:
    return Backend(
        "nnpi_like",
        "0.2.0",
        options=Options,
        limits=Limits(static_shapes=True),
        quantization=QuantizationNeeds(float_kernels=True),
        package="delegate-nnpi-like",
    )


@hookimpl
def delegate_qdq(node: Node) -> Qdq:
    return Qdq(explicit=support.weight_problem(node) is None)


@hookimpl
def delegate_partition(node: Node, graph: Graph, options: Options) -> bool | Decline:
    if options.overrides and graph not in _checked_for_overrides:
        _checked_for_overrides.add(graph)
        _warn_of_unknown_overrides(graph, options)
    problem = support.check(node)
    return True if problem is None else problem


def _warn_of_unknown_overrides(graph: Graph, options: Options) -> None:
    """No error, since the name may be that of a node in another method."""
    names = [node.name for node in graph.nodes]
    for name in options.overrides.keys() - names:
        closest = ", ".join(difflib.get_close_matches(str(name), names, 5, 0))
        warnings.warn(f"nnpi_like has an override for {name!r}, but no such node; the closest: {closest}", stacklevel=1)


@rule("convert")
def _narrow_constant(graph: Graph, node: Node) -> Replacement:
    """Also for a weight with several users, which the core's folder leaves alone."""
    return _fold.apply(graph, node) if node.output.dtype.itemsize < node.inputs[0].dtype.itemsize else None


@hookimpl
def delegate_optimize(graph: Graph, options: Options) -> None:
    if options.fp16:
        use_half(graph)
    rewrite(graph, [*EXACT_RULES, *PRECISION_RULES, _narrow_constant])
    merge_duplicates(graph)
    parallelize(graph, options.policy())


@hookimpl
def delegate_serialize(graph: Graph, options: Options) -> bytes:
    return write_schedule(graph, make_schedule(Layout(graph), options.cores), options.cores)


@hookimpl
def delegate_load(graph: Graph, payload: Payload, threads: int, shared: dict[Any, Any]) -> Executable:
    layout = Layout(graph)
    return Chip(layout, read_schedule(layout, payload.data), threads, shared)
