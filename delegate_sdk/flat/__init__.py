"""FlatBuffers by their schema's text: a checked reader and a writer, with no generated code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from delegate_sdk.errors import FormatError, GraphError
from delegate_sdk.flat.decoder import decode
from delegate_sdk.flat.definitions import parse


class Schema:
    """Reads and writes the FlatBuffers that the text of a `.fbs` file defines.

    It takes tables, enums, unions, scalars, strings and vectors; a struct raises ValueError.
    """

    def __init__(self, text: str) -> None:
        self._definitions = parse(text)

    def read(self, data: bytes) -> Any:
        """The root table, with each field as an attribute. Every offset is checked; damage raises FormatError.

        An enum is a number, a vector a tuple, and `[ubyte]` is bytes. A union `u` also gives the number `u_type`.
        """
        try:
            return decode(bytes(data), self._definitions)
        except (GraphError, UnicodeDecodeError) as error:
            raise FormatError(f"the payload is damaged: {error}; lower the model again") from None

    def write(self, root: Mapping[str, Any]) -> bytes:
        """A table is a dict, in which fields may be left out or None.

        An enum is a member's name or number, and a union is a pair: its table's name, and that table.
        """
        from delegate_sdk.flat.encoder import encode  # a session never needs the flatbuffers package

        return encode(root, self._definitions)
