"""Asking Slurm why it sent SIGTERM, and to run the job again."""

from __future__ import annotations

import re
import signal
import subprocess
import time
from collections.abc import Mapping

# Slurm checks time limits every half minute, and --signal can warn a little early.
_NEAR = 90.0
# After its SIGTERM, Slurm decides when to kill. This bound is for `scancel --signal=TERM`, which has no deadline.
LONGEST_DEADLINE = 900.0


def reason(env: Mapping[str, str]) -> str:
    """One of time_limit, preempted and scheduler; or nothing, outside a scheduler's job."""
    job = env.get("SLURM_JOB_ID", "")
    if not job:
        return "scheduler" if "PBS_JOBID" in env or "LSB_JOBID" in env else ""
    # Slurm sends SIGTERM twice, and to every process of the job. scontrol inherits the mask, and so survives that.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        shown = subprocess.run(
            ["scontrol", "-o", "show", "job", job], env=env, capture_output=True, text=True, timeout=1
        ).stdout
    except (OSError, ValueError, subprocess.SubprocessError):
        shown = ""
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if re.search(r"JobState=PREEMPTED|PreemptTime=\d", shown):
        return "preempted"
    end = env.get("SLURM_JOB_END_TIME", "")
    if re.search(r"JobState=TIMEOUT|Reason=TimeLimit", shown) or (end.isdecimal() and int(end) - time.time() < _NEAR):
        return "time_limit"
    return "scheduler"


def requeue(env: Mapping[str, str]) -> str:
    """Returns what went wrong, if anything."""
    # The last element of an array has the array's own id, which would requeue them all.
    element = [env.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK")]
    job = "_".join(filter(None, element)) if all(element) else env["SLURM_JOB_ID"]
    try:
        done = subprocess.run(["scontrol", "requeue", job], env=env, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        return str(error)
    return (done.stderr.strip() or "scontrol failed") if done.returncode else ""
