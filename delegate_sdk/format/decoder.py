"""FlatBuffers to plain records, with every offset checked. Python's flatbuffers package checks none.

Each table, vector and string is charged its bytes against the buffer's size. Writers share none of them, so a sound
buffer stays within that, and one that shares or overlaps them cannot ask for more work than its size.
"""

import struct
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from delegate_sdk.errors import GraphError
from delegate_sdk.format.layout import TABLES
from delegate_sdk.format.limits import LoadLimits, check_limit

_CODES = {"bool": "?", "ubyte": "B", "int": "i", "uint": "I", "long": "q", "ulong": "Q", "float": "f", "double": "d"}
_SCALARS = {name: struct.Struct(f"<{code}") for name, code in _CODES.items()}
_offset, _signed = _SCALARS["uint"].unpack_from, _SCALARS["int"].unpack_from
# Given the buffer, where the field's offset points, the name of its type or its items', and the depth.
_Follow: TypeAlias = Callable[["_Buffer", int, str, int], Any]


class _Field(NamedTuple):
    name: str
    kind: str
    follow: _Follow | None  # None for a scalar
    required: bool
    default: Any


class Decoder:
    """Decodes the buffers of one file, whose nodes count towards one limit."""

    def __init__(self, limits: LoadLimits) -> None:
        self.limits, self.nodes = limits, 0

    def decode(self, data: bytes, root: str, identifier: bytes) -> Any:
        if data[4:8] != identifier:
            raise GraphError(f"its {root} lacks the identifier {identifier.decode()}")
        try:
            return _Buffer(data, self).table(_offset(data, 0)[0], root, 1)
        except struct.error:
            raise GraphError(f"an offset leads outside its {root}") from None


class _Buffer:
    """Positions are never negative, so `unpack_from` refuses all that lie outside."""

    def __init__(self, data: bytes, decoder: Decoder) -> None:
        self._data, self._decoder, self._budget = data, decoder, len(data)
        self._nesting = decoder.limits.nesting
        self._present: dict[tuple[str, int], list[tuple[str, int, str, _Follow | None]]] = {}

    def table(self, at: int, name: str, depth: int) -> Any:
        data = self._data
        if depth > self._nesting:
            check_limit(self._decoder.limits, "nesting", depth, "the depth of the file's tables")
        self._budget -= 4
        if self._budget < 0:
            raise GraphError("its tables share or overlap their bytes")
        key = name, at - _signed(data, at)[0]
        if key not in self._present:
            self._present[key] = self._vtable(*key)
        record = _DEFAULTS[name].copy()
        for field, offset, kind, follow in self._present[key]:
            place = at + offset
            if follow is None:
                record[field] = _SCALARS[kind].unpack_from(data, place)[0]
            else:
                record[field] = follow(self, place + _offset(data, place)[0], kind, depth + 1)
        return SimpleNamespace(**record)

    def _vtable(self, name: str, at: int) -> list[tuple[str, int, str, _Follow | None]]:
        if at < 0:
            raise struct.error
        fields, (size,) = _FIELDS[name], struct.unpack_from("<H", self._data, at)
        if size < 4 or size % 2:
            raise GraphError(f"a {name} has a broken list of fields")
        if size > 4 + 2 * len(fields):  # a field that we skipped might change the meaning
            raise GraphError(f"a {name} has fields that its format does not")
        offsets = (*struct.unpack_from(f"<{size // 2 - 2}H", self._data, at + 4), *[0] * len(fields))
        pairs = list(zip(fields, offsets, strict=False))
        if missing := [field.name for field, offset in pairs if field.required and not offset]:
            raise GraphError(f"a {name} lacks its {missing[0]}")
        return [(field.name, offset, field.kind, field.follow) for field, offset in pairs if offset]

    def _count(self, at: int, item_size: int) -> int:
        count: int = _offset(self._data, at)[0]
        size = 4 + count * item_size
        if at + size > len(self._data):
            raise struct.error
        self._budget -= size
        if self._budget < 0:
            raise GraphError("its vectors share or overlap their bytes")
        return count

    def octets(self, at: int, kind: str, depth: int) -> bytes:
        return self._data[at + 4 : at + 4 + self._count(at, 1)]

    def string(self, at: int, kind: str, depth: int) -> str:
        return self._data[at + 4 : at + 4 + self._count(at, 1)].decode()

    def scalars(self, at: int, kind: str, depth: int) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{self._count(at, _SCALARS[kind].size)}{_CODES[kind]}", self._data, at + 4)

    def references(self, at: int, kind: str, depth: int) -> tuple[Any, ...]:
        count = self._count(at, 4)
        if kind == "Node":
            self._decoder.nodes += count
            check_limit(self._decoder.limits, "nodes", self._decoder.nodes, "the file's nodes")
        item = self.string if kind == "string" else self.table
        offsets = struct.unpack_from(f"<{count}I", self._data, at + 4)
        return tuple([item(at + 4 * index + offset, kind, depth) for index, offset in enumerate(offsets, 1)])


def _field(text: str) -> _Field:
    name, _, kind = text.partition(":")
    kind, _, default = kind.partition("=")
    item, required = kind.strip("[]!"), kind.endswith("!")
    if kind.startswith("[ubyte]"):
        return _Field(name, item, _Buffer.octets, required, b"")
    if kind.startswith("["):
        return _Field(name, item, _Buffer.scalars if item in _SCALARS else _Buffer.references, required, ())
    if item in _SCALARS:
        return _Field(name, item, None, required, int(default or 0))
    if item == "string":
        return _Field(name, item, _Buffer.string, required, "")
    return _Field(name, item, _Buffer.table, required, None)


_FIELDS = {name: [*map(_field, fields.split())] for name, fields in TABLES.items()}
_DEFAULTS = {name: {field.name: field.default for field in fields} for name, fields in _FIELDS.items()}
