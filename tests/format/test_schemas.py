"""`Schema`: the reader and the writer that plugins use for their own FlatBuffers."""

import contextlib
import json
import math
import struct
import subprocess
from pathlib import Path

import flatbuffers
import pytest
from support.c_builds import require
from support.flat_tables import as_dicts

from delegate_sdk import FormatError
from delegate_sdk.hooks import Schema

ROOT = Path(__file__).parents[2]
TEXT = """
namespace test;  // a comment; with a { brace
enum Colour : short { Red = -1, Green, Blue = 7 }
table Circle { radius: float = 1.5; }
table Square { sides: [ushort]; }
union Figure { Circle, Square }
/* Another. */
table Picture {
  title: string (required);
  colour: Colour = Green;
  palette: [Colour];
  figure: Figure;
  inner: [Picture];
  words: [string];
  data: [ubyte];
  lowest: double = -inf;
  shift: double;
  shown: bool = true;
  big: uint64;
}
root_type Picture;
file_identifier "PICT";
"""
SCHEMA = Schema(TEXT)
FULL = {
    "title": "é",
    "colour": "Blue",
    "palette": ["Red", 7],
    "figure": ("Square", {"sides": [3, 65535]}),
    "inner": [{"title": "", "figure": ("Circle", {}), "shown": False, "shift": -0.0, "words": None}],
    "words": ["a", "bc"],
    "data": b"\1\2\3",
    "big": 2**64 - 1,
}


def test_what_is_written_is_read():
    picture = SCHEMA.read(SCHEMA.write(FULL))
    (inner,) = picture.inner
    assert (picture.title, picture.colour, picture.palette) == ("é", SCHEMA.enums["Colour"]["Blue"], (-1, 7))
    assert (picture.figure_type, picture.figure.sides, picture.words) == (2, (3, 65535), ("a", "bc"))
    assert (picture.data, picture.big, picture.lowest, picture.shown) == (b"\1\2\3", 2**64 - 1, -math.inf, True)
    assert (inner.colour, inner.figure.radius, inner.shown, inner.words) == (0, 1.5, False, ())
    assert repr(inner.shift) == "-0.0"


def test_enums_and_unions_give_their_numbers():
    SCHEMA.enums["Colour"].clear()  # a caller's change must not reach the writer
    assert SCHEMA.enums == {"Colour": {"Red": -1, "Green": 0, "Blue": 7}, "Figure": {"Circle": 1, "Square": 2}}


def test_a_field_from_a_later_schema_asks_for_an_upgrade():
    later = Schema(TEXT.replace("big: uint64;", "big: uint64; added: int;"))
    with pytest.raises(FormatError, match="upgrade the backend"):
        SCHEMA.read(later.write({"title": "", "added": 1}))


def test_nested_bytes_are_aligned_for_any_field():
    for title in ("", "a", "abcde", "abcdefghi"):
        assert SCHEMA.write({"title": title, "data": b"MARK1"}).index(b"MARK1") % 16 == 0


def test_flatc_takes_our_schemas_and_reads_what_we_write(tmp_path):
    require("flatc")
    ours = [*ROOT.glob("delegate_sdk/format/schema/*.fbs"), *ROOT.glob("plugins/*/delegate_*/*.fbs")]
    subprocess.run(["flatc", "--cpp", "--no-warnings", "-o", tmp_path, *ours], check=True)
    (tmp_path / "test.fbs").write_text(TEXT)
    (tmp_path / "test.bin").write_bytes(SCHEMA.write(FULL))
    subprocess.run(["flatc", "--json", "--strict-json", "test.fbs", "--", "test.bin"], cwd=tmp_path, check=True)
    read = json.loads((tmp_path / "test.json").read_text())
    assert (read["palette"], read["figure_type"], read["figure"]) == (["Red", "Blue"], "Square", {"sides": [3, 65535]})
    assert (read["title"], read["data"], read["inner"][0]["shown"], read["big"]) == ("é", [1, 2, 3], False, 2**64 - 1)


def test_damage_is_a_format_error():
    data, whole = SCHEMA.write(FULL), as_dicts(SCHEMA.read(SCHEMA.write(FULL)))
    for at in range(len(data)):
        with contextlib.suppress(FormatError):
            assert as_dicts(SCHEMA.read(data[:at])) == whole  # only padding was cut off
        for byte in (0, 0x84, 0xFF):
            with contextlib.suppress(FormatError):
                SCHEMA.read(data[:at] + bytes([byte]) + data[at + 1 :])


def test_shared_tables_cannot_multiply_the_work():
    builder, inner = flatbuffers.Builder(), []
    for _ in range(50):  # 2**50 leaves, if each reference were followed
        builder.StartVector(4, len(inner), 4)
        for offset in inner:
            builder.PrependUOffsetTRelative(offset)
        items = builder.EndVector()
        builder.StartObject(1)
        builder.PrependUOffsetTRelativeSlot(0, items, 0)
        inner = [builder.EndObject()] * 2
    builder.Finish(inner[0])
    with pytest.raises(FormatError, match="share or overlap"):
        Schema("table Tree { items: [Tree]; } root_type Tree;").read(builder.Output())


@pytest.mark.parametrize("length", [1000, 2**31, 2**32 - 1])
@pytest.mark.parametrize("fields", [{"title": "", "palette": [7] * 3}, {"title": "abc"}], ids=["vector", "string"])
def test_a_length_past_the_end_is_refused(fields, length):
    with pytest.raises(FormatError, match="leads outside"):
        SCHEMA.read(SCHEMA.write(fields).replace(struct.pack("<I", 3), struct.pack("<I", length)))


@pytest.mark.parametrize(
    ("root", "message"),
    [
        ({}, "needs its field title"),
        ({"titel": ""}, "no field 'titel'"),
        ({"title": "", "colour": "Pink"}, "no member"),
    ],
)
def test_a_slip_in_what_is_written_is_named(root, message):
    with pytest.raises(ValueError, match=message):
        SCHEMA.write(root)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("struct P { x: int; } table T { p: P; } root_type T;", "P is a struct"),
        ("table T { a: int (id: 1); b: int (id: 0); } root_type T;", "in order"),
        ("table T { a: Other; } root_type T;", "does not define"),
        ("enum E : ubyte (bit_flags) { A, B } table T { e: E; } root_type T;", "bit_flags"),
        ("table T { a: int; }", "no root_type"),
    ],
)
def test_a_schema_that_would_be_misread_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        Schema(text)
