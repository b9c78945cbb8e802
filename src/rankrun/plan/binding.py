"""Which CPUs each rank is confined to. Every choice is made among the cores that the affinity mask allows."""

from __future__ import annotations

from collections import Counter
from typing import Any

from rankrun import text
from rankrun.plan import gpus
from rankrun.plan.model import Setting
from rankrun.plan.sheet import Sheet
from rankrun.wire.facts import Core

_last: list[Any] = [None, None]  # most nodes are like the one before


def apply(sheet: Sheet, threads: int | None) -> int | None:
    """Returns the fewest cores that a bound rank has for itself, or None if ranks are left unbound.

    `threads` is a count that the user chose, for which automatic binding must leave room.
    """
    mode, count = sheet.options.bind, len(sheet.ranks)
    if sheet.options.task and mode not in ("auto", "none"):
        sheet.warn("bind.unknown", "each of srun's tasks is a rank, so binding is up to srun", "Use srun --cpu-bind.")
    if mode == "none" or sheet.options.task:
        return None
    if sheet.facts.cpus is None:
        if mode != "auto":
            sheet.warn("bind.unknown", "its CPUs are unknown, so ranks are not bound", "Leave out --bind.")
        return None
    cores, near = sheet.facts.cpus.cores, _near_gpus(sheet)
    if mode == "auto" and (near is None or not _has_reason(sheet, cores)):
        return None

    if _last[0] != (asked := (mode, cores, near, count)):
        _last[:] = asked, _divide(*asked)
    sets: list[str] = _last[1][0]
    fewest: int = _last[1][1]

    loaders = sheet.options.loader_workers
    if mode == "auto" and fewest < max(2, (threads or 1) + loaders):
        return None
    if fewest < 1 or (loaders and fewest < 2):
        message = "binding leaves a rank " + ("less than a core" if fewest < 1 else "and its loaders one core")
        sheet.warn("bind.squeezed", message, "Use --bind none, or fewer ranks.")
    for index, (rank, cpus) in enumerate(zip(sheet.ranks, sets)):
        reason = f"near its GPU, on NUMA node {near[index]}" if near else f"--bind {mode}"
        sheet.ranks[index] = rank._replace(
            cpus=Setting(cpus, sheet.source("bind") if mode != "auto" else "derived", reason)
        )
    return max(1, fewest)


def _divide(mode: str, cores: list[Core], near: list[int] | None, count: int) -> tuple[list[str], int]:
    """Each rank's CPUs, and the fewest cores that one has for itself."""
    if mode == "core" and near is None:
        sets = _shares(cores, count)
    else:
        nodes = list(dict.fromkeys(core.numa for core in cores))
        homes = near or [nodes[local * len(nodes) // count] for local in range(count)]
        sets = _within_homes(mode, cores, homes)
    sharers = Counter(tuple(core.cpus[0] for core in chosen) for chosen in sets)
    fewest = min(len(chosen) // ranks for chosen, ranks in sharers.items())
    return [text.ranges(cpu for core in chosen for cpu in core.cpus) for chosen in sets], fewest


def _near_gpus(sheet: Sheet) -> list[int] | None:
    """The NUMA node of the GPU that each local rank is expected to use, if all are known and within reach."""
    assert sheet.facts.cpus
    allowed = {core.numa for core in sheet.facts.cpus.cores}
    homes = [device.gpu.place.numa for device in gpus.visible(sheet.facts)][: len(sheet.ranks)]
    known = [home for home in homes if home is not None and home in allowed]
    return known if len(known) == len(sheet.ranks) else None


def _has_reason(sheet: Sheet, cores: list[Core]) -> bool:
    """With GPUs to spare, a rank may drive several. And CUDA numbers unlike GPUs by speed, not as NVML does."""
    models = {gpu.name for gpu in sheet.facts.gpus or ()}
    return (
        len({core.numa for core in cores}) > 1
        and len(gpus.visible(sheet.facts)) == len(sheet.ranks)
        and (len(models) == 1 or sheet.facts.env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID")
    )


def _within_homes(mode: str, cores: list[Core], homes: list[int]) -> list[list[Core]]:
    sets: list[list[Core]] = [[] for _ in homes]
    for home in set(homes):
        local = [core for core in cores if core.numa == home]
        ranks = [index for index, other in enumerate(homes) if other == home]
        if mode == "core":
            choices = _shares(local, len(ranks))
        elif mode == "core-complex":
            choices = _by_cache(local)
        elif mode == "socket":
            choices = [[core for core in cores if core.socket == local[0].socket]]
        else:
            choices = [local]
        for place, index in enumerate(ranks):
            sets[index] = choices[place % len(choices)]
    return sets


def _shares(cores: list[Core], count: int) -> list[list[Core]]:
    """Equal, since the slowest rank sets the pace. Ranks double up only when there are too few cores."""
    ordered = sorted(cores, key=lambda core: (core.socket, core.numa, core.cache))
    starts = (index * len(ordered) // count for index in range(count))
    return [ordered[start : start + max(1, len(ordered) // count)] for start in starts]


def _by_cache(cores: list[Core]) -> list[list[Core]]:
    groups: dict[int, list[Core]] = {}
    for core in cores:
        groups.setdefault(core.cache, []).append(core)
    return sorted(groups.values(), key=len, reverse=True)
