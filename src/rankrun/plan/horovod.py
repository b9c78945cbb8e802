"""Which Horovod ranks get, and the variables of an installed one."""

from __future__ import annotations

from collections import Counter

from rankrun.plan.sheet import Sheet
from rankrun.wire.facts import Address, HorovodBuild, Software

BUILTIN = "Or pass --horovod builtin, which needs no build."


def build(sheet: Sheet) -> HorovodBuild | None:
    return sheet.facts.software.horovod if sheet.facts.software else None


def choose_builtin(choice: str, sheets: list[Sheet]) -> bool:
    """`choice` is the value of --horovod."""
    installed = [
        sheet for sheet in sheets if build(sheet) or "horovod" in (sheet.facts.software or Software()).packages
    ]
    known = all(sheet.facts.software and sheet.facts.software.python for sheet in sheets)
    used = any(sheet.facts.uses and sheet.facts.uses.horovod for sheet in sheets)
    builtin = choice == "builtin" or (choice == "auto" and used and known and not installed)
    having = {sheet.name for sheet in installed}
    for sheet in sheets:
        software = sheet.facts.software or Software()
        if builtin:
            reason = "--horovod builtin" if choice == "builtin" else "the script imports Horovod, and none is installed"
            sheet.set("RANKRUN_HOROVOD", "builtin", reason, "flag" if choice == "builtin" else "derived")
            if software.python and "torch" not in software.builds:
                message = "the built-in Horovod moves tensors with PyTorch, which is not installed"
                sheet.warn("horovod.no-torch", message, "rankrun setup --torch --apply")
        elif choice == "installed" or (installed and sheet.name not in having):  # the two cannot talk to each other
            sheet.set("RANKRUN_HOROVOD", "installed", "the built-in one must not stand in for it")
            if known and sheet.name not in having and (used or choice == "installed"):
                sheet.refuse("horovod.not-built", "Horovod is not installed", f"Run rankrun setup --horovod. {BUILTIN}")
    return builtin


def over_mpi(sheets: list[Sheet]) -> str:
    """Returns a phrase for the summary."""
    if not (sheets[0].facts.uses and sheets[0].facts.uses.horovod):
        return ""
    for sheet in sheets:
        if (found := build(sheet)) and not found.mpi:
            fix = "Leave --mpi out, and it uses Gloo."
            sheet.refuse("horovod.not-built", f"Horovod {found.version} was built without MPI", fix)
        for name in ("HOROVOD_CONTROLLER", "HOROVOD_CPU_OPERATIONS"):
            if sheet.node.value(name).lower() == "gloo":
                sheet.derive(name, "mpi", "the job is wired by MPI", "wiring")
    return "Horovod over MPI"


def _check_hostname(sheet: Sheet, address: Address, alone: bool) -> None:
    """Horovod 0.28 heeds HOROVOD_GLOO_IFACE for its first connections, and not for those of its process sets."""
    found = build(sheet)
    at = found.listens_at if found else None
    if found and at is not None and (not at or (Address("", at, 0).loopback and not alone)):
        message = f"Horovod's Gloo listens only at the hostname's address, and its hostname stands for {at or 'none'}"
        fix = "Use --mpi, or put" if found.mpi else "Put"
        sheet.refuse(
            "horovod.hostname", message, f"{fix} `{address.ip} {sheet.facts.hostname}` first in /etc/hosts. {BUILTIN}"
        )


def over_gloo(sheets: list[Sheet], addresses: list[Address], asked: bool) -> str:
    head = sheets[0]
    if not addresses or len(head.node.survey.ports) < 3:
        return ""
    world = sum(len(sheet.ranks) for sheet in sheets)
    # With uneven nodes, those that have a given local rank are fewer than all.
    across = Counter(rank.local_rank for sheet in sheets for rank in sheet.ranks)
    seen: Counter[int] = Counter()
    for sheet, address in zip(sheets, addresses):
        found = build(sheet)
        if sheet.facts.software and (not found.gloo if found else sheet is not head and bool(build(head))):
            what = f"Horovod {found.version} was built without Gloo" if found else "Horovod is not installed"
            sheet.refuse("horovod.not-built", what, "Use --mpi, or install one build on all nodes with rankrun setup.")
        if asked or (sheet.facts.uses and sheet.facts.uses.horovod):
            _check_hostname(sheet, address, alone=addresses[0].ip == addresses[-1].ip)
        for name in ("HOROVOD_CONTROLLER", "HOROVOD_CPU_OPERATIONS"):
            sheet.set(name, "gloo", "a build that also has MPI would use that")
        sheet.set("HOROVOD_GLOO_RENDEZVOUS_ADDR", addresses[0].ip, f"the agent on {head.name} serves Horovod's store")
        sheet.set("HOROVOD_GLOO_RENDEZVOUS_PORT", str(head.node.survey.ports[2]), "a free port on the first node")
        sheet.derive("HOROVOD_GLOO_IFACE", address.interface, "the job's network", "network")
        sheet.set(
            "HOROVOD_HOSTNAME", f"node{sheet.settings['GROUP_RANK'].value}", "equal within a node, and only there"
        )
        sheet.set("HOROVOD_SIZE", str(world), "ranks in the job")
        sheet.set("HOROVOD_LOCAL_SIZE", str(sheet.local_size), "ranks on this node")
        for rank in sheet.ranks:
            local = rank.local_rank
            sheet.set_for(rank, "HOROVOD_RANK", str(rank.rank), "its place in the job")
            sheet.set_for(rank, "HOROVOD_LOCAL_RANK", str(local), "its place on the node")
            sheet.set_for(rank, "HOROVOD_CROSS_RANK", str(seen[local]), "its place among ranks of its local rank")
            sheet.set_for(rank, "HOROVOD_CROSS_SIZE", str(across[local]), "nodes that have its local rank")
            seen[local] += 1
    return "Horovod over Gloo"
