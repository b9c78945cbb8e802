"""Which nodes take part in the next attempt. No I/O."""

from __future__ import annotations

from collections.abc import Mapping

from rankrun import text
from rankrun.spec import Recovery


class Roster:
    def __init__(self, recovery: Recovery) -> None:
        self.members: list[str] = []  # of the latest attempt, in the order of their ranks
        self.faulty: set[str] = set()  # machines that are never used again
        self.suspect: set[str] = set()  # and those that are used only if the job cannot go on without them
        self._recovery = recovery

    def choose(self, available: Mapping[str, int]) -> list[str] | None:
        """`available` has each node's ranks, in the order of preference. None if they are too few."""
        usable = [name for name in available if text.machine(name) not in self.faulty]
        pool = [name for name in usable if text.machine(name) not in self.suspect]
        members = set(self.members)
        doubted = sorted((n for n in usable if text.machine(n) in self.suspect), key=lambda name: name not in members)
        recovery = self._recovery
        wanted = recovery.least_ranks if self.members else recovery.first_ranks
        ranks = sum(available[name] for name in pool)
        while len(pool) < recovery.least_nodes or ranks < wanted:
            if not doubted:
                return None
            pool.append(doubted.pop(0))
            ranks += available[pool[-1]]
        return self._seat(pool, available)

    def _seat(self, pool: list[str], ranks: Mapping[str, int]) -> list[str]:
        """A newcomer takes the place of one that left, so that the others keep their ranks."""
        present, members = set(pool), set(self.members)
        waiting = iter([name for name in pool if name not in members])
        seated = [*filter(None, (name if name in present else next(waiting, None) for name in self.members)), *waiting]
        chosen, total = [], 0
        for name in seated[: self._recovery.most_nodes]:
            if self._recovery.most_ranks is None or total < self._recovery.most_ranks:
                chosen.append(name)
                total += ranks[name]
        return chosen
