"""The payload's own FlatBuffer."""

import struct
from typing import NamedTuple

import flatbuffers

from delegate_sdk import FormatError
from delegate_sdk.hooks import Decline, Payload
from delegate_sdk.ir import Graph
from delegate_xnnpack_like import fusion, lowerings
from delegate_xnnpack_like import schedule_generated as fb

VERSION = 1


class Schedule(NamedTuple):
    winograd: bool


def _rules(graph: Graph) -> list[str]:
    """Raises unless every node has kernels: native code trusts what the rules accept."""
    names = []
    for node in graph.nodes:
        chain = fusion.chain_in(node)
        answer = chain if isinstance(chain, Decline) else lowerings.lowering_for(chain.head)
        if isinstance(answer, Decline):
            raise FormatError(f"xnnpack_like cannot run {node.name}: {answer.reason}; lower the model again")
        assert not isinstance(chain, Decline)
        names.append(chain.head.op.name)
    return names


def write(graph: Graph, winograd: bool) -> bytes:
    builder = flatbuffers.Builder(256)
    builder.Finish(fb.ScheduleT(VERSION, winograd, _rules(graph)).Pack(builder), b"XNNL")
    return bytes(builder.Output())


def read(graph: Graph, payload: Payload) -> Schedule:
    try:
        table = fb.Schedule.GetRootAs(payload.data)
        if payload.data[4:8] == b"XNNL" and table.Version() > VERSION:
            raise FormatError(f"the payload has schedule version {table.Version()}; upgrade delegate-xnnpack-like")
        whole = payload.data[4:8] == b"XNNL" and payload.keep_graph and table.RulesLength() == len(graph.nodes)
        if whole and all(table.Rules(i) == name.encode() for i, name in enumerate(_rules(graph))):
            return Schedule(bool(table.Winograd()))
    except (struct.error, TypeError, ValueError, IndexError):
        pass
    raise FormatError("the xnnpack_like schedule does not match its graph; lower the model again")
