"""Which GPUs a node's ranks will see."""

from __future__ import annotations

import re
from typing import NamedTuple

from rankrun.wire.facts import Facts, Gpu


class Visible(NamedTuple):
    id: str  # as CUDA_VISIBLE_DEVICES would name it
    gpu: Gpu


def visible(facts: Facts) -> list[Visible]:
    """In the order of their device numbers inside a rank."""
    gpus = facts.gpus or []
    mask = facts.env.get("CUDA_VISIBLE_DEVICES")
    if mask is None:
        return [Visible(str(index), gpu) for index, gpu in enumerate(gpus)]
    found: list[Visible] = []
    for entry in map(str.strip, mask.split(",")):
        if re.fullmatch(r"[0-9]{1,4}", entry):
            matches = gpus[int(entry) : int(entry) + 1]
        else:  # any unique start of a UUID will do
            matches = [gpu for gpu in gpus if entry and any(id.startswith(entry) for id in (gpu.uuid, *gpu.migs))]
        if len(matches) != 1:  # CUDA stops at the first entry that it cannot use
            break
        found.append(Visible(entry, matches[0]))
    return found
