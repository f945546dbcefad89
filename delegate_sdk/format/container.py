"""The outside of a .dlg file: a header, the program's FlatBuffer, then aligned constants."""

import mmap
import os
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path

from delegate_sdk.errors import FormatError

MAGIC = b"\x89DLG\r\n\x1a\n"
FORMAT_VERSION = 1
ALIGNMENT = 64
# Magic, version, the padded FlatBuffer's CRC-32 and size, the data's size and CRC-32. The header's own CRC-32 follows.
_HEADER = struct.Struct("<8sIIQQI24x")
_HEADER_SIZE = _HEADER.size + 4


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def write_file(path: str | os.PathLike[str], table: bytes, data: Iterable[bytes | memoryview]) -> None:
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.tmp")
    table = table.ljust(aligned(len(table)), b"\0")
    try:
        with open(temporary, "xb") as file:
            file.write(bytes(_HEADER_SIZE) + table)
            size = checksum = 0
            for piece in data:
                size += file.write(piece)
                checksum = zlib.crc32(piece, checksum)
            header = _HEADER.pack(MAGIC, FORMAT_VERSION, zlib.crc32(table), len(table), size, checksum)
            file.seek(0)
            file.write(header + zlib.crc32(header).to_bytes(4, "little"))
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise FormatError(f"cannot write {path}: {error.strerror}; check the folder and its free space") from error
    finally:
        temporary.unlink(missing_ok=True)


def read_file(path: str | os.PathLike[str]) -> tuple[bytes, memoryview]:
    """The checked FlatBuffer, and the mapped data section."""
    try:
        with open(path, "rb") as file:
            header = file.read(_HEADER_SIZE)
            if len(header) < _HEADER_SIZE or not header.startswith(MAGIC):
                raise FormatError(f"{path} is not a .dlg file; make one with `delegate lower` or Program.save")
            mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}; give the path of a saved .dlg file") from error
    _, version, table_checksum, table_size, data_size, data_checksum = _HEADER.unpack_from(header)
    table, data = bytes(mapped[_HEADER_SIZE : _HEADER_SIZE + table_size]), mapped[_HEADER_SIZE + table_size :]
    if version != FORMAT_VERSION:
        raise FormatError(f"{path} has format {version}, and this delegate_sdk reads {FORMAT_VERSION}; upgrade it")
    found = (zlib.crc32(header[:-4]), zlib.crc32(table), zlib.crc32(data), len(data))
    if found != (int.from_bytes(header[-4:], "little"), table_checksum, data_checksum, data_size):
        raise FormatError(f"{path} is damaged or cut off; copy or lower it again")
    return table, data
