"""Checks the paths that a command is given, so that it fails early and harms no input."""

import os
import re
import zipfile
import zlib
from collections.abc import Iterable

from delegate_sdk.api import require_torch
from delegate_sdk.api.lowering import lower
from delegate_sdk.errors import FormatError
from delegate_sdk.format.container import MAGIC
from delegate_sdk.format.limits import LoadLimits
from delegate_sdk.format.program import Program
from delegate_sdk.format.reader import read_program
from delegate_sdk.progress import stage

_EXPORT = "make a .pt2 file with torch.export.save(torch.export.export(model, example_inputs), path)"
_NOT_EXPORTED = f"not an exported program; from the PyTorch model, {_EXPORT}"
# What to say of other files, by their first bytes or, in a zip archive, its entries' names. The first match counts.
_BY_HEAD = {
    rb"^\Z": "is empty; copy or export it again",
    rb"^PK\x03\x04": "is cut off or damaged; copy or export it again",
    b"^" + re.escape(MAGIC): "is a .dlg file, which is already lowered; give the .pt2 file that it was made from",
    rb"^version https://git-lfs": "is a Git LFS pointer, not the model; fetch the model with `git lfs pull`",
    rb"^.{4}ET\d\d": f"is an ExecuTorch .pte, {_NOT_EXPORTED}",
    rb"^.{4}TFL3": f"is a TensorFlow Lite model, {_NOT_EXPORTED}",
    rb"^GGUF": f"is a GGUF model, {_NOT_EXPORTED}",
    rb'^.{4}\0{4}\{"': f"holds only weights (safetensors), and is {_NOT_EXPORTED}",
    rb"^\x80[\x02-\x05]": f"is a pickle, {_NOT_EXPORTED}",
    # Protobuf: ir_version, then the tag of a later field of ModelProto.
    rb"^\x08[\0-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]": f"is an ONNX model, {_NOT_EXPORTED}",
    b"": f"is {_NOT_EXPORTED}",
}
_BY_ENTRIES = {
    rb"/aotinductor/": f"was compiled by AOTInductor, and is {_NOT_EXPORTED}",
    rb"/constants\.pkl": f"is a TorchScript model, {_NOT_EXPORTED}",
    rb"/data\.pkl": f"is a checkpoint from torch.save, {_NOT_EXPORTED}",
    b"": f"is a zip archive, but {_NOT_EXPORTED}",
}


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
    head, names, graphs = b"", [], b""
    try:
        with open(path, "rb") as file:
            head = file.read(64)
            with zipfile.ZipFile(file) as archive:
                names = archive.namelist()
                graphs = b"".join(archive.read(name) for name in names if "models/" in name and name.endswith(".json"))
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}; {_EXPORT}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError):
        names = []
    if graphs:
        return graphs
    table, found = (_BY_ENTRIES, "\n".join(names).encode()) if names else (_BY_HEAD, head)
    raise FormatError(f"{path} {next(what for pattern, what in table.items() if re.search(pattern, found, re.DOTALL))}")


def read_model(path: str, limits: LoadLimits) -> Program:
    """A .dlg file; or a .pt2 file, lowered for the host."""
    if not path.lower().endswith(".pt2"):
        return read_program(path, limits=limits)
    serialized_graphs(path)
    require_torch("reading a .pt2 file")
    with stage(f"reading {path}"):
        from delegate_sdk.tools.exported_files import read_exported

        return lower(read_exported(path))
