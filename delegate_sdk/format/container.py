"""The outside of a .dlg file: a header, the program's FlatBuffer, then aligned constants. See docs/format.md."""

import contextlib
import io
import mmap
import os
import stat
import struct
import weakref
from collections.abc import Callable
from typing import NamedTuple

import xxhash

from delegate_sdk.errors import FormatError

MAGIC = b"\x89DLG\r\n\x1a\n"
FORMAT_VERSION = 2
ALIGNMENT = 64
HEADER_SIZE = 64
# Magic, version, the sizes of the padded FlatBuffer and of the data, and their checksums. The header's own follows.
_HEADER = struct.Struct("<8sI4xQQQQ8x")
_BUFFER = 1 << 18  # stays in cache between the read and the checksum

# What other files start with, and what to say of them.
_STRANGERS: tuple[tuple[Callable[[bytes], bool], str], ...] = (
    (lambda head: not head, "is empty; copy or lower it again"),
    (lambda head: MAGIC.startswith(head[:8]), "is cut off inside its header; copy or lower it again"),
    (lambda head: b"DLG" in head[:6], "is damaged, perhaps by a copy in text mode; copy it again as binary"),
    (lambda head: _is_sealed(MAGIC + head[8:]), "is damaged: its magic is wrong; copy or lower it again"),
    (
        lambda head: head.startswith(b"version https://git-lfs"),
        "is a Git LFS pointer, not the model; fetch the model with `git lfs pull`",
    ),
    (
        lambda head: head.startswith(b"PK\3\4"),
        "is a zip archive such as a .pt2, not a .dlg file; lower a .pt2 first with `delegate lower`",
    ),
    (
        lambda head: head[4:6] == b"ET" and head[6:8].isdigit(),
        "is an ExecuTorch .pte, not a .dlg file; lower the PyTorch model with `delegate lower`",
    ),
    (
        # Protobuf: ir_version, then the tag of a later field of ModelProto.
        lambda head: len(head) > 2 and head[0] == 8 and head[1] < 64 and head[2] in b"\x12\x1a\x22\x28\x32\x3a\x42",
        "is an ONNX model (.onnx), not a .dlg file; lower the PyTorch model with `delegate lower`",
    ),
    (lambda head: True, "is not a .dlg file; make one with `delegate lower` or Program.save"),
)


class Contents(NamedTuple):
    table: bytes
    data: memoryview  # mapped
    version: int
    release_pages: Callable[[], None]
    is_mapped: Callable[[], bool]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def header(table: bytes, data_size: int, data_checksum: int, version: int = FORMAT_VERSION) -> bytes:
    fields = _HEADER.pack(MAGIC, version, len(table), data_size, xxhash.xxh3_64_intdigest(table), data_checksum)
    return fields + xxhash.xxh3_64_intdigest(fields).to_bytes(8, "little")


def _is_sealed(head: bytes) -> bool:
    return head[_HEADER.size :] == xxhash.xxh3_64_intdigest(head[: _HEADER.size]).to_bytes(8, "little")


def read_file(path: str | os.PathLike[str], check_weights: bool = True) -> Contents:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for ever
            raise FormatError(f"cannot read {path}: it is a folder, pipe or device; give the path of a saved .dlg file")
        with open(path, "rb") as file:
            table, version, mapped = _read_checked(path, file, check_weights)
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}; give the path of a saved .dlg file") from error

    def release_pages() -> None:
        if hasattr(mmap, "MADV_DONTNEED"):
            with contextlib.suppress(OSError):  # the pages of a process that locks its memory stay
                mapped.madvise(mmap.MADV_DONTNEED)

    data, mapping = memoryview(mapped)[HEADER_SIZE + len(table) :], weakref.ref(mapped)
    return Contents(table, data, version, release_pages, lambda: mapping() is not None)


def _read_checked(path: object, file: io.BufferedReader, check_weights: bool) -> tuple[bytes, int, mmap.mmap]:
    def refuse(problem: str) -> FormatError:
        return FormatError(f"{path} {problem}; copy or lower it again")

    head = file.read(HEADER_SIZE)
    if len(head) < HEADER_SIZE or not head.startswith(MAGIC):
        raise FormatError(f"{path} {next(text for matches, text in _STRANGERS if matches(head))}")
    _, version, table_size, data_size, table_checksum, data_checksum = _HEADER.unpack_from(head)
    if not _is_sealed(head) or version < 1:
        raise refuse("is damaged: its header fails its checksum")
    if version > FORMAT_VERSION:
        raise FormatError(
            f"{path} is too new: it has format {version}, and this delegate_sdk reads up to {FORMAT_VERSION}; "
            "upgrade delegate-sdk"
        )
    if table_size % ALIGNMENT or (version > 1 and data_size % ALIGNMENT):
        raise refuse("is damaged: its weights are not aligned")
    found, expected = os.fstat(file.fileno()).st_size, HEADER_SIZE + table_size + data_size
    if found != expected:
        raise refuse(f"is {'cut off' if found < expected else 'damaged'}: it has {found} bytes, and needs {expected}")
    table = file.read(table_size)
    if xxhash.xxh3_64_intdigest(table) != table_checksum:
        raise refuse("is damaged: its program fails its checksum")
    if check_weights:
        # Reading through the mapping would leave every page resident.
        checksum, buffer = xxhash.xxh3_64(), memoryview(bytearray(min(_BUFFER, data_size)))
        while count := file.readinto(buffer):
            checksum.update(buffer[:count])
        if checksum.intdigest() != data_checksum:
            raise refuse("is damaged: its weights fail their checksum")
    return table, version, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
