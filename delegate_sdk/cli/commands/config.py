"""Say where the C headers, the C runtime's library, and the backends' libraries are."""

import argparse
import os

from delegate_sdk.cli import Report, text
from delegate_sdk.errors import DelegateError
from delegate_sdk.hooks.plugins import find_plugin, installed
from delegate_sdk.runtime.c_files import INCLUDE, LIBRARY

EXAMPLE = "delegate config --backend xnnpack_like"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--include", action="store_true", help="print only the folder of the headers")
    add("--library", action="store_true", help="print only the runtime's library")
    add("--backend", metavar="NAME", help="print only this backend's library")


def run(arguments: argparse.Namespace) -> Report:
    if arguments.backend:
        if (library := _library_of(arguments.backend)) is None:
            raise DelegateError(f"{arguments.backend} runs only under Python; `delegate config` lists those for C")
        return Report(library, library)
    if arguments.include or arguments.library:
        return Report(path := str(INCLUDE if arguments.include else LIBRARY), path)
    backends = {}
    for name in installed():
        try:
            if library := _library_of(name):
                backends[name] = library
        except DelegateError as error:
            text.note(f"{name} is left out: {error}")
    rows = [("headers", INCLUDE), ("runtime", LIBRARY), *((f"backend {name}", path) for name, path in backends.items())]
    report = {"include": str(INCLUDE), "library": str(LIBRARY), "backends": backends}
    return Report(report, text.table(("what", "where"), rows))


def _library_of(name: str) -> str | None:
    library = find_plugin(name).backend.library
    if library is not None and not os.path.isfile(library):
        raise DelegateError(f"{name}'s library {library} is missing; reinstall its package")
    return None if library is None else os.path.abspath(library)
