"""Checks the paths that a command is given, so that it fails early and harms no input."""

import os
import zipfile
import zlib
from collections.abc import Iterable

from delegate_sdk.errors import FormatError


def check_output(path: str, inputs: Iterable[str]) -> None:
    """Refuses, before any long work, a path that cannot be written or that is one of `inputs` by any name."""
    target = os.path.realpath(path)
    if path.endswith(os.sep) or (os.path.exists(target) and not os.path.isfile(target)):
        raise FormatError(f"cannot write {path}: it is a folder or a device; give the name of a file")
    if not os.path.isdir(os.path.dirname(target)):
        raise FormatError(f"cannot write {path}: its folder does not exist; create it first")
    for other in inputs:
        if os.path.exists(target) and os.path.exists(other) and os.path.samefile(target, other):
            raise FormatError(f"writing {path} would overwrite the input {other}; choose another name")


def split_name(argument: str) -> tuple[str | None, str]:
    """NAME=PATH, or a bare path. A file that exists wins, since paths may hold an equals sign."""
    name, equals, path = argument.partition("=")
    return (name, path) if equals and os.sep not in name and not os.path.exists(argument) else (None, argument)


def serialized_graphs(path: str) -> bytes:
    """The JSON of a .pt2 file's graphs. Needs no torch, so a wrong path is refused at once."""
    advice = "make a .pt2 file with torch.export.save(torch.export.export(model, example_inputs), path)"
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if "models/" in name and name.endswith(".json")]
            graphs = b"".join(map(archive.read, names))
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}; {advice}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError):
        graphs = b""
    if not graphs:
        raise FormatError(f"{path} is not an exported program, or is damaged; {advice}")
    return graphs
