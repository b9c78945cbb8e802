"""One attempt at a job: from starting its ranks until all have ended."""

from __future__ import annotations

import gc
import os
import signal
import time
from typing import Any

from rankrun import text
from rankrun.control import orders, scheduler
from rankrun.control.fleet import Fleet, Peer
from rankrun.control.mpi import MpiRelay
from rankrun.control.recovery import Ending, Marks
from rankrun.control.session import Session
from rankrun.control.watch import Watch
from rankrun.diagnose import verdict
from rankrun.plan.model import Plan
from rankrun.record import layout
from rankrun.wire import messages as m
from rankrun.wire.codec import Dumped, dump
from rankrun.wire.evidence import Stack
from rankrun.wire.framing import Packet

# After the first failure, the other ranks get this long to show errors of their own, which our SIGTERM would bury.
# When a restart may follow, they get only a glance if the cause is plain by then.
_SETTLE, _GLANCE = 0.5, 0.03
# If all that has been seen are echoes, the culprit may be slow to die, and gets this much more.
_ECHO_PATIENCE = 0.7
# What an agent may need on top of the grace period: to kill, and to give up on what will not die.
_KILL_TIME = 3.0


class Attempt:
    def __init__(self, session: Session, fleet: Fleet) -> None:
        self.ranks: dict[str, range] = {}
        self.running: set[int] = set()
        self.watch: Watch | None = None
        self.trouble = False  # it must end
        self.ordered = False  # and not because a rank failed, so there is no evidence to wait for
        self.killing = self.slurms_deadline = False
        self.stop_signal = int(signal.SIGTERM)
        self._session, self._spec, self._loop, self._fleet = session, session.spec, session.loop, fleet
        self._failed: set[int] = set()
        self._mpi: MpiRelay | None = None
        self._marks, self._written, self._seconds = Marks(), 0, 0.0
        self._may_restart = False

    def event(self, kind: str, **fields: object) -> None:
        recorder = self._session.recorder
        recorder.event(kind, **fields)
        if verdict.is_trouble(recorder.events[-1]):
            self.trouble = True
            self.ordered |= kind in ("signal", "hang", "regroup")

    def announce(self, *lines: str) -> None:
        for line in lines:
            self._session.console.say(line)
        self._fleet.broadcast(m.Notice("\nrankrun: ".join(lines)), joined_only=True)

    def start(self, plan: Plan, may_restart: bool) -> None:
        session = self._session
        placement = {node.name: [node.ranks[0].rank, len(node.ranks)] for node in plan.nodes}
        directory, number = session.recorder.directory, session.recorder.attempt
        logs = directory and os.path.abspath(layout.attempt(directory, number))
        self.event("start", world_size=plan.world_size, nodes=placement, logs=logs, mpi=plan.wiring not in ("", "gloo"))
        nodes = {rank.rank: node.name for node in plan.nodes for rank in node.ranks}
        self.watch = Watch(session, self._fleet, nodes, self.announce, self.event)
        self._may_restart = may_restart
        more: dict[str, Any] = {"attempt": number, "last": not may_restart}
        more["preload"] = self._spec.recovery.preload * may_restart
        self._fleet.ping()  # while the nodes are idle, for a good reading of their clocks
        for node in plan.nodes:
            ranks = self.ranks[node.name] = range(node.ranks[0].rank, node.ranks[-1].rank + 1)
            self.running.update(ranks)
            for rank in node.ranks:
                session.add_rank(rank.rank, node.name, rank.local_rank)
            peer = self._fleet.peers[node.name]
            peer.link.send(orders.start(session, node, plan)._replace(**more))
            if self._spec.stdin_rank in ranks and not peer.joined:
                session.feed_stdin(peer.link)
        if plan.mpirun:
            self._mpi = MpiRelay(
                session, self._fleet, plan, self.event, lambda: bool(self.running), lambda: self.trouble
            )
        self._record(plan)
        if number:
            gc.collect()  # the attempt before: collections are otherwise so rare that a hundred would pile up

    def _record(self, plan: Plan) -> None:
        """Only once the ranks are on their way."""
        document = plan.document()
        self._session.recorder.store_plan(document)
        shared = {**document, "findings": [], "addresses": [], "mpirun": []}
        for stored in document["nodes"]:
            if (peer := self._fleet.peers[stored["name"]]).keeps_records:
                peer.link.send(m.Planned(Dumped(shared, nodes=[stored])))

    def see_through(self) -> None:
        assert self.watch
        began = time.monotonic()
        self._loop.run_until(lambda: self.trouble or not self.running)
        self._seconds = time.monotonic() - began
        self.watch.close()
        if self.running and not self.ordered:
            self._gather_evidence(self.watch)
        if self.running:
            self._stop()
        if self._mpi:
            self._mpi.close()

    def ending(self, cause: dict[str, Any]) -> Ending:
        assert self.watch
        nodes = {text.machine(self.watch.nodes[rank]) for rank in cause.get("ranks", ())}
        return Ending(cause, nodes, self._seconds, self._marks.highest, self._written)

    def receive(self, peer: Peer, packet: Packet) -> None:
        ranks = self.ranks.get(peer.name, ())
        if self._mpi:
            self._mpi.receive(peer, packet)
        if isinstance(packet, m.Output):
            if packet.rank in ranks:
                self._session.output(packet, shown=not peer.joined)
                if self._spec.recovery.max_restarts:
                    self._marks.see(packet.data)
        elif isinstance(packet, (m.Sampled, m.Inspected)) and self.watch:
            self.watch.receive(peer, packet)
        elif isinstance(packet, (m.Raised, m.Left, m.Doomed, m.Exited)):
            if packet.rank in ranks and packet.rank in self.running:
                self._rank_event(peer, packet)
        elif isinstance(packet, m.Started):
            self.event("spawn", node=peer.name, pids=packet.pids, preloaded=packet.preloaded)
        elif isinstance(packet, (m.Finished, m.Cleared)) and packet.unkillable:
            self.event("unkillable", node=peer.name, processes=packet.unkillable)

    def lost(self, peer: Peer, reason: str) -> None:
        ranks = [rank for rank in self.ranks.pop(peer.name, ()) if rank in self.running]
        self.running.difference_update(ranks)
        if ranks:
            self._session.recorder.log_path(ranks[0])
            self.event("lost", node=text.machine(peer.name), ranks=ranks, reason=reason)

    def _stop(self) -> None:
        self.event("stop")
        if self.stop_signal == signal.SIGTERM and self.ordered and "SLURM_JOB_ID" in self._spec.env:
            self._loop.run_until(lambda: self.slurms_deadline, 0.3)
        grace = max(self._spec.grace, scheduler.LONGEST_DEADLINE * self.slurms_deadline)
        peers = [self._fleet.peers[name] for name in self.ranks]
        slow = self._loop.after(2, lambda: self._say_stopping(grace))
        if not self.killing:
            order = m.Stop(self.stop_signal, grace)
            stopped = self._fleet.ask(dict.fromkeys(peers, order), m.Stopped, grace + _KILL_TIME, lambda: self.killing)
        slow.cancel()
        if self.killing:
            stopped = self._fleet.ask(dict.fromkeys(peers, m.Stop(signal.SIGKILL, 0)), m.Stopped, _KILL_TIME)
        # A node that has not even answered by now must not hold up the verdict.
        for peer in (peer for peer in peers if peer not in stopped):
            self._fleet.drop(peer, "it did not answer the order to stop")

    def _gather_evidence(self, watch: Watch) -> None:
        from rankrun.diagnose import crash

        def all_failed() -> bool:
            return self.ordered or self.running <= self._failed

        def explained() -> bool:
            cause = crash.root_cause(crash.History(self._session.recorder.events))
            if cause and cause.kind == "early_exit" and cause.rank in self.running and not cause.frame:
                return False  # it is on its way out, and its status is worth waiting for
            return cause is not None and cause.kind not in ("unknown", "timeout")

        for seconds in (_GLANCE, 3 * _GLANCE, _SETTLE) if self._may_restart else (_SETTLE,):
            if self._loop.run_until(all_failed, seconds) or explained():
                return
        snapshots: list[list[Stack]] = []
        watch.inspect(snapshots.append)
        self._loop.run_until(all_failed, _ECHO_PATIENCE)
        if not explained():
            self._loop.run_until(lambda: snapshots or self.ordered)
            self.event("stacks", stacks=dump(snapshots[0] if snapshots else []))

    def _say_stopping(self, grace: float) -> None:
        if self.running:
            limit = "until Slurm kills them" if self.slurms_deadline else f"for up to {grace:g} s (--grace)"
            name = text.signal_name(self.stop_signal)
            self.announce(f"waiting for {text.ranks(self.running)} to exit after {name}, {limit}")

    def _rank_event(self, peer: Peer, packet: m.Raised | m.Left | m.Doomed | m.Exited) -> None:
        assert self.watch
        fields = {"node": text.machine(peer.name), **dump(packet)}
        if isinstance(packet, m.Doomed):
            self._failed.add(packet.rank)
        else:
            fields["at"], fields["slack"] = peer.clock.ours(packet.at)
        if isinstance(packet, m.Left):
            self.watch.left(packet.rank)
        elif isinstance(packet, m.Exited):
            self.running.remove(packet.rank)
            self.watch.exited(packet.rank)
            self._written = max(self._written, packet.written)
            fields["log"] = self._session.recorder.log_path(packet.rank)
        self.event("exit" if isinstance(packet, m.Exited) else type(packet).__name__.lower(), **fields)
