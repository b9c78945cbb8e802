"""Whether a job is advancing, from its samples and stacks. No I/O, and time is an argument.

Output is never a sign of progress, since a stuck rank can print a heartbeat. CPU time is one only in a rank that is not
waiting, since NCCL and MPI wait by spinning.
"""

from __future__ import annotations

from rankrun.diagnose import stacks
from rankrun.wire.evidence import Sample, Stack

# In one sample, anything less is housekeeping.
_BUSY_CPU = 0.15  # of a core
_BUSY_GPU = 10  # per cent
_BUSY_IO = 8 << 10  # bytes a second
_BUSY_GROWTH = 1 << 20  # bytes of memory a second

_MEMORY = 0.12  # the weight of a new sample in running averages


class Track:
    """One rank's latest sample, its rates, and when it last showed each sign of life."""

    def __init__(self, now: float) -> None:
        self.sample: Sample | None = None
        self.cpu = self.collective_rate = 0.0
        self.waiting = 0.0  # the share of recent samples
        self.samples = 0
        self.computed = self.produced = self.moved = self.answered = now
        self._time = 0.0

    def add(self, sample: Sample, node_time: float, now: float) -> bool:
        """True if it shows that the whole job is alive."""
        old, seconds = self.sample, node_time - self._time
        self.sample, self._time = sample, node_time
        if old is None or seconds <= 0:
            return False
        self.cpu = max(0.0, sample.cpu - old.cpu) / seconds
        self.collective_rate = max(0, sample.completed - old.completed) / seconds
        if sample.collectives or sample.waiting or self.samples:
            self.samples += 1
            self.waiting += max(_MEMORY, 1 / self.samples) * (sample.waiting - self.waiting)
        if self.cpu >= _BUSY_CPU or (sample.gpu or 0) >= _BUSY_GPU:
            self.computed = now
        grew = sample.memory - old.memory >= _BUSY_GROWTH * seconds
        if grew or sample.io - old.io >= _BUSY_IO * seconds or sample.modules != old.modules:
            self.produced = now
        if sample.moved:
            self.moved = now
        if sample.answers is not False:
            self.answered = now
        counted = any(getattr(sample, name) != getattr(old, name) for name in ("collectives", "completed", "mpi_calls"))
        return counted or sample.debugger or sample.state == "t"


class Progress:
    def __init__(self, ranks: range, now: float) -> None:
        self.tracks = {rank: Track(now) for rank in ranks}
        self._ranks = len(ranks)
        self.alive = now  # when a collective last began or ended, a rank exited, or someone was in a debugger

    def add(self, sample: Sample, node_time: float, now: float) -> None:
        if sample.rank in self.tracks and self.tracks[sample.rank].add(sample, node_time, now):
            self.alive = now

    def remove(self, rank: int, now: float) -> None:
        self.tracks.pop(rank, None)
        self.alive = now

    def stalled_since(self, snapshot: list[Stack], now: float) -> float:
        """The last time at which, given these stacks, anything may have advanced."""
        someone_waits = any(map(stacks.waits, snapshot))
        working = [stack for stack in snapshot if not stack.exiting]
        if 0 < len(working) < self._ranks and not someone_waits and all(stack.state not in "TD" for stack in working):
            return now  # others have finished, and the last may take as long as they need
        return max([self.alive, *(self._last_advance(s, someone_waits) for s in snapshot if s.rank in self.tracks)])

    def _last_advance(self, stack: Stack, someone_waits: bool) -> float:
        track = self.tracks[stack.rank]
        worked = max(track.computed, track.produced)
        if stack.polling:
            return track.produced
        # Blocked in one call all this time; or else making one after another that nothing counts, such as sends or
        # the collectives of a CUDA graph.
        if stacks.waits(stack):
            return min(worked, track.moved)
        if someone_waits and (stack.holds_gil or stack.exiting):  # MPI_Finalize spins too
            return max(track.produced, min(worked, track.answered))
        return worked

    def straggler(self) -> int | None:
        """The one rank that is hardly ever waiting while the others mostly are."""
        known = sorted(
            (track.waiting, rank) for rank, track in self.tracks.items() if track.samples >= 5 or not track.samples
        )
        if len(known) < max(2, len(self.tracks)):
            return None
        (least, rank), rest = known[0], [share for share, _ in known[1:]]
        return rank if rest[len(rest) // 2] > 0.5 and least < min(0.3, rest[0] / 2) else None
