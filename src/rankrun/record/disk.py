"""Writing the run directory from a thread, so that a full or hung file system never stops a job."""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from typing import Callable, NamedTuple

_MEMORY = 4 << 20
# A slow disk slows the flow of output, as it would a program that wrote its own log. One that takes nothing for this
# long is hung, and what does not fit in memory is dropped until it recovers.
_PATIENCE = 2.0


class _Task(NamedTuple):
    action: Callable[[str, bytes], None]
    path: str
    data: bytearray


class Disk:
    def __init__(self, on_error: Callable[[str], object]) -> None:
        """`on_error` is called from any thread, each time something is lost."""
        self._on_error = on_error
        self._changed = threading.Condition()
        self._tasks: list[_Task] = []
        self._appends: dict[str, _Task] = {}
        self._size = 0
        self._done = 0
        self._busy = self._hung = False
        threading.Thread(target=self._run, daemon=True).start()

    def append(self, path: str, data: bytes) -> None:
        with self._changed:
            if self._size > _MEMORY and not self._wait(lambda: self._size <= _MEMORY):
                self._on_error("the file system does not answer")
            elif path in self._appends:
                self._appends[path].data.extend(data)
                self._size += len(data)
            else:
                self._appends[path] = self._add(_append, path, data)

    def replace(self, path: str, data: bytes) -> None:
        """A reader sees all of it or none."""
        self._add(_replace, path, data)

    def remove(self, path: str) -> None:
        self._add(lambda path, _: os.unlink(path), path, b"")

    def make_folder(self, path: str) -> None:
        self._add(lambda path, _: os.makedirs(path, exist_ok=True), path, b"")

    def touch(self, path: str) -> None:
        self._add(lambda path, _: os.utime(path), path, b"")

    def flush(self) -> None:
        with self._changed:
            if not self._wait(lambda: not (self._tasks or self._busy), patience=5 * _PATIENCE):
                self._on_error("the file system does not answer")

    def _add(self, action: Callable[[str, bytes], None], path: str, data: bytes) -> _Task:
        with self._changed:
            self._tasks.append(_Task(action, path, bytearray(data)))
            self._size += len(data)
            self._changed.notify_all()
            return self._tasks[-1]

    def _wait(self, condition: Callable[[], bool], patience: float = _PATIENCE) -> bool:
        while not condition() and not self._hung:
            done = self._done
            self._hung = not self._changed.wait_for(condition, patience) and self._done == done
        return condition()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._busy = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._tasks)
                tasks, self._tasks, self._appends, self._size = self._tasks, [], {}, 0
                self._busy = True
                self._changed.notify_all()
            for action, path, data in tasks:
                try:
                    action(path, bytes(data))
                except OSError as error:
                    self._on_error(error.strerror or str(error))
                self._done += 1
                self._hung = False


def _append(path: str, data: bytes) -> None:
    """Opened each time, since a large job has more logs than we may have descriptors."""
    fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        while data:
            data = data[os.write(fd, data) :]
    finally:
        os.close(fd)


def _replace(path: str, data: bytes) -> None:
    draft = path + ".part"
    try:
        with open(draft, "wb") as file:
            file.write(data)
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            os.unlink(draft)
