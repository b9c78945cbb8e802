"""Starting, signalling and reaping the ranks of one node."""

from __future__ import annotations

import os
import signal
from contextlib import suppress

from rankrun.agent import commands, hook, processes
from rankrun.agent.capture import Capture, open_pipe, open_terminal
from rankrun.agent.spawn import Launch, spawn
from rankrun.reactor.link import Link
from rankrun.reactor.loop import Loop, Timer
from rankrun.wire import messages as m

# Shared by a node's pipes. Linux shrinks all of a user's new pipes once theirs add up to 64 MiB.
_PIPE_BUDGET = 16 << 20
_LAST_LINES = 30
_KILL_PATIENCE = 1.0


class Rank:
    def __init__(self, rank: int, stdout: Capture, stderr: Capture, error_file: str) -> None:
        self.rank, self.stdout, self.stderr, self.error_file = rank, stdout, stderr, error_file
        self.stopped = self.forced = False

    def drain(self) -> None:
        self.stdout.drain()
        self.stderr.drain()

    def exited(self, code: int) -> m.Exited:
        self.drain()
        lines, recorded = [], ""
        if code:
            lines = (self.stderr.tail or self.stdout.tail).decode(errors="replace").splitlines()[-_LAST_LINES:]
            with suppress(OSError), open(self.error_file, errors="replace") as file:
                recorded = file.read(1 << 16)
        return m.Exited(self.rank, code, self.stopped, self.forced, lines, recorded)


class StdinWriter:
    """Feeds one rank. The controller sends the next piece only when this one is taken."""

    def __init__(self, loop: Loop, link: Link) -> None:
        self._loop, self._link = loop, link
        self.read_end, self._fd = os.pipe()
        self._pending = b""
        os.set_blocking(self._fd, False)

    def write(self, data: bytes) -> None:
        if self._fd < 0:
            return
        if data:
            self._pending += data
            self._loop.on_writable(self._fd, self._flush)
        else:
            self._close()

    def _flush(self) -> None:
        try:
            self._pending = self._pending[os.write(self._fd, self._pending) :]
        except BlockingIOError:
            return
        except OSError:
            self._close()
            return
        if not self._pending:
            self._loop.on_writable(self._fd, None)
            self._link.send(m.InputTaken())

    def _close(self) -> None:
        self._loop.on_writable(self._fd, None)
        os.close(self._fd)
        self._fd = -1


class Supervisor:
    def __init__(self, loop: Loop, link: Link, scratch: str | None) -> None:
        self.stdin: StdinWriter | None = None
        self._loop, self._link, self._scratch = loop, link, scratch
        self._ranks: list[Rank] = []
        self._running: dict[int, Rank] = {}
        self._stopping: list[processes.Process] = []
        self._stop_timers: list[Timer] = []
        loop.on_signal(signal.SIGCHLD, lambda _: self._reap())

    def start(self, program: m.Program, order: m.Start) -> None:
        path = commands.find(program.argv[0], program.cwd, program.env) or program.argv[0]
        terminal = commands.is_own_binary(path)
        env = {name: value for name, value in program.env.items() if name not in order.unset}
        if order.hook and self._scratch:
            env = hook.install(self._scratch, env)
        program = program._replace(env=env)
        pids = []
        for local_rank, entry in enumerate(order.ranks):
            try:
                pids.append(self._start_one(program, path, terminal, order, local_rank))
            except OSError as error:  # out of processes, descriptors or memory
                self._link.send(m.Exited(entry.rank, 125, False, False, [f"cannot start it: {error.strerror}"], ""))
        self._link.send(m.Started(pids))

    def _start_one(self, program: m.Program, path: str, terminal: bool, order: m.Start, local_rank: int) -> int:
        rank = order.ranks[local_rank].rank
        error_file = os.path.join(self._scratch, f"error-{rank}.json") if self._scratch else ""
        env = {**program.env, **order.env, **order.ranks[local_rank].env, "TORCHELASTIC_ERROR_FILE": error_file}
        argv = [word.replace("${local_rank}", env.get("LOCAL_RANK", "")) for word in program.argv]

        size = min(1 << 20, 1 << max(16, (_PIPE_BUDGET // (2 * len(order.ranks))).bit_length() - 1))
        out = None
        if terminal:
            with suppress(OSError):
                out = open_terminal()
        out, err = out or open_pipe(size), open_pipe(size)
        drafts = order.draft_interval
        if rank == order.stdin_rank:
            self.stdin = StdinWriter(self._loop, self._link)
            stdin, drafts = self.stdin.read_end, 0.0
        else:
            stdin = os.open(os.devnull, os.O_RDONLY)
        try:
            pid = spawn(Launch(path, argv, program.cwd, env, order.ranks[local_rank].cpus), (stdin, out[1], err[1]))
        finally:
            for fd in (stdin, out[1], err[1]):
                os.close(fd)

        stdout = Capture(self._loop, self._link, out[0], out[2], rank, m.STDOUT, drafts, order.verbatim)
        stderr = Capture(self._loop, self._link, err[0], err[2], rank, m.STDERR, drafts, order.verbatim)
        stderr.before_read = stdout.read
        self._running[pid] = Rank(rank, stdout, stderr, error_file)
        self._ranks.append(self._running[pid])
        return pid

    def notify(self, number: int) -> None:
        tree, unheard = processes.Tree(), []
        for pid, rank in self._running.items():
            audience = tree.audience(pid, number, fatal=False)
            for process in audience:
                process.signal(number)
            if not audience:
                unheard.append(rank.rank)
        if unheard:
            self._link.send(m.Unheard(number, unheard))

    def pause(self, paused: bool) -> None:
        processes.signal_descendants(signal.SIGSTOP if paused else signal.SIGCONT)

    def stop(self, number: int, grace: float) -> None:
        """Signal the ranks, kill them after `grace`, and send Stopped."""
        self._reap()  # a rank that has already ended was not stopped by us
        self._cancel_stop_timers()
        if number == signal.SIGKILL:
            self._kill()
            return
        tree = processes.Tree()
        for pid, rank in self._running.items():
            rank.stopped = True
            # Kept, because a wrapper may die at once while the program under it writes its checkpoint.
            for process in tree.audience(pid, number, fatal=True):
                self._stopping.append(process)
                process.signal(number)
                if process.state == "T":
                    process.signal(signal.SIGCONT)
        self._stop_timers = [self._loop.after(grace, self._kill), self._loop.every(0.05, self._check_stopped)]
        self._check_stopped()

    def clean_up(self, linger: float) -> list[str]:
        """End every process below this one, within 2 s. Returns those that would not die."""
        self._cancel_stop_timers()
        for rank in self._running.values():
            rank.stopped = True
        # Helpers such as tee or a resource tracker end by themselves just after their rank.
        self._until_alone(linger)
        self._until_alone(1.2, signal.SIGTERM, signal.SIGCONT)
        processes.kill_descendants(patience=0.5)
        for rank in self._ranks:
            rank.drain()
        return [f"{p.pid} ({p.name}, state {p.state})" for p in processes.descendants()]

    def _until_alone(self, seconds: float, *signals: int) -> None:
        self._reap()
        left = processes.signal_descendants(*signals)
        if left and seconds:
            ticker = self._loop.every(0.01, lambda: None)
            self._loop.run_until(lambda: not any(process.alive() for process in left), seconds)
            ticker.cancel()

    def _kill(self) -> None:
        self._cancel_stop_timers()
        for rank in self._running.values():
            rank.stopped = rank.forced = True
        processes.signal_descendants(signal.SIGKILL)
        self._stop_timers = [
            self._loop.after(_KILL_PATIENCE, self._report_stopped),
            self._loop.every(0.02, self._check_stopped),
        ]

    def _check_stopped(self) -> None:
        if not self._running and not any(process.alive() for process in self._stopping):
            self._report_stopped()

    def _report_stopped(self) -> None:
        self._cancel_stop_timers()
        self._link.send(m.Stopped())

    def _cancel_stop_timers(self) -> None:
        while self._stop_timers:
            self._stop_timers.pop().cancel()

    def _reap(self) -> None:
        for pid, code in processes.reap():
            if rank := self._running.pop(pid, None):
                self._link.send(rank.exited(code))
        if self._stop_timers:
            self._check_stopped()
