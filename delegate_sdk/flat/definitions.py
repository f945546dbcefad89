"""What the text of a `.fbs` file defines."""

import enum
import re
import struct
from typing import NamedTuple

_NAMES = {
    "?": "bool", "b": "byte int8", "B": "ubyte uint8", "h": "short int16", "H": "ushort uint16", "i": "int int32",
    "I": "uint uint32", "q": "long int64", "Q": "ulong uint64", "f": "float float32", "d": "double float64",
}  # fmt: skip
_CODES = {name: code for code, names in _NAMES.items() for name in names.split()}
_DECLARATION = re.compile(r"\b(table|struct|enum|union)\s+(\w+)\s*(?::\s*(\w+))?([^{};]*)\{([^}]*)\}")
_FIELD = re.compile(r"\s*(\w+)\s*:\s*(\[?)\s*([\w.]+)\s*\]?\s*(?:=\s*([\w.+-]+))?\s*(?:\((.*)\))?\s*", re.S)


class Form(enum.IntEnum):
    """How a field is stored: a scalar in its table, and the others behind an offset."""

    SCALAR = 0
    TABLE = 1
    UNION = 2
    STRING = 3
    BYTES = 4
    NUMBERS = 5
    STRINGS = 6
    TABLES = 7


class Field(NamedTuple):
    name: str
    form: Form
    item: str  # the name of its type, or of its items'
    scalar: struct.Struct  # the field or one item, as it is stored
    default: object
    required: bool = False
    nested: str = ""  # the root table of the FlatBuffer that its bytes hold


class Definitions(NamedTuple):
    tables: dict[str, list[Field]]  # fields are in the order of their slots
    enums: dict[str, dict[str, int]]  # and unions
    root: str
    identifier: bytes


def parse(text: str) -> Definitions:
    text = re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.S)
    declared, codes = _DECLARATION.findall(text), dict(_CODES)
    kinds = {name: kind for kind, name, *_ in declared}
    enums: dict[str, dict[str, int]] = {}
    for kind, name, base, attributes, body in declared:
        if kind == "struct":
            raise ValueError(f"{name} is a struct; make it a table")
        if re.search(r"\bbit_flags\b", attributes):  # its members would be positions, not values
            raise ValueError(f"{name} is a bit_flags enum; make its fields integers, or a bool for each flag")
        if kind != "table":
            enums[name] = _members(body, first=int(kind == "union"))
            codes |= {name: _CODES[base]} if kind == "enum" else {}
    tables = {
        name: [field for line in body.split(";") if line.strip() for field in _fields(line, kinds, codes, enums)]
        for kind, name, *_, body in declared
        if kind == "table"
    }
    roots, identifiers = re.findall(r"root_type\s+(\w+)", text), re.findall(r'file_identifier\s+"(.{4})"', text)
    if not roots or roots[-1] not in tables:
        raise ValueError("the schema has no root_type; name one of its tables so")
    return Definitions(tables, enums, roots[-1], identifiers[-1].encode() if identifiers else b"")


def _members(body: str, first: int) -> dict[str, int]:
    members, number = {}, first
    for name, given in re.findall(r"(\w+)\s*(?:=\s*(-?\w+))?", body):
        members[name] = number = int(given, 0) if given else number
        number += 1
    return members


def _fields(line: str, kinds: dict[str, str], codes: dict[str, str], enums: dict[str, dict[str, int]]) -> list[Field]:
    if not (found := _FIELD.fullmatch(line)) or re.search(r"\bid\s*:", found[5] or ""):
        raise ValueError(f"cannot follow the field {line.strip()!r}; write name: type = default (attributes), in order")
    name, vector, item, default, attributes = found.groups("")
    item = item.rpartition(".")[2]
    required, nested = "required" in attributes, "".join(re.findall(r'nested_flatbuffer\s*:\s*"(\w+)"', attributes))
    scalar, byte = struct.Struct(f"<{codes.get(item, 'I')}"), struct.Struct("<B")
    if vector and codes.get(item) == "B" and item not in enums:
        return [Field(name, Form.BYTES, item, scalar, b"", required, nested)]
    if vector and (item in codes or item == "string" or kinds.get(item) == "table"):
        form = Form.NUMBERS if item in codes else Form.STRINGS if item == "string" else Form.TABLES
        return [Field(name, form, item, scalar, (), required)]
    if vector or not (item in codes or item in kinds or item == "string"):
        raise ValueError(f"the field {name} is of the type {item}, which the text does not define, or is many unions")
    if item in codes:
        return [Field(name, Form.SCALAR, item, scalar, _default(default, codes[item], enums.get(item, {})))]
    if item == "string":
        return [Field(name, Form.STRING, item, byte, "", required)]
    if kinds[item] == "table":
        return [Field(name, Form.TABLE, item, scalar, None, required)]
    return [Field(f"{name}_type", Form.SCALAR, item, byte, 0), Field(name, Form.UNION, item, scalar, None, required)]


def _default(text: str, code: str, members: dict[str, int]) -> object:
    if text in members or text == "null":
        return members.get(text)
    return text in ("true", "1") if code == "?" else float(text or 0) if code in "fd" else int(text or "0", 0)
