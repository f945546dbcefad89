"""The payload's own FlatBuffer."""

import contextlib
import struct
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

from delegate_sdk import FormatError
from delegate_sdk.hooks import Decline, Payload
from delegate_sdk.ir import Graph
from delegate_xnnpack_like import fusion, lowerings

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
    import flatbuffers

    from delegate_xnnpack_like import schedule_generated as fb

    builder = flatbuffers.Builder(256)
    builder.Finish(fb.ScheduleT(VERSION, winograd, _rules(graph)).Pack(builder), b"XNNL")
    return bytes(builder.Output())


def _decode(data: bytes) -> tuple[int, bool, Iterator[bytes]]:
    """The table's fields, read without the flatbuffers package, whose import would be a twentieth of start-up."""

    def number(code: str, at: int) -> int:
        if at < 0:
            raise struct.error
        return int(struct.unpack_from(code, data, at)[0])

    def items(reference: int) -> tuple[int, int]:
        """Where a vector's or a string's items start, and how many there are."""
        at = reference + number("<I", reference)
        return at + 4, number("<I", at)

    def strings(reference: int) -> Iterator[bytes]:
        first, count = items(reference)
        for start, length in map(items, range(first, first + 4 * count, 4)):
            yield data[start : start + length]

    table = number("<I", 0)
    vtable = table - number("<i", table)
    version, winograd, rules = (number("<H", vtable + at) if at < number("<H", vtable) else 0 for at in (4, 6, 8))
    return (
        number("<I", table + version) if version else 0,
        bool(winograd and number("<B", table + winograd)),
        strings(table + rules) if rules else iter(()),
    )


def read(graph: Graph, payload: Payload) -> Schedule:
    if payload.data[4:8] == b"XNNL":
        with contextlib.suppress(struct.error):
            version, winograd, rules = _decode(payload.data)
            if version > VERSION:
                raise FormatError(f"the payload has schedule version {version}; upgrade delegate-xnnpack-like")
            if payload.keep_graph and all(a == b for a, b in zip_longest(rules, map(str.encode, _rules(graph)))):
                return Schedule(winograd)
    raise FormatError("the xnnpack_like schedule does not match its graph; lower the model again")
