"""A batch script."""

from __future__ import annotations

import math
import os
import re
import shlex
import sys
import time
from contextlib import suppress

from rankrun.errors import UsageError
from rankrun.submit.request import Refused, Request, call

_ENDED = re.compile(r"COMPLETED|FAILED|CANCELLED|TIMEOUT|NODE_FAIL|OUT_OF_MEMORY|PREEMPTED|BOOT_FAIL|DEADLINE")
# Each look is a request to slurmctld, which a whole site shares.
_SLOWEST_POLL = 10.0


def script(request: Request, directives: list[tuple[str, str | None]]) -> str:
    """`directives` are more of sbatch's options, and come last so that they win."""
    per_node = request.ranks_per_node or (None if request.ranks else request.gpus_per_node or 1)
    nodes = (request.nodes or 1) + request.spare if request.nodes or per_node else None
    sizes = {
        "job-name": request.name,
        "nodes": f"{request.least_nodes + request.spare}-{nodes}" if request.least_nodes else nodes,
        "ntasks-per-node": per_node,
        "ntasks": None if per_node else request.ranks,
        "cpus-per-task": request.cpus_per_rank,
        "gpus-per-node": request.gpus_per_node,
        "mem": request.memory and f"{math.ceil(request.memory / 2**20)}M",
        "time": request.seconds and math.ceil(request.seconds / 60),
        "output": "%x-%j.out",
        "open-mode": "append",
    }
    directives = [*[("no-kill", None)] * request.recovers, *directives]
    lines = [_directive(*pair) for pair in (*((name, str(size)) for name, size in sizes.items() if size), *directives)]
    # With exec, a signal for the batch script is a signal for rankrun.
    command = " ".join(
        map(
            _quoted,
            [sys.executable, "-m", "rankrun", "run", *[request.nnodes] * bool(request.least_nodes), *request.words],
        )
    )
    return "\n".join(["#!/bin/sh", *lines, "", f"exec {command}", ""])


def _directive(name: str, value: str | None) -> str:
    if not re.fullmatch(r"[a-z][\w-]*", name, re.ASCII) or re.search(r"[\n\r]", value or ""):
        raise UsageError(f"--{name[:80]} cannot stand in a batch script. Give one long option of sbatch, on one line.")
    if value and not re.fullmatch(r"[\w%@:,./+=\[\]-]+", value, re.ASCII):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{name}" + ("" if value is None else f"={value}")


def _quoted(word: str) -> str:
    """sbatch refuses a script with a DOS line ending, even inside quotes."""
    return "\"$(printf '\\r')\"".join(map(shlex.quote, word.split("\r")))


def submit(request: Request, content: str) -> str:
    """Returns the job's id."""
    said = call(["sbatch", "--parsable"], os.fsencode(content), {**os.environ, **request.secrets})
    return said.strip().rpartition("\n")[2].partition(";")[0]


def output_file(job: str) -> str:
    shown = call(["scontrol", "show", "job", job])
    path, name = (re.search(pattern, shown) for pattern in (r"\bStdOut=(.*)", r"\bJobName=(.*)"))
    return path[1].replace("%j", job).replace("%x", name[1] if name else "") if path else ""


def follow(job: str) -> int:
    """Copies the job's output to ours until it ends, and returns its status."""
    path, offset, began, next_look, state = output_file(job), 0, time.monotonic(), 0.0, ""
    status: int | None = None
    while True:
        ended = status
        with suppress(FileNotFoundError), open(path, "rb") as file:  # opened each time, for NFS
            file.seek(offset)
            while data := file.read(1 << 20):
                offset += sys.stdout.buffer.write(data)
            sys.stdout.flush()
        if ended is not None:
            return ended
        time.sleep(0.2)
        if (now := time.monotonic()) >= next_look:
            next_look = now + min(_SLOWEST_POLL, (now - began) / 10)
            was, (state, status) = state, _state(job)
            if state != was and state.startswith("PENDING") and not state.endswith("(None)"):
                print(f"rankrun: job {job} is {state.lower()}", file=sys.stderr)


def _state(job: str) -> tuple[str, int | None]:
    try:
        shown = call(["scontrol", "show", "job", job])
    except Refused as refusal:  # slurmctld may only be restarting
        if "Invalid job id" in str(refusal):
            raise
        return "", None
    states = re.findall(r"JobState=(\w+) Reason=(\S+)", shown)  # an array has several
    if not states or not all(_ENDED.match(state) for state, _ in states):
        return "{} ({})".format(*states[0]) if states else "", None
    codes = [int(code) or 128 + int(number) for code, number in re.findall(r" ExitCode=(\d+):(\d+)", shown)]
    failed = any(state != "COMPLETED" for state, _ in states)
    return states[0][0], next((code for code in codes if code != 128), 1) if failed else 0
