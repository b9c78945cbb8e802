"""Feeding one rank's standard input."""

from __future__ import annotations

import os

from rankrun.reactor.link import Link
from rankrun.reactor.loop import Loop
from rankrun.wire import messages as m


class StdinWriter:
    """The controller sends the next piece only when this one is taken."""

    def __init__(self, loop: Loop, link: Link, fd: int) -> None:
        self._loop, self._link, self._fd = loop, link, fd
        self._pending = b""
        os.set_blocking(fd, False)

    def write(self, data: bytes) -> None:
        if not data:
            self.close()
        elif self._fd >= 0:
            self._pending += data
            self._loop.on_writable(self._fd, self._flush)

    def close(self) -> None:
        if self._fd >= 0:
            self._loop.on_writable(self._fd, None)
            os.close(self._fd)
            self._fd = -1

    def _flush(self) -> None:
        try:
            self._pending = self._pending[os.write(self._fd, self._pending) :]
        except BlockingIOError:
            return
        except OSError:
            self.close()
            return
        if not self._pending:
            self._loop.on_writable(self._fd, None)
            self._link.send(m.InputTaken())
