"""What a binary links against and exports, read without loading it."""

from __future__ import annotations

import struct
from typing import BinaryIO, NamedTuple

_LOAD, _DYNAMIC = 1, 2
_NEEDED, _STRINGS, _STRINGS_SIZE, _RPATH, _RUNPATH = 1, 5, 10, 15, 29
_LARGEST = 64 << 20


class Linkage(NamedTuple):
    needed: list[str] = []
    rpath: list[str] = []  # searched before LD_LIBRARY_PATH
    runpath: list[str] = []  # searched after it
    names: bytes = b""  # of its dynamic symbols, among others

    def needs(self, *prefixes: str) -> str:
        return next((name for name in self.needed if name.startswith(prefixes)), "")


def read(path: str) -> Linkage:
    """Empty for anything but a dynamic, 64-bit, little-endian ELF file."""
    try:
        with open(path, "rb") as file:
            return _parse(file) if file.read(6) == b"\x7fELF\x02\x01" else Linkage()
    except (OSError, ValueError, OverflowError, KeyError, StopIteration, struct.error):
        return Linkage()


def _parse(file: BinaryIO) -> Linkage:
    def at(offset: int, size: int) -> bytes:
        file.seek(offset)
        return file.read(min(size, _LARGEST))

    table, count = struct.unpack("<32xQ16xH", at(0, 58))
    segments = list(struct.iter_unpack("<I4xQQ8xQ16x", at(table, 56 * count)))  # kind, offset, address, size
    entries = list(struct.iter_unpack("<qQ", next(at(o, size) for kind, o, _, size in segments if kind == _DYNAMIC)))
    values = dict(entries)
    address = values[_STRINGS]
    start = next(o + address - a for kind, o, a, size in segments if kind == _LOAD and a <= address < a + size)
    names = at(start, values[_STRINGS_SIZE])

    def strings(wanted: int) -> list[str]:
        return [names[i : names.index(0, i)].decode(errors="replace") for tag, i in entries if tag == wanted]

    rpath, runpath = ([part for each in strings(tag) for part in each.split(":") if part] for tag in (_RPATH, _RUNPATH))
    return Linkage(strings(_NEEDED), rpath, runpath, names)
