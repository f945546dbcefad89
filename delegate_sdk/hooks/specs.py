"""The hooks. An implementation may leave out the arguments that it does not need."""

from collections.abc import Sequence
from typing import Any

import pluggy

from delegate_sdk.hooks.answers import Backend, Claim, Payload, Qdq, Region
from delegate_sdk.hooks.executable import Executable
from delegate_sdk.ir import Decline, Graph, Node

PROJECT = "delegate_sdk"
hookimpl = pluggy.HookimplMarker(PROJECT)
_spec = pluggy.HookspecMarker(PROJECT)(firstresult=True)


@_spec
def delegate_backend() -> Backend | None:
    """Describes the backend. Required."""


@_spec
def delegate_qdq(node: Node, options: Any) -> Qdq | None:
    """Says in which forms to offer a node with a quantized operand or result. Default: folded, then explicit."""


@_spec
def delegate_partition(node: Node, graph: Graph, options: Any) -> bool | Claim | Decline | None:
    """Takes the node (True), takes a pattern that holds it (Claim), or says why not (Decline). Required.

    `graph` is the whole model, and must not be changed.
    """


@_spec
def delegate_optimize(graph: Graph, options: Any) -> Graph | Decline | None:
    """Rewrites a region, in place or by returning a new graph. Input and output types must stay as they are."""


@_spec
def delegate_serialize(graph: Graph, options: Any) -> Payload | bytes | Decline | None:
    """Compiles an optimized region. Default: the graph alone. A Decline passes what is at fault to the next backend."""


@_spec
def delegate_link(regions: Sequence[Region], options: Any) -> Sequence[Payload] | None:
    """Sees all of the backend's compiled regions, of every method, and may give each a new payload."""


@_spec
def delegate_load(
    graph: Graph, payload: Payload, threads: int, options: Any, shared: dict[Any, Any]
) -> Executable | None:
    """Loads a payload. Default: the backend's library, or else the reference runtime.

    `shared` is one dict for all of this backend's payloads in a session, for packed weights and thread pools.
    """


@_spec
def delegate_upgrade(graph: Graph, payload: Payload) -> Payload | None:
    """Rewrites a payload that another version of the backend wrote, as it loads and in `delegate upgrade`.

    None keeps it as it is.
    """
