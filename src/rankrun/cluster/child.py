"""Starting the process that leads to an agent. Imports little, so that the local agent can be started first of all."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rankrun.cluster import bootstrap


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "RANKRUN_TOKEN"}


def _pmi() -> list[int]:
    """The descriptor through which srun wires up an MPI rank."""
    with suppress(KeyError, ValueError, OSError, OverflowError):
        if os.get_inheritable(fd := int(os.environ["PMI_FD"])) and fd > 2:
            return [fd]
    return []


class Child:
    def __init__(self, argv: list[str]) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.errors, errors_end = os.pipe()
            try:
                # In a session of its own, so that Ctrl-C reaches only us and ranks get it once, from their agent.
                link = theirs.fileno()
                self.process = subprocess.Popen(
                    argv,
                    stdin=link,
                    stdout=link,
                    stderr=errors_end,
                    env=environment(),
                    start_new_session=True,
                    pass_fds=_pmi(),
                )
            except OSError:
                os.close(self.errors)
                raise
            finally:
                os.close(errors_end)
            self.link = ours.detach()


_early: list[Child] = []


def local_agent() -> Child:
    return _early.pop() if _early else Child(bootstrap.local_command())


@contextmanager
def head_start(wanted: bool) -> Iterator[None]:
    """Lets the local agent boot while the launcher is still importing, which saves a fifth of a small job's time."""
    if wanted and sys.executable:
        with suppress(OSError):
            _early.append(local_agent())
    try:
        yield
    finally:
        while _early:
            unused = _early.pop()
            os.close(unused.link)
            with suppress(subprocess.TimeoutExpired):
                unused.process.wait(3)
