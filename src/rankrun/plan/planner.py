"""The two steps of planning: placement from the facts, then settings once the placed nodes have tested their routes."""

from __future__ import annotations

from rankrun import text
from rankrun.plan import identity, network, placement
from rankrun.plan.model import Finding, Node, Plan, merged
from rankrun.plan.sheet import Sheet
from rankrun.spec import JobSpec


def check(node: Node) -> list[Finding]:
    """What is wrong with one node, whatever the others are like."""
    problems = [Finding(id, "error", [node.name], message, fix) for id, message, fix in node.facts.problems]
    return problems + network.check(node)


def place(spec: JobSpec, nodes: list[Node]) -> tuple[list[int], list[Finding]]:
    counts, findings = placement.place(spec.np, nodes)
    world = sum(counts)
    if counts:
        asked = {
            "--stdin": spec.stdin_rank or 0,
            "--show-ranks": min(s.start for s in spec.display.ranks or [range(1)]),
        }
        for flag, rank in asked.items():
            if rank >= world:
                message = f"{flag} names rank {rank}, but the job has only {text.ranks(range(world))}."
                findings.append(Finding("usage.no-such-rank", "error", [], message))
    return counts, findings


def make(spec: JobSpec, run_id: str, nodes: list[Node], counts: list[int]) -> Plan:
    """`nodes` are those that got ranks."""
    sheets, world = [], 0
    for node, count in zip(nodes, counts):
        sheets.append(Sheet(node, world, count))
        world += count
    identity.apply(spec, run_id, sheets)
    summary = [f"{text.count(world, 'rank')} on {text.nodes(node.name for node in nodes)}", network.apply(sheets)]
    findings = merged(finding for sheet in sheets for finding in sheet.findings)
    return Plan(world, [sheet.finished() for sheet in sheets], findings, list(filter(None, summary)))
