"""Which failure is the root cause, among its echoes and the ranks that we stopped ourselves.

A wrong name is worse than none, so a rank is blamed only for an error of its own, or for having left or lagged when it
is the only one that did.
"""

from __future__ import annotations

import signal
from collections import defaultdict

from rankrun import errors, text
from rankrun.diagnose import failures, mpi, stacks
from rankrun.diagnose.cause import Cause
from rankrun.diagnose.failures import Event, Failure
from rankrun.diagnose.signatures import ECHO, ROOT, SHARED, TIMEOUT
from rankrun.wire.codec import load
from rankrun.wire.evidence import Frame, Stack, own_frame

# A process's connections close a little before its exit is seen.
_EXIT_LAG = 1.0
# A scheduler's signal reaches the ranks, the agents and us within this time.
_SWEEP = 2.0

_LOST, _LOST_ALONE = "then lost their connection", "then lost its connection"
INTERRUPTIONS = ("interrupt", "time_limit", "preempted", "requeue")
_NO_ONE = "The evidence does not single out one rank."
_SAME_STEPS = "Give every rank the same number of steps, and end with a barrier."


class History:
    """A job's events, sorted into what a diagnosis needs."""

    def __init__(self, events: list[Event]) -> None:
        self.of: dict[str, list[Event]] = defaultdict(list)
        for event in events:
            self.of[event["event"]].append(event)
        placement: dict[str, list[int]] = next((event.get("nodes", {}) for event in self.of["start"]), {})
        self.nodes = {
            rank: text.machine(node)
            for node, (first, count) in placement.items()
            for rank in range(first, first + count)
        }
        self.exits = {event["rank"]: event for event in self.of["exit"]}
        self.teardown = min((event["at"] for event in self.of["stop"]), default=float("inf"))
        raised = defaultdict(list)
        for event in self.of["raised"]:
            raised[event["rank"]].append(event)
        doomed = {event["rank"] for event in self.of["doomed"]}
        found = {r: failures.of_rank(raised[r], r in doomed, self.exits.get(r)) for r in sorted({*raised, *self.exits})}
        first = min((failure.at for failure in found.values() if failure), default=None)
        for rank in (rank for rank, failure in found.items() if failure is None and first is not None):
            closing = failures.while_closing(raised[rank], self.exits.get(rank))
            if closing and first is not None and not self._went_on(rank, closing.at):
                found[rank] = closing
        self.failures = sorted(filter(None, found.values()), key=lambda failure: failure.at)
        self.under_mpi = any(event.get("mpi") for event in self.of["start"])
        if self.under_mpi:
            ended = min((event["at"] for event in self.of["mpirun"]), default=float("inf"))
            self.failures = mpi.sorted_out(self.failures, self.exits, ended)

    def _went_on(self, rank: int, since: float) -> bool:
        return any(event["rank"] == rank and event["at"] > since for event in self.of["rejoined"])

    def label(self, rank: int) -> str:
        return f"{self.nodes.get(rank, '?')}:{rank}"

    def leavers(self, before: float) -> dict[int, Event]:
        """Ranks with no error that closed their process group or exited with 0."""
        failed = {failure.rank for failure in self.failures}
        closed = [
            e for e in self.of["left"] if e["at"] - e["slack"] <= before and not self._went_on(e["rank"], e["at"])
        ]
        gone = [e for e in self.of["exit"] if not e["code"] and not e["stopped"] and e["at"] <= before + _EXIT_LAG]
        return {event["rank"]: event for event in (*gone, *closed) if event["rank"] not in failed}


def root_cause(history: History) -> Cause | None:
    """None if nothing went wrong."""
    if regroup := next(iter(history.of["regroup"]), None):  # it is ordered only while all is well
        return _interrupted(history.of["signal"][0]) if history.of["signal"] else Cause("regroup", regroup["summary"])
    own = [f for f in history.failures if f.role == ROOT and (f.certain or f.at - f.slack <= history.teardown)]
    lost = [event for event in history.of["lost"] if event["ranks"]]
    candidates: list[tuple[float, Failure | Event]] = [(failure.at, failure) for failure in own[:1]]
    candidates += [(e["at"], e) for e in (*history.of["signal"][:1], *history.of["hang"][:1], *lost[:1])]
    first: Failure | Event | None
    at, first = min(candidates, key=lambda pair: pair[0]) if candidates else (0.0, None)

    swept = isinstance(first, Failure) and first.status - 128 in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
    swept |= isinstance(first, dict) and first["event"] == "lost"
    if swept and (order := next((e for e in history.of["signal"] if e["at"] - at < _SWEEP), None)):
        first = order
    secondary = [f for f in history.failures if f.role != ROOT and f.at - f.slack <= history.teardown]
    if isinstance(first, dict) and first["event"] == "signal" and secondary and secondary[0].at < at - _SWEEP:
        first = None  # the job had failed already, and someone hurried its end

    if isinstance(first, Failure):
        return _own(history, first, own)
    if first is None:
        if secondary:
            return _only_echoes(history, secondary)
        return _mpirun(history, history.of["mpirun"][0]) if history.of["mpirun"] else None
    if first["event"] == "hang":
        return stacks.stall(load(list[Stack], first["stacks"]), first["finished"], history.nodes)
    return _interrupted(first) if first["event"] == "signal" else _lost(first)


def _from(failure: Failure, summary: str) -> Cause:
    signature = failure.signature
    summary += f", in {failure.frame.place}" if failure.frame else ""
    notes = [f"That means: {signature.cause}."] if signature and signature.role in (ROOT, SHARED) else []
    details = {**failure.details, "signature": signature and signature.id}
    kind, node, rank = failure.kind, failure.node, failure.rank
    return Cause(
        kind, summary, failure.status, node, rank, failure.frame, notes, failure.evidence, failure.remedy, details
    )


def _own(history: History, root: Failure, own: list[Failure]) -> Cause:
    alike = [f.rank for f in history.failures if f.role == ROOT and f.likeness == root.likeness]
    who = history.label(root.rank)
    if len(alike) > 1:
        who = f"all {len(alike)} ranks" if len(alike) == len(history.nodes) else text.ranks(alike)
    cause = _from(root, f"{who} {root.what.replace('was ', 'were ', len(alike) > 1)}")
    notes = cause.notes + [f"The first was {history.label(root.rank)}."] * (len(alike) > 1)
    rival = next((failure for failure in own if failure.rank not in alike), None)
    if rival and rival.at - root.at <= root.slack + rival.slack and rival.node != root.node:
        notes.append(f"{history.label(rival.rank)} failed at the same moment, so either may have been first.")
    if history.under_mpi and root.kind == "signal" and (left := mpi.left_just_before(root, history.exits)) is not None:
        notes.append(
            f"{history.label(left)} exited with status 0 just before. Unless it finalized MPI, that may be why."
        )
    if root.rank == 0 and any(f.signature and f.signature.id == "c10d.store-gone" for f in history.failures):
        notes.append("Rank 0 held PyTorch's store, which went with it.")
    return cause._replace(notes=notes, details={**cause.details, "ranks": sorted(alike)})


def _only_echoes(history: History, secondary: list[Failure]) -> Cause:
    first = secondary[0]
    quoted = _from(first, "")._replace(node=None, rank=None, frame=None, status=1, log_of=first.rank)
    failed = {failure.rank for failure in history.failures}
    leavers = history.leavers(first.at + first.slack)
    if 0 in leavers and first.signature and first.signature.id == "c10d.store-gone":
        leavers = {0: leavers[0]}
    if leavers and (first.role != SHARED or "connect" in str(quoted.details["signature"]) or 0 in leavers):
        return _left(history, leavers, first, quoted)

    saw = f"{history.label(first.rank)} {first.what}" + (f", in {first.frame.place}" if first.frame else "")
    if any(failure.role == TIMEOUT for failure in secondary) and first.role != SHARED:
        taken = (load(list[Stack], event["stacks"]) for event in history.of["stacks"])
        silent = [stack for stack in next(taken, []) if stack.rank not in failed]
        late = [group for group in stacks.grouped(silent, []) if not group.waits]
        if len(late) == 1 and len(late[0].ranks) == 1 and late[0].stack:
            stack = late[0].stack
            summary = f"{text.ranks(failed)} timed out waiting; {late[0].sentence(history.nodes)}"
            evidence = stacks.listing(stack.frames)
            return Cause(
                "timeout", summary, 1, history.nodes.get(stack.rank), stack.rank, own_frame(stack.frames), [], evidence
            )
        notes = [group.sentence(history.nodes) + "." for group in stacks.grouped(silent, [])[:4]]
        return quoted._replace(kind="timeout", summary=f"a wait timed out: {saw}", notes=[*notes, _NO_ONE])
    if first.role == SHARED:
        return quoted._replace(kind="unknown", summary=saw, notes=[*quoted.notes, _NO_ONE], status=first.status)
    remedy = "No rank had died or left, so suspect the network between the nodes."
    return quoted._replace(
        kind="unknown", summary=f"a connection between ranks broke: {saw}", notes=[_NO_ONE], remedy=remedy
    )


def _left(history: History, leavers: dict[int, Event], first: Failure, quoted: Cause) -> Cause:
    rank, event = next(iter(leavers.items()))
    exited = all(
        r in history.exits and not history.exits[r]["code"] and not history.exits[r]["stopped"] for r in leavers
    )
    did = "exited with status 0" if exited else "closed the process group" if event["frames"] else "exited"
    needed = f"{history.label(first.rank)} still needed it" + (f", in {first.frame.place}" if first.frame else "")
    remedy = _SAME_STEPS
    if len(leavers) > 1:
        summary = f"{text.ranks(leavers)} {did} while {needed.replace('needed it', 'needed them')}"
        return quoted._replace(
            kind="early_exit", summary=summary, notes=[_NO_ONE], remedy=remedy, details={"ranks": sorted(leavers)}
        )
    frame = own_frame(load(list[Frame], event["frames"]))
    notes = [f"It closed the group in {frame.place}."] if frame else []
    notes += ["Rank 0 held PyTorch's store, which went with it."] * (quoted.details["signature"] == "c10d.store-gone")
    summary = f"{history.label(rank)} {did} while {needed}"
    return Cause("early_exit", summary, 1, history.nodes.get(rank), rank, frame, notes, remedy=remedy)


def _mpirun(history: History, event: Event) -> Cause:
    """mpirun gave up although no rank had failed."""
    leavers = list(history.leavers(event["at"] - _EXIT_LAG))
    # Its daemon can notice before its agent does.
    leavers = leavers or [rank for rank, left in history.leavers(event["at"]).items() if left.get("abrupt")]
    if len(leavers) == 1 and event["started"]:
        summary = f"{history.label(leavers[0])} exited with status 0 without finalizing MPI, while others still ran"
        return Cause("early_exit", summary, 1, history.nodes[leavers[0]], leavers[0], remedy=_SAME_STEPS)
    status = 1 if event["started"] else errors.COULD_NOT_START
    return Cause(
        "mpirun", event["summary"], status, evidence=event["last_lines"], remedy="See its command in rankrun plan."
    )


def _lost(event: Event) -> Cause:
    whose = "" if event.get("controller") else f" ({text.ranks(event['ranks'])})"
    summary = f"lost {event['node']}{whose}: {event['reason']}"
    remedy = "" if event.get("controller") else f"Check the node, or run again with --exclude {event['node']}"
    return Cause(
        "node_lost",
        summary,
        1,
        event["node"],
        remedy=remedy,
        details={"ranks": event["ranks"]},
        log_of=event["ranks"][0],
    )


def _interrupted(event: Event) -> Cause:
    name = text.signal_name(event["signal"])
    checkpoint = "To checkpoint in time, have the scheduler send a warning (sbatch --signal) and handle it."
    kind, summary, remedy = {
        "time_limit": ("time_limit", "the scheduler's time limit was reached", f"Ask for more time. {checkpoint}"),
        "preempted": ("preempted", "the scheduler pre-empted the job", "Submit it again, or with --requeue."),
        "scheduler": (
            "interrupt",
            f"{name} came: the job was cancelled, pre-empted or out of time",
            "",
        ),
        "requeue": ("requeue", f"{name} arrived, and the job is being requeued (--requeue-on)", ""),
        "request": ("interrupt", f"rankrun stop was run on {event['node']}", ""),
    }.get(event.get("why", ""), ("interrupt", f"{name} was sent to rankrun on {event['node']}", ""))
    return Cause(kind, summary, 128 + event["signal"], remedy=remedy, details={"signal": name})


def aftermath(history: History, cause: Cause) -> list[str]:
    """The other ranks, a line for each fate."""
    told = {cause.rank, *cause.details.get("ranks", ())}
    fates: dict[str, list[int]] = defaultdict(list)
    for failure in history.failures:
        if failure.rank in told or (cause.rank is None and failure.rank == cause.log_of):
            continue
        if failure.role in (ECHO, SHARED):
            fates[_LOST].append(failure.rank)
        elif failure.role == TIMEOUT:
            fates["timed out"].append(failure.rank)
        elif failure.at - failure.slack <= history.teardown and cause.kind not in INTERRUPTIONS:
            fates[f"also {failure.what[:120]}"].append(failure.rank)
        told.add(failure.rank)
    for rank, event in history.exits.items():
        if event["forced"]:
            fates["did not stop in time, so rankrun used SIGKILL"].append(rank)
    lines = [
        f"{text.ranks(ranks)} {_LOST_ALONE if fate == _LOST and len(ranks) == 1 else fate}"
        for fate, ranks in fates.items()
    ]
    lines = lines[:4] + [f"and {len(lines) - 4} more kinds of failure"] * (len(lines) > 4)
    if lost := [event["node"] for event in history.of["lost"] if event["ranks"] and event["node"] != cause.node]:
        lines.append(f"also lost {text.nodes(lost)}")
    for event in history.of["unkillable"][:2]:
        lines.append(f"still on {event['node']}, even after SIGKILL: process {', '.join(event['processes'][:5])}")
    return lines
