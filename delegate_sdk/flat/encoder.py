"""Dicts to FlatBuffers."""

from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np

from delegate_sdk.flat.definitions import Definitions, Field, Form

NESTED_ALIGNMENT = 16
_SUFFIXES = {
    "?": "Bool", "b": "Int8", "B": "Uint8", "h": "Int16", "H": "Uint16", "i": "Int32", "I": "Uint32", "q": "Int64",
    "Q": "Uint64", "f": "Float32", "d": "Float64",
}  # fmt: skip


def encode(root: Mapping[str, Any], definitions: Definitions) -> bytes:
    builder = flatbuffers.Builder(1024)
    builder.Finish(_Encoder(builder, definitions).table(definitions.root, root), definitions.identifier or None)
    return bytes(builder.Output())


class _Encoder:
    def __init__(self, builder: Any, definitions: Definitions) -> None:
        self._builder, self._definitions = builder, definitions
        self._slots = {
            table: {field.name: (slot, field) for slot, field in enumerate(fields)}
            for table, fields in definitions.tables.items()
        }

    def table(self, name: str, given: Mapping[str, Any]) -> int:
        builder, slots = self._builder, self._slots[name]
        scalars: list[tuple[int, Field, Any]] = []
        offsets = []
        for key, value in given.items():
            if key not in slots:
                raise ValueError(f"the table {name} has no field {key!r}; it has {', '.join(slots)}")
            slot, field = slots[key]
            if value is None:
                continue
            if field.form == Form.UNION:
                scalars.append((*slots[f"{key}_type"], value[0]))
            if field.form == Form.SCALAR:
                scalars.append((slot, field, value))
            else:
                offsets.append((slot, self._referred(field, value)))
        if missing := [key for key, (_, field) in slots.items() if field.required and given.get(key) is None]:
            raise ValueError(f"the table {name} needs its field {missing[0]}")
        builder.StartObject(len(slots))
        for slot, field, value in sorted(scalars, key=lambda entry: -entry[1].scalar.size):  # the least padding
            number = self._number(field, value)
            # repr tells -0.0 from a default of 0.0.
            default = None if isinstance(number, float) and repr(number) != repr(field.default) else field.default
            getattr(builder, f"Prepend{_SUFFIXES[field.scalar.format[1]]}Slot")(slot, number, default)
        for slot, offset in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        return int(builder.EndObject())

    def _number(self, field: Field, value: Any) -> Any:
        if not isinstance(value, str):
            return value.item() if isinstance(value, np.generic) else value
        members = self._definitions.enums.get(field.item, {})
        if value not in members:
            raise ValueError(f"the field {field.name} is a {field.item}, which has no member {value!r}")
        return members[value]

    def _referred(self, field: Field, value: Any) -> Any:
        builder = self._builder
        match field.form:
            case Form.TABLE:
                return self.table(field.item, value)
            case Form.UNION:
                return self.table(*value)
            case Form.STRING:
                return builder.CreateString(value)
            case Form.BYTES:
                builder.Prep(NESTED_ALIGNMENT, len(value))  # they may be a FlatBuffer themselves
                return builder.CreateByteVector(bytes(value))
            case Form.NUMBERS:
                numbers = [self._number(field, item) for item in value]
                return builder.CreateNumpyVector(np.array(numbers, field.scalar.format))
        is_text = field.form == Form.STRINGS
        items = [builder.CreateString(item) if is_text else self.table(field.item, item) for item in value]
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()
