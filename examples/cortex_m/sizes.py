"""Prints the bytes of flash and of static RAM that each part of the firmware takes, from the linker's map."""

import collections
import itertools
import re
import sys
from pathlib import Path

# A piece of the firmware belongs to the first of these that its line matches.
PARTS = {
    "model": r"^ \.rodata\.model\s",
    "inputs": r"^ \.rodata\.inputs\s",
    "arena": r"^ \.bss\.arena\s",
    "runtime": r"/runtime/\w+\.o$",
    "backend": r"/backend\.o$",
    "main.c": r"/main\.o$",
    "libc and libgcc": "",
}
MEMORIES = {".init": ["flash"], ".text": ["flash"], ".data": ["flash", "RAM"], ".bss": ["RAM"]}


def main() -> None:
    sizes = {part: collections.Counter[str]() for part in PARTS}
    sections = re.finditer(r"^(\.\w+) +(0x\w+) +(0x\w+).*\n((?:(?: .*)?\n)*)", Path(sys.argv[1]).read_text(), re.M)
    for name, start, size, body in (section.groups() for section in sections if section[1] in MEMORIES):
        pieces = list(re.finditer(r"^ \.\S+\s+(0x\w+) +0x\w+ \S+$", body, re.M))
        # Each lasts until the next starts, since the map's own sizes count merged strings twice.
        ends = [int(start, 16), *(int(piece[1], 16) for piece in pieces[1:]), int(start, 16) + int(size, 16)]
        for piece, (first, last) in zip(pieces, itertools.pairwise(ends), strict=True):
            part = next(part for part, pattern in PARTS.items() if re.search(pattern, piece[0]))
            sizes[part].update(dict.fromkeys(MEMORIES[name], last - first))
    for part, used in sizes.items():
        print(f"{part:16} flash {used['flash']:7}  RAM {used['RAM']:6}")


if __name__ == "__main__":
    main()
