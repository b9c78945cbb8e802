"""Watching a running job: taking its stacks, and noticing when it has stalled."""

from __future__ import annotations

import itertools
import time
from typing import Callable

from rankrun import text
from rankrun.control.fleet import Fleet, Peer
from rankrun.control.session import Session
from rankrun.diagnose import stacks, verdict
from rankrun.diagnose.progress import Progress
from rankrun.wire import messages as m
from rankrun.wire.codec import dump
from rankrun.wire.evidence import Stack

_ANSWER_TIME = 4.0


def sample_interval(session: Session, world_size: int) -> float:
    """Several samples to the shortest limit, and in all no more than a thousand a second."""
    limits = [limit / 6 for limit in (session.spec.hang_warning, session.spec.hang_timeout) if limit]
    return max(0.2, min([1.0, *limits]), world_size / 1000)


class Watch:
    def __init__(
        self,
        session: Session,
        fleet: Fleet,
        nodes: dict[int, str],
        announce: Callable[[str], object],
        event: Callable[..., object],
    ) -> None:
        self.nodes = nodes
        self.progress = Progress(range(len(nodes)), time.monotonic())
        self.throttled: dict[str, float] = {}
        self.finished: list[int] = []
        self.stalled = False  # and the user has been told
        self._session, self._fleet, self._announce, self._event = session, fleet, announce, event
        self._interval = sample_interval(session, len(nodes))
        self._requests = itertools.count()
        self._open: dict[int, tuple[set[str], list[Stack], Callable[[list[Stack]], object]]] = {}
        self._next_look = 0.0
        self._suspected = False
        self._closed_groups: dict[int, int | None] = {}
        self._timer = session.loop.every(self._interval, self._check)

    def close(self) -> None:
        self._timer.cancel()

    def exited(self, rank: int) -> None:
        self.progress.remove(rank, time.monotonic())
        self.finished.append(rank)

    def left(self, rank: int) -> None:
        self._closed_groups[rank] = None

    def receive(self, peer: Peer, packet: m.Sampled | m.Inspected) -> None:
        if isinstance(packet, m.Sampled):
            self.throttled[peer.name] = packet.throttled
            for sample in (sample for sample in packet.samples if self.nodes.get(sample.rank) == peer.name):
                self.progress.add(sample, packet.at, time.monotonic())
                if sample.rank in self._closed_groups:
                    self._see_if_rejoined(sample.rank, sample.completed)
        elif packet.request in self._open:
            awaited, found, _ = self._open[packet.request]
            found += [stack for stack in packet.stacks if self.nodes.get(stack.rank) == peer.name]
            awaited.discard(peer.name)
            if not awaited:
                self._answered(packet.request)

    def inspect(self, then: Callable[[list[Stack]], object]) -> None:
        """A node that does not answer in time is left out."""
        request = next(self._requests)
        awaited = {self.nodes[rank] for rank in self.progress.tracks} & set(self._fleet.peers)
        self._open[request] = awaited, [], then
        self._fleet.broadcast(m.Inspect(request))
        self._session.loop.after(_ANSWER_TIME * bool(awaited), lambda: self._answered(request))

    def _answered(self, request: int) -> None:
        if request in self._open:
            _, found, then = self._open.pop(request)
            then(found)

    def _see_if_rejoined(self, rank: int, completed: int) -> None:
        """Some scripts close their group and make another. The first sample after may still be from before."""
        track, before = self.progress.tracks.get(rank), self._closed_groups[rank]
        self._closed_groups[rank] = completed if before is not None else -1
        if track and before not in (None, -1) and completed != before:
            del self._closed_groups[rank]
            self._event("rejoined", rank=rank)

    def _check(self) -> None:
        now, spec = time.monotonic(), self._session.spec
        limits = [limit for limit in (spec.hang_warning, spec.hang_timeout) if limit]
        if limits and now - self.progress.alive < min(limits):
            self._suspected = False
            self._recovered()
        elif limits and now >= self._next_look and not self._open:
            self.inspect(lambda snapshot: self._judge(snapshot, min(limits)))

    def _judge(self, snapshot: list[Stack], shortest: float) -> None:
        now, spec = time.monotonic(), self._session.spec
        if not self._timer.callback or not snapshot or len(snapshot) < len(self.progress.tracks):
            return  # a silent node is for --node-timeout to judge
        seconds = now - self.progress.stalled_since(snapshot, now)
        if seconds < shortest:
            self._suspected, self._next_look = False, now + max(shortest - seconds, shortest / 4)
            self._recovered()
        elif not self._suspected:  # one look can catch a healthy rank at an unlucky moment
            self._suspected = True
        elif spec.hang_timeout and seconds >= spec.hang_timeout:
            self._event("hang", seconds=seconds, stacks=dump(snapshot), finished=list(self.finished))
        else:
            self._next_look = now + min(shortest / 2, spec.hang_timeout - seconds if spec.hang_timeout else shortest)
            if not self.stalled:
                self._warn(snapshot, seconds)

    def _warn(self, snapshot: list[Stack], seconds: float) -> None:
        self.stalled = True
        cause = stacks.stall(snapshot, self.finished, self.nodes)
        self._event("stall", seconds=seconds, cause=cause.document())
        limit = self._session.spec.hang_timeout
        then = f"It will be ended at {limit:g} s." if limit else "The job is left running; --hang-timeout would end it."
        headline = f"warning: nothing has advanced for {text.duration(seconds)}: {cause.summary}"
        self._announce(self._session.recorder.scrubber.text("\n".join(verdict.render(headline, cause, [then], None))))

    def _recovered(self) -> None:
        if self.stalled:
            self.stalled = False
            self._event("recovered")
            self._announce("the job is advancing again")
