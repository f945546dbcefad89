"""FlatBuffers by their schema's text: a checked reader and a writer, with no generated code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from delegate_sdk.errors import FormatError, GraphError
from delegate_sdk.flat.decoder import decode
from delegate_sdk.flat.definitions import parse


class Schema:
    """Reads and writes the FlatBuffers that the text of a `.fbs` file defines.

    It takes tables, enums, unions, scalars, strings and vectors; a struct or a `bit_flags` enum raises ValueError.
    """

    def __init__(self, text: str) -> None:
        self._definitions = parse(text)

    @property
    def enums(self) -> dict[str, dict[str, int]]:
        """The number of each member of each enum and union, as in `schema.enums["Colour"]["Blue"]`."""
        return {name: dict(members) for name, members in self._definitions.enums.items()}

    def read(self, data: bytes) -> Any:
        """The root table, with each field as an attribute. Every offset is checked; damage raises FormatError.

        An enum is a number, a vector a tuple, and `[ubyte]` is bytes. A union `u` also gives the number `u_type`.
        """
        try:
            return decode(bytes(data), self._definitions)
        except (GraphError, UnicodeDecodeError) as error:
            # A field or a kind that is unknown here looks the same as damage.
            raise FormatError(
                f"the payload is damaged or too new: {error}; lower the model again, or upgrade the backend"
            ) from None

    def write(self, root: Mapping[str, Any]) -> bytes:
        """A table is a dict, in which fields may be left out or None.

        An enum is a member's name or number, and a union is a pair: its table's name, and that table.
        """
        from delegate_sdk.flat.encoder import encode  # a session never needs the flatbuffers package

        return encode(root, self._definitions)
