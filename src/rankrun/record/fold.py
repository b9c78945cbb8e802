"""Folding floods. No I/O, and time is an argument.

Each rank's stream is judged alone, so many ranks saying one thing is not a flood, and one rank's flood hides no line of
another. Lines are grouped by shape: the line without its digits. Two leaky buckets watch each shape, one for all its
lines and one for a single line repeated exactly. `nan` has no digits, so it is a shape of its own.
"""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from rankrun import text
from rankrun.record.screen import Key


class _Bucket(NamedTuple):
    holds: int  # lines in a burst
    leaks: float  # lines a second


ALIKE = _Bucket(500, 200)
SAME = _Bucket(60, 2)

_MOST_SHAPES = 4096
_MOST_FLOODS = 256
_LONGEST = 4096  # a longer line is never folded
_QUIET = 2.0  # seconds without a line that end a flood
_ADDRESS = re.compile(rb"0x[0-9a-fA-F]+")


class _Level:
    __slots__ = ("alike", "line", "same", "time")

    def __init__(self, now: float) -> None:
        self.alike = self.same = 0.0
        self.line = b""
        self.time = now


class _Flood:
    def __init__(self, now: float) -> None:
        self.count = 0
        self.ranks: set[int] = set()
        self.line = b""
        self.varied = False
        self.began = self.last = self.reported = now


class Folder:
    def __init__(self) -> None:
        self._levels: dict[tuple[Key, bytes], _Level] = {}
        self._floods: dict[bytes, _Flood] = {}

    @property
    def active(self) -> bool:
        return bool(self._floods)

    def fold(self, key: Key, data: bytes, now: float) -> bytes:
        """The lines to show, of whole lines that arrived together."""
        lines = data.split(b"\n")[:-1]
        shapes = (_ADDRESS.sub(b"0x", data) if b"0x" in data else data).translate(None, b"0123456789").split(b"\n")[:-1]
        counts = Counter(shapes)
        latest = dict(zip(shapes, lines))
        copies = Counter(lines)
        folded: dict[bytes, bytes | None] = {}  # by shape: the one line that is folded, or None for all
        for shape, count in counts.items():
            line = latest[shape]
            if len(line) > _LONGEST or (count == 1 and len(counts) > _MOST_SHAPES // 4):
                continue
            alike, same = self._pour(key, shape, line, count, copies[line], now)
            # Blank lines and lone brackets repeat in any printed table or model.
            if alike or (same and len(line.strip()) > 3):
                folded[shape] = None if alike else line
        if not folded:
            return data

        shown_first = set()
        for shape, only in list(folded.items()):
            if shape not in self._floods:
                if len(self._floods) >= _MOST_FLOODS:
                    del folded[shape]
                    continue
                self._floods[shape] = _Flood(now)
                shown_first.add(lines.index(only) if only else shapes.index(shape))
            flood, line = self._floods[shape], latest[shape]
            count = copies[line] if only else counts[shape]
            flood.varied |= copies[line] < count or flood.line not in (b"", line)
            flood.count += count
            flood.ranks.add(key[0])
            flood.line, flood.last = line, now
        for index in shown_first:
            self._floods[shapes[index]].count -= 1
        if len(folded) == len(counts) and not any(folded.values()):  # the usual flood: nothing else in it
            return b"".join(lines[index] + b"\n" for index in sorted(shown_first))
        return b"".join(
            line + b"\n"
            for index, (line, shape) in enumerate(zip(lines, shapes))
            if shape not in folded or folded[shape] not in (None, line) or index in shown_first
        )

    def summaries(self, now: float, final: bool = False) -> list[str]:
        """For floods that have ended, and ever less often for those that go on."""
        found = []
        for shape, flood in list(self._floods.items()):
            ended = final or now - flood.last > _QUIET
            if flood.count and (ended or now - flood.reported > min(60.0, max(5.0, flood.reported - flood.began))):
                line = text.printable(flood.line.decode(errors="replace"))
                what = "like it, ending with" if flood.varied else "of"
                found.append(f"{text.ranks(flood.ranks)} printed {flood.count:,} more {what}: {line}")
                flood.count, flood.ranks, flood.reported = 0, set(), now
            if ended:
                del self._floods[shape]
        return found

    def _pour(self, key: Key, shape: bytes, line: bytes, count: int, copies: int, now: float) -> tuple[bool, bool]:
        level = self._levels.pop((key, shape), None) or _Level(now)
        self._levels[key, shape] = level  # the most recently used goes last
        if len(self._levels) > _MOST_SHAPES:
            del self._levels[next(iter(self._levels))]
        elapsed, level.time = now - level.time, now
        level.alike = _fill(ALIKE, level.alike, elapsed, count)
        level.same = _fill(SAME, level.same if line == level.line else 0, elapsed, copies)
        level.line = line
        return level.alike > ALIKE.holds, level.same > SAME.holds


def _fill(bucket: _Bucket, level: float, elapsed: float, count: int) -> float:
    """Capped just over the brim, so that folding ends within a second of the flood."""
    return min(max(0.0, level - elapsed * bucket.leaks) + count, bucket.holds + bucket.leaks)
