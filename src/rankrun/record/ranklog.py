"""One rank's log: both streams, in whole lines, as they arrived.

The first half of the limit is the head, which stays. After it come pieces of a quarter each, of which the last two are
kept. Nothing is ever rewritten, so a reader can follow it, and a killed launcher leaves it in order.
"""

from __future__ import annotations

from typing import Callable

from rankrun.record import layout
from rankrun.record.disk import Disk

CONTINUED = b"[rankrun: past half of --log-limit, so only the latest output is kept from here on: see rankrun logs]\n"


class RankLog:
    def __init__(self, disk: Disk, path: str, limit: int, on_cut: Callable[[], object]) -> None:
        self._disk, self._first, self._limit, self._on_cut = disk, path, limit, on_cut
        self._offset = 0
        self._pieces = [0]
        self._room = limit // 2
        self._open: int | None = None  # the stream whose line is unfinished

    @property
    def latest(self) -> str:
        return layout.log_piece(self._first, self._pieces[-1])

    def write(self, stream: int, data: bytes) -> None:
        if self._open not in (None, stream):
            data = b"\n" + data
        self._open = None if data.endswith(b"\n") else stream
        start = 0
        while len(data) - start > self._room:
            end = data.rfind(b"\n", start, start + self._room) + 1
            if not end:  # move the line to the next piece, unless it cannot fit there either
                fits = data.find(b"\n", start, start + self._limit // 4) >= 0
                end = start if fits else start + self._room
            self._append(data[start:end])
            self._next_piece()
            start = end
        self._append(data[start:])

    def _append(self, data: bytes) -> None:
        self._disk.append(self.latest, data)
        self._offset += len(data)
        self._room -= len(data)

    def _next_piece(self) -> None:
        if len(self._pieces) == 1:
            self._append(CONTINUED)
        self._pieces.append(self._offset)
        self._room = self._limit // 4
        if len(self._pieces) > 3:
            self._disk.remove(layout.log_piece(self._first, self._pieces.pop(1)))
            self._on_cut()
