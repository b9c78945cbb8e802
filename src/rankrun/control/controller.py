"""The controller: one job from the first contact to the verdict."""

from __future__ import annotations

import os
import signal
import socket
import time
from typing import Callable

from rankrun import text
from rankrun.control.fleet import Fleet, Peer
from rankrun.control.muster import Muster
from rankrun.control.session import Session, hostname
from rankrun.control.stdin import StdinFeed
from rankrun.diagnose import findings, verdict
from rankrun.errors import COULD_NOT_START
from rankrun.plan.model import Node, NodePlan, Plan, exported, merged
from rankrun.record import layout
from rankrun.record.recorder import new_run_id
from rankrun.wire import messages as m
from rankrun.wire.codec import dump
from rankrun.wire.framing import Packet

# A rank that only lost its peer can exit before the peer does. Wait this long for the real cause before stopping all.
_ECHO_PATIENCE = 1.0
# What an agent may need on top of the grace period: to kill, and to give up on what will not die.
_KILL_TIME = 3.0
# The same signal at several launchers within this time is one signal, sent to all of them by a scheduler.
_SAME_SIGNAL = 5.0


class Controller:
    def __init__(self, session: Session, server: socket.socket | None) -> None:
        self._session, self._spec, self._loop = session, session.spec, session.loop
        self._run_id = new_run_id()
        self._fleet = Fleet(session)
        self._muster = Muster(session, self._fleet, self._run_id, server, lambda: self._trouble)
        self._ranks: dict[str, range] = {}
        self._running: set[int] = set()
        self._awaited: set[str] = set()  # the nodes that owe an answer to Stop or Finish
        self._awaiting: type[m.Stopped | m.Finished] | None = None
        self._trouble = self._cause_seen = self._killing = False
        self._stop_signal = int(signal.SIGTERM)
        self._signals: dict[int, tuple[float, set[str]]] = {}
        self._stdin: StdinFeed | None = None

    def run(self) -> int:
        session = self._session
        session.on_signals(lambda number: self._signalled(hostname(), number))
        self._loop.on_signal(signal.SIGTSTP, self._suspend)
        session.recorder.open(self._run_id)
        self._event("launch")
        try:
            plan = self._muster.plan()
            self._fleet.on_packet, self._fleet.on_lost = self._receive, self._lost
            if plan and not self._muster.problems():
                self._start(plan)
                self._loop.run_until(lambda: self._trouble or not self._running)
                self._stop()
            elif not self._trouble:
                self._event("refused", findings=dump(self._muster.problems()))
            self._ask_all(m.Finish(), m.Finished, lambda: False, self._spec.node_timeout)
            self._event("end")
            result = verdict.judge(self._run_id, session.recorder.events)
            self._muster.release_port()  # before the others exit: they may start the next job at once
            self._tell_joined(result)
        finally:
            self._muster.close()
        return session.conclude(result)

    def survey(self) -> tuple[list[Node], Plan] | int:
        """The first half of `run`. Returns an exit status only if it was interrupted."""
        self._session.on_signals(lambda number: self._signalled(hostname(), number))
        try:
            plan = self._muster.plan() or Plan(0, [], merged(self._muster.findings), [])
            self._fleet.on_packet, self._fleet.on_lost = self._receive, self._lost
            self._ask_all(m.Finish(), m.Finished, lambda: False, self._spec.node_timeout)
            failed = self._trouble or bool(self._muster.problems())
            self._tell_joined(verdict.Verdict(COULD_NOT_START * failed, f"see the plan on {hostname()}", {}))
        finally:
            self._muster.close()
        self._session.console.close()
        return 128 + self._stop_signal if self._trouble else ([p.node for p in self._muster.peers if p.node], plan)

    def _start(self, plan: Plan) -> None:
        session, spec = self._session, self._spec
        document = plan.document()
        session.recorder.store(layout.PLAN, document)
        if spec.rendezvous and plan.nodes[0].settings["MASTER_PORT"].value == str(spec.rendezvous.port):
            self._muster.release_port()  # rank 0 binds it next
        summary = "; ".join(plan.summary)
        directory = session.recorder.directory
        session.console.say(f"{summary}; logs in {directory}" if directory else summary)
        self._fleet.broadcast(m.Notice(summary), joined_only=True)
        for finding in plan.findings:
            self._announce(findings.line(finding, len(plan.nodes)))
        self._event("start", world_size=plan.world_size)

        for node, stored in zip(plan.nodes, document["nodes"]):
            peer = self._fleet.peers[node.name]
            ranks = self._ranks[node.name] = range(node.ranks[0].rank, node.ranks[-1].rank + 1)
            self._running.update(ranks)
            for rank in node.ranks:
                session.add_rank(rank.rank, node.name, rank.local_rank)
            if peer.joined:
                peer.link.send(m.Planned({**document, "nodes": [stored], "findings": []}))
            peer.link.send(self._start_order(node, plan.world_size))
            if spec.stdin_rank is not None and spec.stdin_rank in ranks and not peer.joined:
                self._stdin = StdinFeed(session, peer.link, spec.stdin_rank)

    def _start_order(self, node: NodePlan, world_size: int) -> m.Start:
        return m.Start(
            [
                m.RankStart(r.rank, exported(r.settings), text.numbers(r.cpus.value) if r.cpus else None)
                for r in node.ranks
            ],
            exported(node.settings),
            list(node.unset),
            self._spec.node.hook,
            self._spec.stdin_rank,
            self._session.draft_interval(world_size),
            self._session.console.verbatim,
        )

    def _stop(self) -> None:
        self._loop.run_until(lambda: self._cause_seen or not self._running, _ECHO_PATIENCE)
        if not self._running:
            return
        grace = self._spec.grace
        slow = self._loop.after(2, self._say_stopping)
        if not self._killing:
            self._ask_all(m.Stop(self._stop_signal, grace), m.Stopped, lambda: self._killing, grace + _KILL_TIME)
        slow.cancel()
        if self._killing:
            self._ask_all(m.Stop(signal.SIGKILL, 0), m.Stopped, lambda: False, _KILL_TIME)
        # A node that has not even answered by now must not hold up the verdict.
        for name in list(self._awaited):
            self._fleet.peers[name].link.close()
            self._lost(self._fleet.peers.pop(name), "it did not answer the order to stop")

    def _say_stopping(self) -> None:
        if self._running:
            name, grace = text.signal_name(self._stop_signal), self._spec.grace
            self._announce(
                f"waiting for {text.ranks(self._running)} to exit after {name}, for up to {grace:g} s (--grace)"
            )

    def _ask_all(
        self,
        order: m.Stop | m.Finish,
        answer: type[m.Stopped | m.Finished],
        give_up: Callable[[], bool],
        patience: float,
    ) -> None:
        self._awaited, self._awaiting = set(self._fleet.peers), answer
        self._fleet.broadcast(order)
        self._loop.run_until(lambda: not self._awaited or give_up(), patience)

    def _tell_joined(self, result: verdict.Verdict) -> None:
        # Each rank's line is left out, or a large job would send every node a list of all the others.
        report = {**result.report, "ranks": []}
        self._fleet.broadcast(m.Outcome(result.exit_code, result.text, report), joined_only=True)
        # They hang up when they have it. If we hung up first, unread pings would reset the connection under it.
        self._awaited = {name for name, peer in self._fleet.peers.items() if peer.joined}
        self._awaiting = None
        self._loop.run_until(lambda: not self._awaited, _KILL_TIME)

    def _announce(self, words: str) -> None:
        self._session.console.say(words)
        self._fleet.broadcast(m.Notice(words), joined_only=True)

    def _event(self, kind: str, **fields: object) -> None:
        recorder = self._session.recorder
        recorder.event(kind, **fields)
        if verdict.is_trouble(recorder.events[-1]):
            self._trouble = True
            self._cause_seen |= not verdict.is_echo(recorder.events[-1])

    def _receive(self, peer: Peer, packet: Packet) -> None:
        ranks = self._ranks.get(peer.name, ())
        if isinstance(packet, m.Output):
            if packet.rank in ranks:
                self._session.output(packet, shown=not peer.joined)
        elif isinstance(packet, m.Exited) and packet.rank in ranks and packet.rank in self._running:
            self._exited(peer, packet)
        elif isinstance(packet, m.Started):
            self._event("spawn", node=peer.name, pids=packet.pids)
        elif isinstance(packet, m.InputTaken) and self._stdin:
            self._stdin.taken()
        elif isinstance(packet, m.Signalled) and packet.signal in signal.valid_signals():
            self._signalled(peer.name, packet.signal)
        elif isinstance(packet, m.Unheard):
            name = text.signal_name(packet.signal)
            self._announce(
                f"warning: {name} was kept from {text.ranks(packet.ranks)}: with no handler, it would be fatal."
            )
        elif isinstance(packet, m.Finished) and packet.unkillable:
            self._event("unkillable", node=peer.name, processes=packet.unkillable)
        if type(packet) is self._awaiting:
            self._awaited.discard(peer.name)

    def _exited(self, peer: Peer, exited: m.Exited) -> None:
        self._running.remove(exited.rank)
        recorder = self._session.recorder
        log = recorder.log_path(exited.rank)
        quoted = exited._replace(
            last_lines=[text.printable(recorder.scrubber.text(line)) for line in exited.last_lines],
            error_file=recorder.scrubber.text(exited.error_file),
        )
        self._event("exit", node=peer.name, **dump(quoted), log=log and os.path.abspath(log))

    def _lost(self, peer: Peer, reason: str) -> None:
        self._awaited.discard(peer.name)
        ranks = [rank for rank in self._ranks.get(peer.name, ()) if rank in self._running]
        self._running.difference_update(ranks)
        if ranks:
            self._event("lost", node=peer.name, ranks=ranks, reason=reason)

    def _signalled(self, origin: str, number: int) -> None:
        now = time.monotonic()
        since, origins = self._signals.get(number, (0.0, set()))
        if origins and origin not in origins and now - since < _SAME_SIGNAL:
            origins.add(origin)
            return
        self._signals[number] = now, {origin}
        name = text.signal_name(number)
        if number in self._spec.notify_signals:
            self._event("notify", node=origin, signal=number)
            self._fleet.broadcast(m.Notify(number))
        elif self._trouble:
            # Only from the keyboard: schedulers and `timeout` repeat SIGTERM without meaning to cut the grace short.
            if number in (signal.SIGINT, signal.SIGQUIT) and self._running and not self._killing:
                self._killing = self._cause_seen = True
                self._announce(f"{name}: killing the ranks now")
        elif self._running or not self._ranks:
            self._stop_signal = number
            self._event("signal", node=origin, signal=number)
            if self._running:
                self._announce(
                    f"{name}: stopping the ranks" + "; press Ctrl-C again to kill them" * (number == signal.SIGINT)
                )

    def _suspend(self, number: int) -> None:
        """Ctrl-Z pauses the whole job. Otherwise the agents would take our silence for a lost link."""
        self._fleet.broadcast(m.Pause(True))
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        self._loop.on_signal(number, self._suspend)
        self._fleet.broadcast(m.Pause(False))
