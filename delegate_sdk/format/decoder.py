"""FlatBuffers to plain records, with every offset checked. Python's flatbuffers package checks none.

Each table, vector and string is charged its bytes against the buffer's size. Writers share none of them, so a sound
buffer stays within that, and one that shares or overlaps them cannot ask for more work than its size.
"""

import struct
from typing import Any

from delegate_sdk.errors import GraphError
from delegate_sdk.format.layout import TABLES
from delegate_sdk.format.limits import LoadLimits, check_limit

_CODES = {"bool": "?", "ubyte": "B", "int": "i", "uint": "I", "long": "q", "ulong": "Q", "float": "f", "double": "d"}
_SCALARS = {name: struct.Struct(f"<{code}") for name, code in _CODES.items()}
_offset, _signed = _SCALARS["uint"].unpack_from, _SCALARS["int"].unpack_from
# How a field is stored: in its table; or, behind an offset, as a table or as a count and then items.
_SCALAR, _TABLE, _STRING, _BYTES, _NUMBERS, _OFFSETS = range(6)


class _Field:
    def __init__(self, text: str) -> None:
        self.name, _, kind = text.partition(":")
        kind, _, default = kind.partition("=")
        self.item, self.required = kind.strip("[]!"), kind.endswith("!")
        self.scalar = _SCALARS.get(self.item, _SCALARS["uint"])
        self.default: object
        if kind.startswith("[ubyte]"):
            self.form, self.default = _BYTES, b""
        elif kind.startswith("["):
            self.form, self.default = _NUMBERS if self.item in _SCALARS else _OFFSETS, ()
        elif self.item == "string":
            self.form, self.default, self.scalar = _STRING, "", _SCALARS["ubyte"]
        else:
            self.form, self.default = (_SCALAR, int(default or 0)) if self.item in _SCALARS else (_TABLE, None)


_FIELDS = {name: [*map(_Field, fields.split())] for name, fields in TABLES.items()}
_DEFAULTS = {name: {field.name: field.default for field in fields} for name, fields in _FIELDS.items()}


class _Table:
    """Its attributes are the schema's fields."""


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
        self._present: dict[tuple[str, int], list[tuple[str, int, int, Any, int, str]]] = {}

    def table(self, at: int, name: str, depth: int) -> Any:
        """One loop with no calls for most fields, since a large model has a hundred thousand of them."""
        data = self._data
        if depth > self._nesting:
            check_limit(self._decoder.limits, "nesting", depth, "the depth of the file's tables")
        self._budget -= 4
        if self._budget < 0:
            raise GraphError("its tables share or overlap their bytes")
        key = name, at - _signed(data, at)[0]
        if (present := self._present.get(key)) is None:
            present = self._present[key] = self._vtable(*key)
        table = _Table()
        table.__dict__ = record = _DEFAULTS[name].copy()
        for field, offset, form, unpack, item_size, item in present:
            place = at + offset
            if form == _SCALAR:
                (record[field],) = unpack(data, place)
                continue
            place += _offset(data, place)[0]
            if form == _TABLE:
                record[field] = self.table(place, item, depth + 1)
                continue
            (count,) = _offset(data, place)
            end = place + 4 + count * item_size
            if end > len(data):
                raise struct.error
            self._budget -= end - place
            if self._budget < 0:
                raise GraphError("its vectors share or overlap their bytes")
            if form == _STRING:
                record[field] = data[place + 4 : end].decode()
            elif form == _BYTES:
                record[field] = data[place + 4 : end]
            elif form == _NUMBERS and count == 1:
                record[field] = unpack(data, place + 4)
            elif form == _NUMBERS:
                record[field] = struct.unpack_from(f"<{count}{_CODES[item]}", data, place + 4)
            elif count:
                record[field] = self._referred(place, count, item, depth + 1)
        return table

    def _vtable(self, name: str, at: int) -> list[tuple[str, int, int, Any, int, str]]:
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
        return [(f.name, offset, f.form, f.scalar.unpack_from, f.scalar.size, f.item) for f, offset in pairs if offset]

    def _referred(self, at: int, count: int, item: str, depth: int) -> tuple[Any, ...]:
        if item == "Node":
            self._decoder.nodes += count
            check_limit(self._decoder.limits, "nodes", self._decoder.nodes, "the file's nodes")
        read, items = self._string if item == "string" else self.table, []
        for offset in struct.unpack_from(f"<{count}I", self._data, at + 4):
            at += 4
            items.append(read(at + offset, item, depth))
        return tuple(items)

    def _string(self, at: int, name: str, depth: int) -> str:
        end = at + 4 + _offset(self._data, at)[0]
        if end > len(self._data):
            raise struct.error
        self._budget -= end - at
        if self._budget < 0:
            raise GraphError("its strings share or overlap their bytes")
        return self._data[at + 4 : end].decode()
