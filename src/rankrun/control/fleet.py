"""The controller's links to its nodes, and whether each is still there."""

from __future__ import annotations

import os
import time
from collections import deque
from typing import Callable

from rankrun.cluster.process import AgentProcess
from rankrun.control.session import Session
from rankrun.plan.model import Node
from rankrun.plan.names import WATCHED
from rankrun.reactor.link import Link, pulse
from rankrun.wire import messages as m
from rankrun.wire.framing import Packet, encode
from rankrun.wire.options import NodeOptions


class Clock:
    """Puts a node's times on our own clock. Wall clocks are never compared: they may be minutes apart."""

    def __init__(self) -> None:
        self._readings: deque[tuple[float, float]] = deque(maxlen=32)  # error and offset; old ones go, as clocks drift

    def read(self, pong: m.Pong) -> None:
        error = (time.monotonic() - pong.sent) / 2
        self._readings.append((error, pong.sent + error - pong.now))

    def ours(self, theirs: float) -> tuple[float, float]:
        """The time, and how far off it can be."""
        now = time.monotonic()
        error, offset = min(self._readings, default=(1.0, now - theirs))
        return min(now, theirs + offset), error


class Peer:
    """One node. Without a process of ours leading to it, it is one that joined by itself."""

    def __init__(
        self, name: str, link: Link, process: AgentProcess | None, options: NodeOptions, slots: int | None = None
    ) -> None:
        self.name, self.link, self.process, self.options, self.slots = name, link, process, options, slots
        self.beacon = os.urandom(12).hex()
        self.clock = Clock()
        self.node_rank: int | None = None
        self.node: Node | None = None  # once its facts are in

    @property
    def joined(self) -> bool:
        return self.process is None


class Fleet:
    def __init__(self, session: Session) -> None:
        self.peers: dict[str, Peer] = {}
        self.on_packet: Callable[[Peer, Packet], object] = lambda peer, packet: None
        self.on_lost: Callable[[Peer, str], object] = lambda peer, reason: None
        self._timeout = session.spec.node_timeout
        session.loop.every(pulse(self._timeout), self._pulse)

    def add(self, peer: Peer, program: m.Program | None, alone: bool) -> None:
        self.peers[peer.name] = peer
        peer.link.on_packet = lambda p: peer.clock.read(p) if isinstance(p, m.Pong) else self.on_packet(peer, p)
        peer.link.on_close = lambda reason: self._closed(peer, reason)
        peer.link.send(m.Ping(time.monotonic()))
        peer.link.send(m.Prepare(program, self._timeout, None if alone else peer.beacon, WATCHED))

    def broadcast(self, message: m.Message, joined_only: bool = False) -> None:
        frame = encode(message)
        for peer in self.peers.values():
            if peer.joined or not joined_only:
                peer.link.write(frame)

    def _pulse(self) -> None:
        for peer in list(self.peers.values()):
            if not peer.link.closed and peer.link.overdue(self._timeout):
                peer.link.close()
                if peer.process:
                    peer.process.terminate()
                self._lose(peer, f"no word from it for {self._timeout:g} s: it is down, frozen or cut off")
        self.ping()

    def ping(self) -> None:
        self.broadcast(m.Ping(time.monotonic()))

    def _closed(self, peer: Peer, reason: str) -> None:
        process = peer.process
        if process is None:
            self._lose(peer, f"{reason}: its launcher ended, or the node went down")
        else:
            unexplained = f"{reason}: its agent was killed, or the node went down"
            process.when_ended(lambda: self._lose(peer, process.last_line() or unexplained), patience=0.1)

    def _lose(self, peer: Peer, reason: str) -> None:
        if self.peers.pop(peer.name, None):
            self.on_lost(peer, reason)
