"""Gathering a node's facts.

Each probe runs in a child of its own, all at once. One that raises, crashes in a vendor's library or hangs on a dead
mount costs its fact, which stays unknown, and nothing else.
"""

from __future__ import annotations

import importlib
import json
import os
import signal
from contextlib import suppress
from typing import Any, Callable

from rankrun.reactor.loop import Loop
from rankrun.wire.codec import dump, load
from rankrun.wire.facts import Facts
from rankrun.wire.inventory import Details
from rankrun.wire.messages import Look, Program

TIME_LIMIT = 10.0

# Each names a field of Facts, and the module of this package whose `probe(program)` fills it.
PROBES = (
    *("problems", "addresses", "cpus", "gpus", "rdma", "qos", "software", "system", "single_copy", "uses", "mpirun"),
    "disks",
)


def gather(loop: Loop, program: Program, done: Callable[[Facts], object], wanted: tuple[str, ...] = PROBES) -> None:
    _run_all(loop, program, wanted, TIME_LIMIT, lambda found: done(load(Facts, {"hostname": os.uname()[1], **found})))


def look(loop: Loop, program: Program, order: Look, done: Callable[[Details], object]) -> None:
    """The same for the fields of Details."""
    wanted = tuple(name for name in Details._fields[:-1] if name in order.probes)
    program = program._replace(argv=[program.argv[0], *order.words])
    _run_all(loop, program, wanted, order.time_limit, lambda found: done(load(Details, found)))


def _run_all(
    loop: Loop, program: Program, wanted: tuple[str, ...], limit: float, done: Callable[[dict[str, Any]], object]
) -> None:
    unknown: dict[str, str] = {}
    facts: dict[str, Any] = {"unknown": unknown}
    waiting = set(wanted)

    def answered(name: str, answer: dict[str, Any]) -> None:
        if "value" in answer:
            facts[name] = answer["value"]
        else:
            unknown[name] = answer["error"]
        waiting.remove(name)
        if not waiting:
            done(facts)

    for name in wanted:
        try:
            _Child(loop, name, program, limit, answered)
        except OSError as error:
            answered(name, {"error": str(error)})


class _Child:
    def __init__(
        self, loop: Loop, name: str, program: Program, limit: float, done: Callable[[str, dict[str, Any]], object]
    ) -> None:
        self._loop, self._name, self._limit, self._done = loop, name, limit, done
        self._answer = b""
        self._fd, write_end = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                _answer(name, program, write_end)
            finally:
                os._exit(0)
        os.close(write_end)
        loop.on_readable(self._fd, self._read)
        self._timer = loop.after(limit, self._expire)

    def _read(self) -> None:
        if data := os.read(self._fd, 1 << 16):
            self._answer += data
            return
        try:
            answer = json.loads(self._answer)
        except ValueError:
            answer = {"error": "the probe crashed"}
        self._end(answer)

    def _expire(self) -> None:
        with suppress(OSError):
            os.killpg(self._pid, signal.SIGKILL)
        self._end({"error": f"no answer in {self._limit:g} s"})

    def _end(self, answer: dict[str, Any]) -> None:
        self._timer.cancel()
        self._loop.on_readable(self._fd, None)
        os.close(self._fd)
        self._done(self._name, answer)


def detach(fd: int) -> None:
    """In a forked child: keep only `fd`, as 3. An unkillable one must not hold the link or the keeper's pipe."""
    os.setsid()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 1)
    os.dup2(null, 2)
    os.dup2(fd, 3, inheritable=False)
    os.closerange(4, 1024)


def _answer(name: str, program: Program, fd: int) -> None:
    detach(fd)
    try:
        answer = {"value": dump(importlib.import_module(f"{__name__}.{name}").probe(program))}
    except Exception as error:
        answer = {"error": f"{type(error).__name__}: {error}"}
    with open(3, "w") as file:
        json.dump(answer, file)
