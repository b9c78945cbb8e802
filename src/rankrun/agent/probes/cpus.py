"""The CPUs that ranks may use."""

from __future__ import annotations

import os

from rankrun.wire.facts import Cpus
from rankrun.wire.messages import Program


def probe(program: Program) -> Cpus:
    return Cpus(sorted(os.sched_getaffinity(0)))
