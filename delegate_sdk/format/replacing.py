"""Writes a file so that its path always holds a whole one, the old or the new."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from delegate_sdk.errors import FormatError


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A hidden file beside `path`, which takes its place and its permissions only if the block ends well."""
    folder, name = os.path.split(target := os.path.realpath(path))
    temporary = os.path.join(folder, f".{name[:50]}.{os.urandom(4).hex()}.tmp")
    try:
        mode = _mode_to_keep(path)
        with open(
            temporary, "xb", opener=lambda at, flags: os.open(at, flags, 0o666 if mode is None else mode)
        ) as file:
            if mode is not None:
                with contextlib.suppress(PermissionError):  # some file systems have no modes
                    os.chmod(temporary, mode)  # the umask may have narrowed it
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise FormatError(f"cannot write {path}: {error.strerror}; check the folder and its free space") from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # not every system can sync a folder
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        os.fsync(descriptor)


def _mode_to_keep(path: str | os.PathLike[str]) -> int | None:
    try:
        mode = stat.S_IFDIR if os.fspath(path).endswith(os.sep) else os.stat(path).st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        raise FormatError(f"cannot write {path}: it is a folder, pipe or device; give the path of a regular file")
    return mode & 0o777
