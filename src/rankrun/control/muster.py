"""Reaching every node, and gathering its facts."""

from __future__ import annotations

import socket
from typing import Callable

from rankrun import text
from rankrun.cluster.launcher import Launcher
from rankrun.cluster.process import AgentProcess, end_all
from rankrun.control.fleet import Fleet, Peer
from rankrun.control.session import Session
from rankrun.plan import planner
from rankrun.plan.model import Finding, Node, merged
from rankrun.spec import Host
from rankrun.wire import messages as m
from rankrun.wire.facts import Facts

_FIRST_PROGRESS = 2.0


class Muster:
    def __init__(
        self, session: Session, fleet: Fleet, run_id: str, server: socket.socket | None, cancelled: Callable[[], bool]
    ) -> None:
        self._session, self._fleet, self._cancelled = session, fleet, cancelled
        spec = self._spec = session.spec
        self._hosts = spec.hosts or [Host(session.name, here=True)]
        self._expected = spec.rendezvous.nodes if spec.rendezvous else len(self._hosts)
        self._seen: dict[str, Peer] = {}  # whose facts are in
        self._unfit: dict[str, list[Finding]] = {}
        self._settled: set[str] = set()  # one or the other
        self._admission = None
        if server:
            from rankrun.control.admission import Admission  # with hmac comes OpenSSL: 4 MB that other jobs can spare

            self._admission = Admission(session, fleet, server, self._hosts[0].name, run_id)
        self._launcher = Launcher(session.loop, spec, self._hosts, self._arrived, self._failed)
        fleet.on_prepared, fleet.on_gone = self._prepared, self._gone

    def gather(self) -> list[Finding]:
        """Waits for every node. Returns why some cannot take part."""
        loop, waited = self._session.loop, f"{self._spec.start_timeout:g} s"
        self._progress = loop.after(_FIRST_PROGRESS, lambda: self._show_progress(_FIRST_PROGRESS))
        loop.run_until(lambda: len(self._settled) >= self._expected or self._cancelled(), self._spec.start_timeout)
        self._progress.cancel()
        self._launcher.cancel()
        findings = [finding for found in self._unfit.values() for finding in found]
        if self._admission:
            self._admission.open = False
            if sum(peer.joined for peer in self._fleet.peers.values()) + 1 < self._expected:
                findings.append(self._admission.missing(waited))
        fix = "Check that `ssh NODE true` returns. Leave the node out with --exclude, or raise --start-timeout."
        for name in self._waiting_for():
            detail = "it is still looking itself over" if name in self._fleet.peers else self._launcher.last_words(name)
            message = f"no answer in {waited}" + f" ({detail})" * bool(detail)
            findings.append(Finding("start.timeout", "error", [name], message, fix))
        return merged(findings)

    def seen(self) -> list[Peer]:
        """The nodes whose facts are in, in the order of their ranks."""
        if self._admission:
            return self._admission.order(list(self._seen.values()))
        return [self._seen[host.name] for host in self._hosts if host.name in self._seen]

    def fit(self) -> list[Peer]:
        return [peer for peer in self.seen() if peer.name not in self._unfit]

    def release_port(self) -> None:
        if self._admission:
            self._admission.door.close()

    def close(self) -> None:
        self._launcher.cancel()
        self.release_port()
        end_all(self._session.loop, self._launcher.processes)

    def _waiting_for(self) -> list[str]:
        names = dict.fromkeys([*(host.name for host in self._hosts), *self._fleet.peers])
        return [name for name in names if name not in self._settled]

    def _show_progress(self, elapsed: float) -> None:
        ready = f"{len(self._settled) - len(self._unfit)} of {text.count(self._expected, 'node')} ready"
        if self._spec.rendezvous:
            self._session.console.say(f"{ready}; waiting for the rest to join at {self._spec.rendezvous.endpoint}")
        else:
            self._session.console.say(f"{ready}; waiting for {text.nodes(self._waiting_for())}")
        pause = min(2 * elapsed, 60)
        self._progress = self._session.loop.after(pause, lambda: self._show_progress(elapsed + pause))

    def _arrived(self, host: Host, process: AgentProcess, program: m.Program) -> None:
        spec = self._spec
        peer = Peer(host.name, process.link, process, spec.node, host.slots)
        peer.node_rank = spec.rendezvous.node_rank if spec.rendezvous else None
        self._fleet.add(peer, program, alone=self._expected == 1)

    def _prepared(self, peer: Peer, facts: Facts) -> None:
        if peer.name not in self._seen:
            peer.node = Node(peer.name, facts, peer.node.slots, peer.node.options)
            self._seen[peer.name] = peer
            self._settled.add(peer.name)
            for finding in planner.check(peer.node):
                self._failed(finding)

    def _failed(self, finding: Finding) -> None:
        self._unfit.setdefault(finding.nodes[0], []).append(finding)
        self._settled.update(finding.nodes)

    def _gone(self, peer: Peer) -> None:
        self._seen.pop(peer.name, None)
        if peer.joined and self._admission and self._admission.open:  # it may be started again
            self._settled.discard(peer.name)
            self._unfit.pop(peer.name, None)
            self._session.console.say(f"warning: {peer.name} left before the job started.")
        elif peer.loss:
            self._failed(peer.loss)
