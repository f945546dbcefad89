"""What the files in schema/ define."""

from pathlib import Path
from types import SimpleNamespace

from delegate_sdk.flat.definitions import parse

_TEXTS = [
    (Path(__file__).with_name("schema") / f"{name}.fbs").read_text("utf-8") for name in ("graph", "payload", "program")
]
PROGRAM = parse("".join(_TEXTS))
PAYLOAD = PROGRAM._replace(root="Payload", identifier=b"DLGP")
Kind, Encoding = (SimpleNamespace(**PROGRAM.enums[name]) for name in ("LiteralKind", "Encoding"))
