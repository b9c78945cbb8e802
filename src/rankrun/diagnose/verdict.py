"""How a job ended, from its events."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from rankrun import errors, text
from rankrun.diagnose import findings
from rankrun.plan.model import Finding
from rankrun.wire.codec import dump, load

Event = dict[str, Any]

FORMAT = 1

# What a rank says when another one has gone.
_ECHO = re.compile(
    r"connection (closed|reset) by (remote )?peer|broken pipe|ailed to recv, got 0 bytes|ncclRemoteError", re.IGNORECASE
)


class Verdict(NamedTuple):
    exit_code: int
    text: str
    report: dict[str, Any]


def is_echo(event: Event) -> bool:
    return bool(_ECHO.search("\n".join(event.get("last_lines", [])[-5:])))


def is_trouble(event: Event) -> bool:
    """Whether this event must end the job."""
    if event["event"] == "exit":
        return bool(event["code"]) and not event["stopped"]
    return event["event"] in ("refused", "signal") or (event["event"] == "lost" and bool(event["ranks"]))


def judge(run_id: str, events: list[Event]) -> Verdict:
    exits = [event for event in events if event["event"] == "exit"]
    began = next((event["time"] for event in events if event["event"] == "start"), events[-1]["time"])
    trouble = [event for event in events if is_trouble(event)]
    root = next((event for event in trouble if not is_echo(event)), trouble[0] if trouble else None)
    elapsed = text.duration((root or events[-1])["time"] - began)

    cause: dict[str, Any] | None = None
    found: list[Finding] = []
    if root is None:
        status, code, lines = "succeeded", 0, [f"job succeeded: {text.count(len(exits), 'rank')} in {elapsed}"]
    elif root["event"] == "refused":
        found = load(list[Finding], root["findings"])
        status = "not_started"
        code = errors.start_status(finding.id for finding in found)
        cause = _cause("start", next(iter(found[0].nodes), None), None, found[0].message)
        lines = ["job could not start:", *findings.listing(found)]
    elif root["event"] == "signal":
        status, code = "interrupted", 128 + root["signal"]
        summary = f"{text.signal_name(root['signal'])} was sent to rankrun on {root['node']}"
        cause = _cause("interrupt", root["node"], None, summary, signal=root["signal"])
        lines = [f"job stopped after {elapsed}: {summary}"]
    elif root["event"] == "lost":
        status, code = "failed", 1
        whose = "" if root.get("controller") else f" ({text.ranks(root['ranks'])})"
        summary = f"lost {root['node']}{whose}: {root['reason']}"
        cause = _cause("node_lost", root["node"], None, summary, ranks=root["ranks"])
        lines = [f"job failed after {elapsed}: {summary}"]
    else:
        status, code = "failed", _status(root["code"])
        summary = f"{root['node']}:{root['rank']} (rank {root['rank']} on {root['node']}) {_ending(root['code'])}"
        details = {key: root[key] for key in ("last_lines", "log")}
        cause = _cause("signal" if root["code"] < 0 else "exit", root["node"], root["rank"], summary, **details)
        lines = [f"job failed after {elapsed}: {summary}", *(f"  | {line[:400]}" for line in root["last_lines"][-12:])]

    lines += _aftermath(events, root)
    if cause and cause.get("log"):
        lines.append(f"  log: {cause['log']}")
    ranks = [
        {"rank": e["rank"], "node": e["node"], "exit_code": _status(e["code"]), "stopped": e["stopped"]} for e in exits
    ]
    report = {
        "format": FORMAT,
        "run": run_id,
        "status": status,
        "exit_code": code,
        "cause": cause,
        "findings": dump(found),
        "started": events[0]["time"],
        "ended": events[-1]["time"],
        "ranks": sorted(ranks, key=lambda entry: entry["rank"]),
    }
    return Verdict(code, "\n".join(lines), report)


def _cause(kind: str, node: str | None, rank: int | None, summary: str, **details: Any) -> dict[str, Any]:
    return {"kind": kind, "node": node, "rank": rank, "summary": summary, **details}


def _status(code: int) -> int:
    return 128 - code if code < 0 else code


def _ending(code: int) -> str:
    return f"was killed by {text.signal_name(-code)}" if code < 0 else f"exited with status {code}"


def _aftermath(events: list[Event], root: Event | None) -> list[str]:
    groups: dict[str, list[int]] = {}
    lost, lines = [], []
    for event in (event for event in events if event is not root):
        if event["event"] == "exit" and event["forced"]:
            groups.setdefault("did not stop in time, so rankrun used SIGKILL", []).append(event["rank"])
        elif event["event"] == "exit" and is_trouble(event):
            how = "then lost the connection" if is_echo(event) else f"also {_ending(event['code'])}"
            groups.setdefault(how, []).append(event["rank"])
        elif event["event"] == "lost" and is_trouble(event):
            lost.append(event["node"])
        elif event["event"] == "unkillable":
            lines.append(f"  still on {event['node']}, even after SIGKILL: process {', '.join(event['processes'][:5])}")
    lines = [f"  {text.ranks(ranks)} {how}" for how, ranks in groups.items()] + lines[:5]
    return lines + [f"  also lost {text.nodes(lost)}"] * bool(lost)
