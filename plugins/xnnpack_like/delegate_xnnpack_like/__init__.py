"""xnnpack_like: a delegate_sdk backend with SIMD CPU kernels."""

from dataclasses import dataclass
from typing import Any

from delegate_sdk.hooks import Backend, Decline, Executable, Payload, Qdq, Tolerance, hookimpl
from delegate_sdk.ir import Graph, Node
from delegate_xnnpack_like import executable, fusion, lowerings, schedule

__all__: list[str] = []


@dataclass(repr=False, eq=False)
class Options:
    """For `lower`."""

    winograd: bool = True  # faster 3x3 convolutions, for more memory and, in float, more rounding


@hookimpl
def delegate_backend() -> Backend:
    # Sums are reordered and transcendentals approximated, so errors scale with the operands, not the result.
    tolerance = Tolerance(rtol=1e-4, atol=1e-4, steps=1)
    return Backend("xnnpack_like", "0.1.0", options=Options, tolerance=tolerance, package="delegate-xnnpack-like")


@hookimpl
def delegate_qdq() -> Qdq:
    return Qdq(folded=True, explicit=True, edge="inside")


@hookimpl
def delegate_partition(node: Node) -> bool | Decline:
    lowering = lowerings.lowering_for(node)
    return lowering if isinstance(lowering, Decline) else True


@hookimpl
def delegate_optimize(graph: Graph) -> Graph:
    fusion.fuse_chains(graph)
    return graph


@hookimpl
def delegate_serialize(graph: Graph, options: Options) -> bytes:
    return schedule.write(graph, options.winograd)


@hookimpl
def delegate_load(graph: Graph, payload: Payload, threads: int, shared: dict[Any, Any]) -> Executable:
    return executable.Native(graph, schedule.read(graph, payload).winograd, threads, shared)
