"""The payloads of release 0.1, which held only a list of rules beside their graph."""

from delegate_sdk import FormatError
from delegate_sdk.hooks import Payload, Schema
from delegate_sdk.ir import Graph
from delegate_xnnpack_like.compiler import chain_of, compile_graph
from delegate_xnnpack_like.options import Options

SCHEDULE = Schema(
    'table Schedule { version: uint; winograd: bool; rules: [string]; } root_type Schedule; file_identifier "XNNL";'
)


def upgrade(graph: Graph, payload: Payload) -> Payload | None:
    if payload.data[4:8] != b"XNNL":
        return None
    schedule = SCHEDULE.read(payload.data)
    rules = tuple(chain_of(node)[0].head.op.name for node in graph.nodes)
    if schedule.version > 1 or not payload.keep_graph or schedule.rules != rules:
        raise FormatError("the xnnpack_like schedule does not match its graph; lower the model again")
    return compile_graph(graph, Options(schedule.winograd))
