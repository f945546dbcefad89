"""Prints a C header that reads the FlatBuffers of the given .fbs files, through delegate_backend.h's checked reader.

With --layouts it also lists each table's fields, for runtime/src/structure.c.
"""

import argparse
import math
from pathlib import Path

from delegate_sdk.flat.definitions import Definitions, Field, Form, parse


def accessor(table: str, slot: int, field: Field) -> str:
    code, size, default = field.scalar.format[1], field.scalar.size, field.default
    if field.form == Form.SCALAR and isinstance(default, float):
        spelled = repr(default).replace("inf", "INFINITY") if math.isinf(default) else repr(default)
        kind, call = "double", f"dlg_field_real(t, {slot}, {size}, {spelled})"
    elif field.form == Form.SCALAR:
        kind, call = "int64_t", f"dlg_field_{'int' if code.islower() else 'uint'}(t, {slot}, {size}, {default:d})"
    elif field.form in (Form.TABLE, Form.UNION):
        kind, call = "dlg_table", f"dlg_field_table(t, {slot})"
    elif field.form == Form.STRING:
        kind, call = "const char *", f"dlg_field_string(t, {slot})"
    else:
        kind, call = "dlg_vector", f"dlg_field_vector(t, {slot}, {size})"
    return f"static inline {kind} {table}_{field.name}(dlg_table t) {{ return {call}; }}".replace("* ", "*")


def layouts(schema: Definitions) -> list[str]:
    rows = []
    for table, fields in schema.tables.items():
        rows.append(f'    {{"{table}", (const Row[]){{ \\')
        for f in fields:
            inner = f.nested or (f.item if f.item in schema.tables else "")
            form, detail = "NESTED" if f.nested else f.form.name, f"{inner}_TABLE" if inner else f.scalar.size
            required = f'"{f.name}"' if f.required else "NULL"
            rows.append(f"        {{{required}, {form}, {detail}}}, \\")
        rows.append("        {0}}}, \\")
    return ["enum {", *(f"    {table}_TABLE," for table in schema.tables), "};", "#define LAYOUTS \\", *rows, ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemas", nargs="+", type=Path)
    parser.add_argument("--layouts", action="store_true")
    arguments = parser.parse_args()
    schema = parse("".join(path.read_text() for path in arguments.schemas))
    lines = [f"/* Written by `make generate` from {', '.join(path.name for path in arguments.schemas)}. */"]
    lines += ["#pragma once", "#include <math.h>", "", '#include "delegate_backend.h"', ""]
    for name, members in schema.enums.items():
        listed = [f"    {name}_{member} = {number}," for member, number in members.items()]
        lines += ["enum {", *listed, f"    {name}_COUNT", "};"]
    for table, fields in schema.tables.items():
        lines += ["", *(accessor(table, slot, field) for slot, field in enumerate(fields))]
    print("\n".join([*lines, *(["", *layouts(schema)] if arguments.layouts else [])]))


if __name__ == "__main__":
    main()
