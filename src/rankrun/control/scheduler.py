"""Why a scheduler sent SIGTERM."""

from __future__ import annotations

import re
import subprocess
import time
from collections.abc import Mapping

# Slurm checks time limits every half minute, and --signal can warn a little early.
_NEAR = 90.0


def reason(env: Mapping[str, str]) -> str:
    """One of time_limit, preempted and scheduler; or nothing, outside a scheduler's job."""
    job = env.get("SLURM_JOB_ID", "")
    if not job:
        return "scheduler" if "PBS_JOBID" in env or "LSB_JOBID" in env else ""
    try:
        shown = subprocess.run(
            ["scontrol", "-o", "show", "job", job], env=env, capture_output=True, text=True, timeout=1
        ).stdout
    except (OSError, ValueError, subprocess.SubprocessError):
        shown = ""
    if re.search(r"JobState=PREEMPTED|PreemptTime=\d", shown):
        return "preempted"
    end = env.get("SLURM_JOB_END_TIME", "")
    if re.search(r"JobState=TIMEOUT|Reason=TimeLimit", shown) or (end.isdecimal() and int(end) - time.time() < _NEAR):
        return "time_limit"
    return "scheduler"
