"""FlatBuffers to plain records, with every offset checked. Python's flatbuffers package checks none.

Each table, vector and string is charged its bytes against the buffer's size. Writers share none of them, so a sound
buffer stays within that, and one that shares or overlaps them cannot ask for more work than its size.
"""

import struct
from collections.abc import Collection
from typing import Any

from delegate_sdk.errors import GraphError
from delegate_sdk.flat.definitions import Definitions, Form

_offset, _signed = struct.Struct("<I").unpack_from, struct.Struct("<i").unpack_from
_SCALAR, _TABLE, _UNION, _STRING, _BYTES, _NUMBERS, _STRINGS, _TABLES = map(int, Form)
_Present = list[tuple[str, int, int, Any, int, str]]


class Watcher:
    """Sets limits, by raising."""

    nesting = 64

    def too_deep(self, depth: int) -> None:
        raise GraphError(f"its tables nest more than {self.nesting} deep")

    def count(self, table: str, count: int) -> None:
        """Called before so many tables are read."""


def decode(
    data: bytes, definitions: Definitions, watcher: Watcher | None = None, skipped: Collection[tuple[str, str]] = ()
) -> Any:
    """The fields in `skipped`, each with its table's name, are left at their defaults."""
    root, identifier = definitions.root, definitions.identifier
    if identifier and data[4:8] != identifier:
        raise GraphError(f"its {root} lacks the identifier {identifier.decode()}")
    try:
        return _Buffer(data, definitions, watcher or Watcher(), skipped).table(_offset(data, 0)[0], root, 1)
    except struct.error:
        raise GraphError(f"an offset leads outside its {root}") from None


class _Table:
    """Its attributes are the schema's fields."""


class _Buffer:
    """Positions are never negative, so `unpack_from` refuses all that lie outside."""

    def __init__(
        self, data: bytes, definitions: Definitions, watcher: Watcher, skipped: Collection[tuple[str, str]]
    ) -> None:
        self._data, self._definitions, self._watcher, self._skipped = data, definitions, watcher, skipped
        self._budget, self._nesting = len(data), watcher.nesting
        self._vtables: dict[tuple[str, int], tuple[dict[str, Any], _Present]] = {}

    def table(self, at: int, name: str, depth: int) -> Any:
        """One loop with no calls for most fields, since a large model has a hundred thousand of them."""
        data = self._data
        if depth > self._nesting:
            self._watcher.too_deep(depth)
        self._budget -= 4
        if self._budget < 0:
            raise GraphError("its tables share or overlap their bytes")
        key = name, at - _signed(data, at)[0]
        if (vtable := self._vtables.get(key)) is None:
            vtable = self._vtables[key] = self._vtable(*key)
        table = _Table()
        table.__dict__ = record = vtable[0].copy()
        for field, offset, form, scalar, item_size, item in vtable[1]:
            place = at + offset
            if form == _SCALAR:
                (record[field],) = scalar.unpack_from(data, place)
                continue
            place += _offset(data, place)[0]
            if form <= _UNION:
                kind = item if form == _TABLE else self._member(item, record[f"{field}_type"])
                record[field] = self.table(place, kind, depth + 1)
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
                record[field] = scalar.unpack_from(data, place + 4)
            elif form == _NUMBERS:
                record[field] = struct.unpack_from(f"<{count}{scalar.format[1]}", data, place + 4)
            elif count:
                record[field] = self._referred(place, count, item, depth + 1)
        return table

    def _member(self, union: str, number: int) -> str:
        for name, its_number in self._definitions.enums[union].items():
            if its_number == number:
                return name
        raise GraphError(f"a {union} is of the unknown kind {number}")

    def _vtable(self, name: str, at: int) -> tuple[dict[str, Any], _Present]:
        if at < 0:
            raise struct.error
        fields, (size,) = self._definitions.tables[name], struct.unpack_from("<H", self._data, at)
        if size < 4 or size % 2:
            raise GraphError(f"a {name} has a broken list of fields")
        if size > 4 + 2 * len(fields):  # a field that we skipped might change the meaning
            raise GraphError(f"a {name} has fields that its format does not")
        offsets = (*struct.unpack_from(f"<{size // 2 - 2}H", self._data, at + 4), *[0] * len(fields))
        pairs = list(zip(fields, offsets, strict=False))
        if missing := [field.name for field, offset in pairs if field.required and not offset]:
            raise GraphError(f"a {name} lacks its {missing[0]}")
        wanted = ((field, offset) for field, offset in pairs if offset and (name, field.name) not in self._skipped)
        present = [(f.name, offset, int(f.form), f.scalar, f.scalar.size, f.item) for f, offset in wanted]
        return {field.name: field.default for field in fields}, present

    def _referred(self, at: int, count: int, item: str, depth: int) -> tuple[Any, ...]:
        self._watcher.count(item, count)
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
