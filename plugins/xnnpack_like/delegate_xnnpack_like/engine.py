"""What the planner must know of the native engine: its ISAs, and its kernels' arguments."""

import ast
import functools
import os
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from delegate_sdk import DelegateError
from delegate_xnnpack_like import _native

MAX_RANK = 8
ISA_VARIABLE = "DELEGATE_XNNPACK_ISA"
_ISA_LEVELS = {"portable": 0, "neon": 1, "avx2": 1, "avx512bw": 2, "avx512": 3}


class Isa(NamedTuple):
    name: str
    lanes: int  # floats in a vector
    panel: int  # columns in a packed panel
    tile_rows: int
    code_tile_rows: int
    codes: str  # "paired", "unsigned" or "signed": see native/kernels/tiles.h
    number: int


def choose_isa() -> Isa:
    """The best ISA that the CPU has, up to the one that the environment variable names."""
    cap = os.environ.get(ISA_VARIABLE, "").strip().lower() or "avx512"
    if cap not in _ISA_LEVELS:
        raise DelegateError(f"{ISA_VARIABLE} is {cap!r}; unset it, or use one of {', '.join(_ISA_LEVELS)}")
    isas = (Isa(*facts, number) for number, facts in enumerate(_native.isas()))
    return next(isa for isa in isas if _ISA_LEVELS[isa.name] <= _ISA_LEVELS[cap])


class Kernel:
    """Encodes calls as native/engine.h describes. Arguments left out are zero."""

    def __init__(self, number: int, fields: str) -> None:
        self.number, self.slots, codes, self.pointers = number, {}, "", 0
        for kind, name in (field.split(":") for field in fields.split()):
            self.slots[name] = len(codes)
            self.pointers |= (kind == "p") << len(codes)
            codes += {"p": "q", "i": "q", "f": "d", "a": "q" * MAX_RANK}[kind]
        self.words, self._struct = len(codes), struct.Struct(f"=qqqQ{codes}")

    def encode(self, tasks: int, arguments: Mapping[str, Any]) -> bytes:
        words = [0] * self.words
        for name, value in arguments.items():
            slot = self.slots[name]
            if isinstance(value, list | tuple):
                assert len(value) <= MAX_RANK
                words[slot : slot + len(value)] = value
            elif value is not None:
                words[slot] = value
        return self._struct.pack(self.number, tasks, self.words, self.pointers, *words)


_layout = ast.literal_eval(_native.layout())  # numpy has imported ast, and not json
_KERNELS = {
    name: (number, _layout[fields])
    for number, (name, fields) in enumerate(entry.split(":") for entry in _layout["kernels"].split())
}
TYPES = {np.dtype(name): number for number, name in enumerate(_layout["types"].split())}
OPS = {name: number for number, name in enumerate(_layout["ops"].split())}


@functools.cache
def kernel_named(name: str) -> Kernel:
    return Kernel(*_KERNELS[name])
