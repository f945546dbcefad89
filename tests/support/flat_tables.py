"""Changes the fields of a FlatBuffer, for tests of what its reader refuses."""

from delegate_sdk.flat.decoder import decode
from delegate_sdk.flat.encoder import encode
from delegate_sdk.format.layout import PAYLOAD, PROGRAM
from support import format_fuzzing


def _lax(definitions):
    """So that a required field can be left out."""
    tables = {name: [f._replace(required=False) for f in fields] for name, fields in definitions.tables.items()}
    return definitions._replace(tables=tables)


def as_dicts(value):
    """What a reader gave, as a writer takes it."""
    if isinstance(value, tuple):
        return [*map(as_dicts, value)]
    return {name: as_dicts(item) for name, item in vars(value).items()} if hasattr(value, "__dict__") else value


def change(root, place, value):
    """Sets the field at a dotted path, through nested payloads."""
    name, _, rest = place.partition(".")
    if name == "payload":
        change(inner := as_dicts(decode(root[name], PAYLOAD)), rest, value)
        root[name] = encode(inner, _lax(PAYLOAD))
    elif rest:
        change(root[int(name) if name.isdigit() else name], rest, value)
    else:
        assert name in root
        root[name] = value


def falsify(path, place, value):
    """Changes one field of a saved file, and makes its checksums true again."""
    table, data = format_fuzzing.split(path.read_bytes())
    change(root := as_dicts(decode(table, PROGRAM)), place, value)
    path.write_bytes(format_fuzzing.sealed(encode(root, PROGRAM), data))
