"""Whether to start a job again, judging by the verdict of its last attempt. No I/O."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from rankrun import text
from rankrun.control.roster import Roster
from rankrun.spec import Recovery

_HARDWARE = ("cuda.ecc", "cuda.nvlink", "cuda.fabric-manager", "cuda.old-driver", "nccl.port-flap")
# These come from outside, so a second one says nothing about the program.
_ACCIDENTS = ("killed", "node_lost", "regroup")
_REPEATS = 3
_AT_ONCE = 600.0  # a large model takes minutes to get to its first step
_CHECKPOINT = 64 << 10
_MARK = re.compile(rb"(step|iter|epoch|batch)[a-z]{0,5}\W{1,8}([0-9]{1,12})", re.IGNORECASE)


class Marks:
    """The highest step, iteration, epoch and batch that an attempt has printed."""

    def __init__(self) -> None:
        self.highest: dict[bytes, int] = {}

    def see(self, output: bytes) -> None:
        for word, number in _MARK.findall(output[-1000:]):
            self.highest[word.lower()] = max(int(number), self.highest.get(word.lower(), 0))


class Ending(NamedTuple):
    cause: Mapping[str, Any]  # as in the report
    nodes: set[str]  # those on which that same error happened
    seconds: float
    marks: Mapping[bytes, int]
    written: int  # bytes, by the rank that wrote most


class Decision(NamedTuple):
    restart: bool
    reason: str  # empty if the job never was to restart
    notes: list[str] = []


class Policy:
    def __init__(self, recovery: Recovery, roster: Roster) -> None:
        self.spent = 0
        self._recovery, self._roster = recovery, roster
        self._last: Ending | None = None
        self._repeats = self._streak = 0
        self._blamed = ""
        self._losses: Counter[str] = Counter()
        self._moved_for: object = None  # the error for which a node was last set aside

    @property
    def may_restart(self) -> bool:
        return self._recovery.elastic or self.spent < self._recovery.max_restarts

    def decide(self, ending: Ending, available: Mapping[str, int]) -> Decision:
        recovery, kind, node = self._recovery, ending.cause["kind"], ending.cause["node"]
        if kind == "node_lost":
            self._losses[node] += 1
            if self._losses[node] >= _REPEATS:
                self._roster.suspect.add(node)
        if kind == "regroup" or (kind == "node_lost" and recovery.elastic):
            return Decision(True, "a change of nodes spends no restart")
        if self.spent >= recovery.max_restarts:
            spent = (
                f"{text.count(self.spent, 'restart')} {'was' if self.spent == 1 else 'were'} allowed (--max-restarts)"
            )
            return Decision(False, spent * recovery.active)
        self._repeats = self._repeats + 1 if self._is_repeat(ending) else 1
        self._last, notes = ending, self._take_out(ending, available)
        if self._repeats >= _REPEATS and not (notes and self._moved_for != _likeness(ending.cause)):
            return Decision(False, f"the same error came {self._repeats} times in a row, with no progress in between")
        if notes:
            self._moved_for = _likeness(ending.cause)
        self.spent += 1
        return Decision(True, f"restart {self.spent} of {recovery.max_restarts}", notes)

    def _is_repeat(self, ending: Ending) -> bool:
        last = self._last
        if last is None or ending.cause["kind"] in _ACCIDENTS or _likeness(ending.cause) != _likeness(last.cause):
            return False
        advanced = ending.marks != last.marks if ending.marks else ending.written >= _CHECKPOINT
        return not advanced and ending.seconds < _AT_ONCE

    def _take_out(self, ending: Ending, available: Mapping[str, int]) -> list[str]:
        roster, node = self._roster, ending.cause["node"]
        alone = node and ending.nodes <= {node} and ending.cause["kind"] != "node_lost"
        self._streak, self._blamed = (self._streak * (node == self._blamed) + 1, node) if alone else (0, "")
        if alone and ending.cause.get("signature") in _HARDWARE:
            roster.faulty.add(node)
            return [f"{node} is taken out: it has a hardware fault"]
        if self._streak >= _REPEATS:
            roster.suspect.add(node)
            chosen = roster.choose(available)
            if chosen and node not in map(text.machine, chosen):
                return [f"{node} is set aside: it was blamed {self._streak} times in a row"]
            roster.suspect.discard(node)
        return []


def _likeness(cause: Mapping[str, Any]) -> object:
    """The same, whichever rank was first and whatever numbers the message has."""
    what = re.sub(r"^(all \d+ ranks|ranks? [\d,-]+|\S+:\d+) |\bw(as|ere) |[0-9]+", "", cause["summary"])
    return cause["kind"], cause.get("file"), cause.get("line"), "" if cause["kind"] == "hang" else what
