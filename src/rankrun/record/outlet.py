"""Writing to stdout or stderr without ever waiting for whoever reads it.

A thread does the writing. What it has not yet taken waits in memory, up to a bound. Beyond that, output for a pipe or
a file may be data, so it waits in a temporary file; output for a terminal is skipped, since nobody wants to watch it
scroll by later.
"""

from __future__ import annotations

import os
import select
import stat
import threading
import time
from typing import IO, Callable

MEMORY = 2 << 20
SPILL = 1 << 30
_PIECE = 1 << 18


class Outlet:
    def __init__(self, fd: int, on_error: Callable[[OSError], object]) -> None:
        """`on_error` is called once, from the writing thread."""
        self.fd = fd
        self.terminal = os.isatty(fd)
        self.regular = stat.S_ISREG(os.fstat(fd).st_mode)
        self.broken = False
        self._on_error = on_error
        self._changed = threading.Condition()
        self._memory = bytearray()
        self._spill: IO[bytes] | None = None
        self._spill_start = self._spill_end = 0
        self._writing = False
        self._written = 0
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def idle(self) -> bool:
        return self.broken or not (self._memory or self._spill_end or self._writing)

    def has_room(self) -> bool:
        return len(self._memory) < MEMORY or (not self.terminal and self._spill_end < SPILL)

    def write(self, data: bytes) -> bool:
        """False if it had to be dropped. The caller asks `has_room` first, unless the data must be shown."""
        with self._changed:
            if self.broken:
                return True
            if self.regular and len(self._memory) >= MEMORY and not self._spill_end:
                self._changed.wait_for(lambda: len(self._memory) < MEMORY, 0.05)  # cheaper than writing it twice
            if self._spill_end or (len(self._memory) >= MEMORY and not self.terminal):
                if not self._spill_out(data):
                    return False
            else:
                self._memory += data
            self._changed.notify_all()
        return True

    def drain(self, patience: float, give_up: Callable[[], object]) -> bool:
        """Waits for as long as the reader keeps reading. False if it stopped for `patience` seconds."""
        written, since = self._written, time.monotonic()
        while not self.idle:
            with self._changed:
                self._changed.wait_for(lambda: self.idle, 0.1)
            if self._written != written:
                written, since = self._written, time.monotonic()
            if time.monotonic() - since > patience or give_up():
                return self.idle
        return True

    def _spill_out(self, data: bytes) -> bool:
        try:
            if self._spill is None:
                import tempfile

                self._spill = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            if os.pwrite(self._spill.fileno(), data, self._spill_end) < len(data):
                return False
        except OSError:
            return False
        self._spill_end += len(data)
        return True

    def _take(self) -> bytes:
        with self._changed:
            self._writing = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._memory or self._spill_end)
            self._writing = True
            if self._memory:
                data = bytes(self._memory)
                self._memory.clear()
                self._changed.notify_all()
                return data
            assert self._spill
            data = os.pread(self._spill.fileno(), min(_PIECE, self._spill_end - self._spill_start), self._spill_start)
            self._spill_start += len(data)
            if self._spill_start >= self._spill_end or not data:
                self._spill_start = self._spill_end = self._spill.truncate(0)
            return data

    def _run(self) -> None:
        # Small writes to a pipe or terminal, so that `drain` can tell a slow reader from none.
        step = MEMORY if self.regular else 1 << 14
        try:
            while True:
                view = memoryview(self._take())
                while view:
                    try:
                        count = os.write(self.fd, view[:step])
                    except BlockingIOError:  # another program made the descriptor non-blocking
                        select.select([], [self.fd], [])
                        continue
                    view = view[count:]
                    self._written += count
        except OSError as error:
            self._on_error(error)
            with self._changed:
                self.broken = True
                self._memory.clear()
                self._changed.notify_all()
