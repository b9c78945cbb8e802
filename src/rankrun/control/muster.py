"""From a spec to a plan: reach every node, gather its facts, place the ranks, and test the routes."""

from __future__ import annotations

import socket
from typing import Callable

from rankrun import text
from rankrun.agent.routes import TIMEOUT as ROUTE_TIMEOUT
from rankrun.cluster.launcher import Launcher
from rankrun.cluster.process import AgentProcess, end_all
from rankrun.control.fleet import Fleet, Peer
from rankrun.control.session import Session
from rankrun.plan import frameworks, network, planner, routes
from rankrun.plan.model import Finding, Node, Plan, errors, merged
from rankrun.spec import Host
from rankrun.wire import messages as m
from rankrun.wire.framing import Packet

_FIRST_PROGRESS = 2.0


class Muster:
    def __init__(
        self, session: Session, fleet: Fleet, run_id: str, server: socket.socket | None, cancelled: Callable[[], bool]
    ) -> None:
        self.findings: list[Finding] = []
        self.peers: list[Peer] = []  # in rank order
        self._session, self._fleet, self._run_id, self._cancelled = session, fleet, run_id, cancelled
        spec = self._spec = session.spec
        self._hosts = spec.hosts or [Host(session.name, here=True)]
        self._expected = spec.rendezvous.nodes if spec.rendezvous else len(self._hosts)
        self._settled: set[str] = set()  # have answered the question of the moment, or never will
        self._admission = None
        if server:
            from rankrun.control.admission import Admission  # with hmac comes OpenSSL: 4 MB that other jobs can spare

            self._admission = Admission(session, fleet, server, self._hosts[0].name, run_id)
        self._launcher = Launcher(session.loop, spec, self._hosts, self._arrived, self._failed)
        fleet.on_packet, fleet.on_lost = self._receive, self._lost

    def plan(self) -> Plan | None:
        """None if cancelled or if errors came first. A plan may have errors too."""
        self._gather()
        nodes = [peer.node for peer in self.peers if peer.node]
        self.findings += [finding for node in nodes for finding in planner.check(node)]
        if self._over():
            return None
        counts, self.findings = planner.place(self._spec, nodes)
        if self._over():
            return None
        placed = [peer for peer, count in zip(self.peers, counts) if count]
        counts = list(filter(None, counts))
        self._explore(placed, counts)
        if self._over():
            return None
        nodes = [peer.node for peer in placed if peer.node]
        plan = planner.make(self._spec, self._run_id, nodes, counts)
        self.findings = plan.findings
        return plan

    def problems(self) -> list[Finding]:
        return errors(merged(self.findings))

    def release_port(self) -> None:
        if self._admission:
            self._admission.door.close()

    def close(self) -> None:
        self._launcher.cancel()
        self.release_port()
        end_all(self._session.loop, self._launcher.processes)

    def _over(self) -> bool:
        return self._cancelled() or bool(errors(self.findings))

    def _gather(self) -> None:
        loop, waited = self._session.loop, f"{self._spec.start_timeout:g} s"
        self._progress = loop.after(_FIRST_PROGRESS, lambda: self._show_progress(_FIRST_PROGRESS))
        loop.run_until(lambda: len(self._settled) >= self._expected or self._cancelled(), self._spec.start_timeout)
        self._progress.cancel()
        self._launcher.cancel()
        peers = self._fleet.peers
        if self._admission:
            self._admission.open = False
            self.peers = self._admission.order() if len(peers) == self._expected else list(peers.values())
            if sum(peer.joined for peer in self.peers) + 1 < self._expected:
                self.findings.append(self._admission.missing(waited))
        else:
            self.peers = [peers[host.name] for host in self._hosts if host.name in peers]
        fix = "Check that `ssh NODE true` returns. Leave the node out with --exclude, or raise --start-timeout."
        for name in self._waiting_for():
            detail = "it is still looking itself over" if name in peers else self._launcher.last_words(name)
            message = f"no answer in {waited}" + f" ({detail})" * bool(detail)
            self.findings.append(Finding("start.timeout", "error", [name], message, fix))

    def _waiting_for(self) -> list[str]:
        names = dict.fromkeys([*(host.name for host in self._hosts), *self._fleet.peers])
        return [name for name in names if name not in self._settled]

    def _show_progress(self, elapsed: float) -> None:
        ready = f"{len(self._settled) - len(errors(self.findings))} of {text.count(self._expected, 'node')} ready"
        if self._spec.rendezvous:
            self._session.console.say(f"{ready}; waiting for the rest to join at {self._spec.rendezvous.endpoint}")
        else:
            self._session.console.say(f"{ready}; waiting for {text.nodes(self._waiting_for())}")
        pause = min(2 * elapsed, 60)
        self._progress = self._session.loop.after(pause, lambda: self._show_progress(elapsed + pause))

    def _explore(self, peers: list[Peer], counts: list[int]) -> None:
        nodes = [peer.node for peer in peers if peer.node]
        self._settled.clear()
        port = network.asked_port(self._spec, nodes[0])
        beacons = {peer.name: peer.beacon for peer in peers}
        for index, (peer, ports) in enumerate(zip(peers, frameworks.ports_needed(nodes, counts))):
            targets = [
                m.Target(other.name, addresses, other.facts.beacon_port, beacons[other.name])
                for other, addresses in routes.targets(nodes, index)
            ]
            peer.link.send(m.Explore(targets, ports, [port] if port and index == 0 else []))
        patience = max(self._spec.start_timeout, 2 * ROUTE_TIMEOUT)
        self._session.loop.run_until(lambda: len(self._settled) >= len(peers) or self._over(), patience)
        if not self._over() and (late := [peer.name for peer in peers if peer.name not in self._settled]):
            message = f"no result from the route test in {patience:g} s"
            self.findings.append(Finding("start.timeout", "error", late, message, "Raise --start-timeout."))

    def _arrived(self, host: Host, process: AgentProcess, program: m.Program) -> None:
        spec = self._spec
        peer = Peer(host.name, process.link, process, spec.node, host.slots)
        peer.node_rank = spec.rendezvous.node_rank if spec.rendezvous else None
        self._fleet.add(peer, program, alone=self._expected == 1)

    def _failed(self, finding: Finding) -> None:
        self.findings.append(finding)
        self._settled.update(finding.nodes)

    def _lost(self, peer: Peer, reason: str) -> None:
        if peer.joined and self._admission and self._admission.open:  # it may be started again
            self._settled.discard(peer.name)
            self._session.console.say(f"warning: {peer.name} left before the job started.")
        else:
            self._failed(Finding("node.lost", "error", [peer.name], reason, "Check the node, or use --exclude."))

    def _receive(self, peer: Peer, packet: Packet) -> None:
        if isinstance(packet, m.Prepared) and peer.node is None:
            peer.node = Node(peer.name, packet.facts, peer.slots, peer.options)
            self._settled.add(peer.name)
        elif isinstance(packet, m.Explored) and peer.node and self.peers:
            peer.node = peer.node._replace(survey=packet.survey)
            self._settled.add(peer.name)
