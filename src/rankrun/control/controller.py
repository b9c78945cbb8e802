"""The controller: one job from the first contact to the verdict."""

from __future__ import annotations

import os
import signal
import socket
import time
from typing import Callable

from rankrun import text
from rankrun.control import orders, planning, scheduler
from rankrun.control.desk import Desk
from rankrun.control.fleet import Fleet, Peer
from rankrun.control.mpi import MpiRelay
from rankrun.control.muster import Muster
from rankrun.control.session import Session
from rankrun.control.stdin import StdinFeed
from rankrun.control.watch import Watch
from rankrun.diagnose import findings, verdict
from rankrun.plan.model import Finding, Plan, errors
from rankrun.record import layout
from rankrun.record.recorder import new_run_id
from rankrun.wire import messages as m
from rankrun.wire.codec import dump
from rankrun.wire.evidence import Stack
from rankrun.wire.framing import Packet

# After the first failure, the other ranks get this long to show errors of their own, which our SIGTERM would bury.
_SETTLE = 0.5
# If all that has been seen are echoes, the culprit may be slow to die, and gets this much more.
_ECHO_PATIENCE = 0.7
# What an agent may need on top of the grace period: to kill, and to give up on what will not die.
_KILL_TIME = 3.0
# The same signal at several launchers within this time is one signal, sent to all of them by a scheduler.
_SAME_SIGNAL = 5.0

Preflight = Callable[[Session, Fleet, Plan, Callable[[], bool]], list[Finding]]


class Controller:
    def __init__(self, session: Session, server: socket.socket | None, preflight: Preflight | None) -> None:
        self._preflight = preflight
        self._session, self._spec, self._loop = session, session.spec, session.loop
        self._run_id = new_run_id()
        self._fleet = Fleet(session)
        self._muster = Muster(session, self._fleet, self._run_id, server, lambda: self._trouble)
        self._ranks: dict[str, range] = {}
        self._running: set[int] = set()
        self._failed: set[int] = set()
        self._trouble = self._ordered = self._killing = self._slurms_deadline = self._requeue = False
        self._stop_signal = int(signal.SIGTERM)
        self._signals: dict[int, tuple[float, set[str]]] = {}
        self._stdin: StdinFeed | None = None
        self._watch: Watch | None = None
        self._mpi: MpiRelay | None = None
        self._desk = Desk(session, self._stop_requested)

    def run(self) -> int:
        session = self._session
        session.on_signals(lambda number: self._signalled(self._session.name, number))
        self._loop.on_signal(signal.SIGTSTP, self._suspend)
        session.recorder.open(self._run_id)
        self._desk.open()
        self._event("launch")
        try:
            self._fleet.on_packet, self._fleet.on_lost = self._receive, self._lost
            plan = self._plan()
            if problems := errors(plan.findings):
                if not self._trouble:
                    self._event("refused", findings=dump(problems))
            elif not self._trouble:
                self._start(plan)
                self._loop.run_until(lambda: self._trouble or not self._running)
                self._stop()
            self._fleet.ask_all(m.Finish(), m.Finished, self._spec.node_timeout)
            self._event("end")
            result = verdict.judge(self._run_id, session.recorder.events)
            self._muster.release_port()  # before the others exit: they may start the next job at once
            # Each rank's line is left out, or a large job would send every node a list of all the others.
            self._fleet.tell_joined(m.Outcome(result.exit_code, result.text, {**result.report, "ranks": []}))
        finally:
            self._muster.close()
        status = session.conclude(result)
        if self._requeue and (error := scheduler.requeue(self._spec.env)):  # last, since Slurm then kills us
            session.console.say(f"warning: the job could not be requeued: {error}")
            session.console.close()
        return status

    def _plan(self) -> Plan:
        def cancelled() -> bool:
            return self._trouble

        if (findings := self._muster.gather()) or cancelled():
            return planning.no_plan(findings)
        plan = planning.make(self._spec, self._fleet, self._run_id, self._muster.fit(), cancelled)
        if self._preflight and plan.nodes and not errors(plan.findings):
            self._muster.release_port()
            found = self._preflight(self._session, self._fleet, plan, cancelled)
            plan = plan._replace(findings=plan.findings + found)
        return plan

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
        placement = {node.name: [node.ranks[0].rank, len(node.ranks)] for node in plan.nodes}
        logs = directory and os.path.abspath(layout.attempt(directory, 0))
        self._event(
            "start", world_size=plan.world_size, nodes=placement, logs=logs, mpi=plan.wiring not in ("", "gloo")
        )
        nodes = {rank.rank: node.name for node in plan.nodes for rank in node.ranks}
        self._watch = self._desk.watch = Watch(session, self._fleet, nodes, self._announce, self._event)
        self._fleet.ping()  # while the nodes are idle, for a good reading of their clocks

        for node, stored in zip(plan.nodes, document["nodes"]):
            peer = self._fleet.peers[node.name]
            ranks = self._ranks[node.name] = range(node.ranks[0].rank, node.ranks[-1].rank + 1)
            self._running.update(ranks)
            for rank in node.ranks:
                session.add_rank(rank.rank, node.name, rank.local_rank)
            if peer.joined:
                peer.link.send(m.Planned({**document, "nodes": [stored], "findings": [], "addresses": []}))
            peer.link.send(orders.start(session, node, plan))
            if spec.stdin_rank is not None and spec.stdin_rank in ranks and not peer.joined:
                self._stdin = StdinFeed(session, peer.link, spec.stdin_rank)

        if plan.mpirun:
            self._mpi = MpiRelay(
                session, self._fleet, plan, self._event, lambda: bool(self._running), lambda: self._trouble
            )

    def _stop(self) -> None:
        assert self._watch
        self._watch.close()
        if self._running and not self._ordered:
            self._gather_evidence(self._watch)
        if not self._running:
            return
        self._event("stop")
        if self._stop_signal == signal.SIGTERM and self._ordered and "SLURM_JOB_ID" in self._spec.env:
            self._loop.run_until(lambda: self._slurms_deadline, 0.3)
        grace = max(self._spec.grace, scheduler.LONGEST_DEADLINE * self._slurms_deadline)
        slow = self._loop.after(2, lambda: self._say_stopping(grace))
        if not self._killing:
            order = m.Stop(self._stop_signal, grace)
            stopped = self._fleet.ask_all(order, m.Stopped, grace + _KILL_TIME, lambda: self._killing)
        slow.cancel()
        if self._killing:
            stopped = self._fleet.ask_all(m.Stop(signal.SIGKILL, 0), m.Stopped, _KILL_TIME)
        # A node that has not even answered by now must not hold up the verdict.
        for peer in [peer for peer in self._fleet.peers.values() if peer not in stopped]:
            self._fleet.drop(peer, "it did not answer the order to stop")

    def _gather_evidence(self, watch: Watch) -> None:
        from rankrun.diagnose import crash

        def all_failed() -> bool:
            return self._ordered or self._running <= self._failed

        def explained() -> bool:
            cause = crash.root_cause(crash.History(self._session.recorder.events))
            return cause is not None and cause.kind not in ("unknown", "timeout")

        self._loop.run_until(all_failed, _SETTLE)
        if all_failed() or explained():
            return
        snapshots: list[list[Stack]] = []
        watch.inspect(snapshots.append)
        self._loop.run_until(all_failed, _ECHO_PATIENCE)
        if not explained():
            self._loop.run_until(lambda: snapshots or self._ordered)
            self._event("stacks", stacks=dump(snapshots[0] if snapshots else []))

    def _say_stopping(self, grace: float) -> None:
        if self._running:
            limit = "until Slurm kills them" if self._slurms_deadline else f"for up to {grace:g} s (--grace)"
            self._announce(
                f"waiting for {text.ranks(self._running)} to exit after {text.signal_name(self._stop_signal)}, {limit}"
            )

    def _announce(self, words: str) -> None:
        self._session.console.say(words)
        self._fleet.broadcast(m.Notice(words), joined_only=True)

    def _event(self, kind: str, **fields: object) -> None:
        recorder = self._session.recorder
        recorder.event(kind, **fields)
        if verdict.is_trouble(recorder.events[-1]):
            self._trouble = True
            self._ordered |= kind in ("signal", "hang")

    def _receive(self, peer: Peer, packet: Packet) -> None:
        ranks = self._ranks.get(peer.name, ())
        if self._mpi:
            self._mpi.receive(peer, packet)
        if isinstance(packet, m.Output):
            if packet.rank in ranks:
                self._session.output(packet, shown=not peer.joined)
                self._desk.saw(packet)
        elif isinstance(packet, (m.Sampled, m.Inspected)) and self._watch:
            self._watch.receive(peer, packet)
        elif isinstance(packet, (m.Raised, m.Left, m.Doomed, m.Exited)):
            if packet.rank in ranks and packet.rank in self._running:
                self._rank_event(peer, packet)
        elif isinstance(packet, m.Started):
            self._event("spawn", node=peer.name, pids=packet.pids)
        elif isinstance(packet, m.InputTaken) and self._stdin:
            self._stdin.taken()
        elif isinstance(packet, m.Signalled) and packet.signal in signal.valid_signals():
            self._slurms_deadline |= packet.from_slurm and packet.signal == signal.SIGTERM
            self._signalled(peer.name, packet.signal)
        elif isinstance(packet, m.Unheard):
            name = text.signal_name(packet.signal)
            self._announce(
                f"warning: {name} was kept from {text.ranks(packet.ranks)}: with no handler, it would be fatal."
            )
        elif isinstance(packet, m.Finished) and packet.unkillable:
            self._event("unkillable", node=peer.name, processes=packet.unkillable)

    def _rank_event(self, peer: Peer, packet: m.Raised | m.Left | m.Doomed | m.Exited) -> None:
        assert self._watch
        fields = {"node": text.machine(peer.name), **dump(packet)}
        if isinstance(packet, m.Doomed):
            self._failed.add(packet.rank)
        else:
            fields["at"], fields["slack"] = peer.clock.ours(packet.at)
        if isinstance(packet, m.Left):
            self._watch.left(packet.rank)
        elif isinstance(packet, m.Exited):
            self._running.remove(packet.rank)
            self._watch.exited(packet.rank)
            log = self._session.recorder.log_path(packet.rank)
            fields["log"] = log and os.path.abspath(log)
        self._event("exit" if isinstance(packet, m.Exited) else type(packet).__name__.lower(), **fields)

    def _lost(self, peer: Peer, reason: str) -> None:
        ranks = [rank for rank in self._ranks.get(peer.name, ()) if rank in self._running]
        self._running.difference_update(ranks)
        if ranks:
            self._event("lost", node=text.machine(peer.name), ranks=ranks, reason=reason)

    def _signalled(self, origin: str, number: int) -> None:
        now = time.monotonic()
        since, origins = self._signals.get(number, (0.0, set()))
        if origins and origin not in origins and now - since < _SAME_SIGNAL:
            origins.add(origin)
            return
        self._signals[number] = now, {origin}
        self._slurms_deadline |= number == signal.SIGTERM and self._spec.detected.startswith("Slurm step")
        name = text.signal_name(number)
        if number in self._spec.notify_signals:
            self._event("notify", node=origin, signal=number)
            self._fleet.broadcast(m.Notify(number))
        elif self._trouble and number in (signal.SIGINT, signal.SIGQUIT):
            # Only from the keyboard: schedulers and `timeout` repeat SIGTERM without meaning to cut the grace short.
            self._kill_now(name)
        elif number == self._spec.requeue_on:
            self._requeue |= not self._trouble and bool(self._running)
            self._interrupt(origin, number, "requeue")
        elif not self._ordered:
            self._interrupt(origin, number, scheduler.reason(self._spec.env) if number == signal.SIGTERM else "")

    def _stop_requested(self, host: str, kill: bool) -> None:
        self._interrupt(host, signal.SIGTERM, "request")
        if kill:
            self._kill_now("rankrun stop --kill")

    def _interrupt(self, origin: str, number: int, why: str) -> None:
        """Recorded even if the job is failing: ranks that died just before may have died of the same signal."""
        if self._ordered or not (self._running or self._trouble or not self._ranks):
            return
        if self._running and not self._trouble:
            hint = "; press Ctrl-C again to kill them" * (number == signal.SIGINT)
            self._announce(
                f"{'rankrun stop' if why == 'request' else text.signal_name(number)}: stopping the ranks{hint}"
            )
        if not self._trouble:
            self._stop_signal = number
        self._event("signal", node=origin, signal=number, why=why)

    def _kill_now(self, why: str) -> None:
        if self._running and not self._killing:
            self._killing = self._ordered = True
            self._announce(f"{why}: killing the ranks now")

    def _suspend(self, number: int) -> None:
        """Ctrl-Z pauses the whole job. Otherwise the agents would take our silence for a lost link."""
        self._fleet.broadcast(m.Pause(True))
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        self._loop.on_signal(number, self._suspend)
        self._fleet.broadcast(m.Pause(False))
        if self._watch:
            self._watch.progress.alive = time.monotonic()
