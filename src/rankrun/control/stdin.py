"""Passing the launcher's standard input to one rank, no faster than the rank takes it."""

from __future__ import annotations

import errno
import functools
import os
import select
import signal
import threading
import time

from rankrun.control.session import Session
from rankrun.reactor.link import Link
from rankrun.wire.messages import Input


class StdinFeed:
    def __init__(self, session: Session, link: Link, rank: int) -> None:
        self._session, self._link = session, link
        self._terminal = os.isatty(0)
        self._wanted = threading.Semaphore()
        session.console.stdin_rank = rank
        threading.Thread(target=self._run, daemon=True).start()

    def taken(self) -> None:
        self._wanted.release()

    def _run(self) -> None:
        # A background job that reads its terminal is stopped. With the signal blocked, the read fails instead.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        while self._wanted.acquire():
            data = self._read()
            self._session.loop.post(functools.partial(self._send, data))
            if not data:
                return

    def _read(self) -> bytes:
        while True:
            try:
                return os.read(0, 1 << 16)
            except BlockingIOError:
                select.select([0], [], [])
            except OSError as error:
                if error.errno != errno.EIO or not os.isatty(0):
                    return b""  # nohup, for one, leaves a stdin that cannot be read
                time.sleep(0.2)  # until we are in the foreground again

    def _send(self, data: bytes) -> None:
        if self._terminal and data.endswith(b"\n"):
            self._session.console.typed()
        self._link.send(Input(data.decode("latin-1")))
