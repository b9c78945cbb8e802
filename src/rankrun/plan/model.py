"""What goes into planning, and what comes out."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Optional

from rankrun import redact
from rankrun.wire.codec import dump
from rankrun.wire.facts import Facts, Survey
from rankrun.wire.options import NodeOptions

FORMAT = 1


class Node(NamedTuple):
    name: str
    facts: Facts
    slots: Optional[int] = None
    options: NodeOptions = NodeOptions()
    survey: Survey = Survey()


class Setting(NamedTuple):
    value: str
    source: str  # "flag", "config", "environment", "site" or "derived"
    reason: str


class Finding(NamedTuple):
    id: str
    level: str  # "error", "warning" or "info"
    nodes: list[str]
    message: str
    fix: str = ""


class RankPlan(NamedTuple):
    rank: int
    local_rank: int
    settings: dict[str, Setting]


class NodePlan(NamedTuple):
    name: str
    settings: dict[str, Setting]  # for each of its ranks
    ranks: list[RankPlan]


class Plan(NamedTuple):
    world_size: int
    nodes: list[NodePlan]
    findings: list[Finding]
    summary: list[str]

    def document(self) -> dict[str, Any]:
        """As it is stored and printed."""
        document: dict[str, Any] = {"format": FORMAT, **dump(self)}
        for node in document["nodes"]:
            for name, setting in node["settings"].items():
                setting["value"] = redact.value(name, setting["value"])
        return document


def errors(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.level == "error"]


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for all the nodes that have the same thing to say, the gravest first."""
    nodes: dict[tuple[str, str, str, str], dict[str, None]] = {}
    for finding in findings:
        key = finding.id, finding.level, finding.message, finding.fix
        nodes.setdefault(key, {}).update(dict.fromkeys(finding.nodes))
    found = [Finding(id, level, list(names), message, fix) for (id, level, message, fix), names in nodes.items()]
    return sorted(found, key=lambda finding: ("error", "warning", "info").index(finding.level))
