"""The controller's part in --mpi: starting mpirun, and carrying its logins to the other nodes' agents."""

from __future__ import annotations

from typing import Callable

from rankrun import text
from rankrun.control.fleet import Fleet, Peer
from rankrun.control.session import Session
from rankrun.plan.model import Plan
from rankrun.wire import messages as m
from rankrun.wire.framing import Packet


class MpiRelay:
    def __init__(
        self,
        session: Session,
        fleet: Fleet,
        plan: Plan,
        event: Callable[..., object],
        running: Callable[[], bool],
        failing: Callable[[], bool],
    ) -> None:
        self._session, self._event, self._running, self._failing = session, event, running, failing
        self._peers = {address: fleet.peers[node.name] for address, node in zip(plan.addresses, plan.nodes)}
        self._unstarted = {node.name for node in plan.nodes}
        self._head, self._launcher = fleet.peers[plan.nodes[0].name], plan.mpirun[0].rpartition("/")[2]
        self._head.link.send(m.RunMpi(plan.mpirun, is_mpirun=True))
        self._timer = session.loop.after(session.spec.start_timeout, self._check_started)

    def close(self) -> None:
        self._timer.cancel()

    def receive(self, peer: Peer, packet: Packet) -> None:
        if isinstance(packet, m.MpiLogin) and peer is self._head and packet.host in self._peers:
            self._peers[packet.host].link.send(m.RunMpi(["/bin/sh", "-c", packet.command], is_mpirun=False))
        elif isinstance(packet, m.Started):
            self._unstarted.discard(peer.name)
        elif isinstance(packet, m.Notice) and self._running() and not self._failing():
            for line in filter(str.strip, packet.text.splitlines()):
                self._session.console.say(f"{self._launcher} on {peer.name}: {line}")
        elif isinstance(packet, m.MpiEnded) and peer is not self._head:
            if packet.code and peer.name in self._unstarted:
                self._ended(f"MPI's daemon on {peer.name} exited with status {packet.code}", packet.last_lines)
        elif isinstance(packet, m.MpiEnded) and (packet.code or self._unstarted) and self._running():
            self._ended(f"{self._launcher} exited with status {packet.code}", packet.last_lines)

    def _check_started(self) -> None:
        if self._unstarted:
            self._ended(
                f"{self._launcher} had not started the ranks of {text.nodes(sorted(self._unstarted))} in time", []
            )

    def _ended(self, summary: str, last_lines: list[str]) -> None:
        self._event("mpirun", summary=summary, last_lines=last_lines, started=not self._unstarted)
