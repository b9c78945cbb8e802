"""What a batch scheduler's variables say about the job that rankrun was started in."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from rankrun.cluster import hosts
from rankrun.errors import UsageError
from rankrun.spec import Host, Rendezvous

# Slurm's own steps (batch, extern, interactive) have ids from here up.
_SPECIAL_STEPS = 0xFFFFFFF0
_PORTS = range(20000, 29000)
_SLURM_SIGNS = ("SLURM_JOB_NODELIST", "SLURM_STEP_NUM_TASKS", "SLURM_HET_SIZE", "SLURM_JOB_NUM_NODES", "SLURM_NTASKS")
# srun reads these as options. They size one of the job's tasks, and the agent's one task stands for all on its node.
_TASK_SIZES = (
    *("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPUS_PER_TASK", "SLURM_GPUS"),
    *("SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_CORE", "SLURM_NTASKS_PER_SOCKET", "SLURM_CPUS_PER_GPU"),
    *("SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_EXACT", "SLURM_EXCLUSIVE", "SLURM_LABELIO", "SLURM_HINT"),
)


class Allocation(NamedTuple):
    """Nodes that this one launcher is to cover."""

    name: str
    hosts: list[Host]


class Step(NamedTuple):
    """This launcher is one of the tasks of an srun."""

    name: str
    meeting: Rendezvous | None  # None if it is the only one
    task: list[int] | None  # see NodeOptions
    pmi: bool = False


def detect(env: Mapping[str, str]) -> Allocation | Step | None:
    if env.get("SLURM_JOB_ID") and any(name in env for name in _SLURM_SIGNS):
        step = env.get("SLURM_STEP_ID", "")
        # In `srun --pty bash` only one task has a user at it, and the others would never join.
        if step.isdecimal() and int(step) < _SPECIAL_STEPS and "SLURM_PTY_PORT" not in env:
            return _slurm_step(env)
        return _slurm_allocation(env)
    if env.get("PBS_JOBID") and env.get("PBS_ENVIRONMENT"):
        from rankrun.cluster import hostfile

        return Allocation(f"PBS job {env['PBS_JOBID']}", hostfile.read(_needed(env, "PBS_NODEFILE", "PBS_JOBID")))
    if env.get("LSB_JOBID"):
        words = _needed(env, "LSB_MCPU_HOSTS", "LSB_JOBID").split()
        entries = [":".join(words[index : index + 2]) for index in range(0, len(words), 2)]
        return Allocation(f"LSF job {env['LSB_JOBID']}", hosts.parse(entries, "LSB_MCPU_HOSTS"))
    return None


def srun_command(node: str, group: int | None = None, gpus: int | None = None) -> list[str]:
    """A step with all that the job has on one node, so that losing a node ends no other's step.

    --cpus-per-task would not do: Slurm 22.05 gives a step no more for each task than the job asked for.
    """
    argv = ["env", *(word for name in _TASK_SIZES for word in ("-u", name))]
    argv += ["srun", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", f"--nodelist={node}", "--whole", "--overlap"]
    argv += [f"--het-group={group}"] * (group is not None) + [f"--gpus={gpus}"] * bool(gpus)
    return [*argv, "--cpu-bind=none", "--mpi=none", "--export=ALL", "--unbuffered", "--quiet", "--job-name=rankrun"]


def _slurm_allocation(env: Mapping[str, str]) -> Allocation:
    groups = range(_number(env, "SLURM_HET_SIZE")) if "SLURM_HET_SIZE" in env else [None]
    found: dict[str, Host] = {}
    for group in groups:
        suffix = "" if group is None else f"_HET_GROUP_{group}"
        listing = f"SLURM_JOB_NODELIST{suffix}"
        names = [host.name for host in hosts.parse([_needed(env, listing, "SLURM_JOB_ID")], listing)]
        cpus = _counts(env, f"SLURM_JOB_CPUS_PER_NODE{suffix}", listing, len(names))
        # Slurm fills in a number of tasks even when nobody asked for one, and then it is the number of CPUs.
        asked = any(name + suffix in env for name in ("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"))
        tasks = _counts(env, f"SLURM_TASKS_PER_NODE{suffix}", listing, len(names)) if asked else [0] * len(names)
        gpus = _gpus(env, suffix, names, tasks)
        for name, cpu_count, slots in zip(names, cpus, tasks):
            if name in found:
                raise UsageError(f"{name} is in two parts of this heterogeneous job. Give each its own nodes.")
            found[name] = Host(name, slots or None, cpus=cpu_count, group=group, gpus=gpus.get(name))
    return Allocation(f"Slurm job {env['SLURM_JOB_ID']}", list(found.values()))


def _gpus(env: Mapping[str, str], suffix: str, names: list[str], tasks: list[int]) -> dict[str, int]:
    """Each node's, where a step would not get them unasked: it inherits the job's request, whatever its own size."""

    def asked(name: str) -> int:
        counts = (part.rpartition(":")[2] for part in env.get(name + suffix, "").split(","))
        return sum(int(count) for count in counts if re.fullmatch(r"[0-9]{1,6}", count))

    if each := asked("SLURM_GPUS_PER_TASK"):
        return {name: each * max(1, count) for name, count in zip(names, tasks)}
    if not asked("SLURM_GPUS"):
        return {}
    found = dict.fromkeys(names, asked("SLURM_GPUS") // len(names))
    with suppress(OSError, subprocess.SubprocessError):
        argv = ["scontrol", "--details", "show", "job", env[f"SLURM_JOB_ID{suffix}"]]
        shown = subprocess.run(argv, env=env, capture_output=True, text=True, timeout=30).stdout
        for listing, resources in re.findall(r"^ +Nodes=(\S+) .*GRES=(.*)", shown, re.MULTILINE):
            count = sum(map(int, re.findall(r"\bgpu(?::[^:,(]+)?:([0-9]+)", resources)))
            found.update({host.name: count for host in hosts.parse([listing], "scontrol")})
    return found


def _slurm_step(env: Mapping[str, str]) -> Step:
    job, step = _number(env, "SLURM_JOB_ID"), _number(env, "SLURM_STEP_ID")
    name, tasks = f"Slurm step {job}.{step}", _number(env, "SLURM_STEP_NUM_TASKS")
    if tasks == 1:
        return Step(name, None, None)
    nodes = hosts.parse([_needed(env, "SLURM_STEP_NODELIST", "SLURM_STEP_ID")], "SLURM_STEP_NODELIST")
    per_node = _counts(env, "SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_NODELIST", len(nodes))
    rank, node, local = (_number(env, f"SLURM_{each}") for each in ("PROCID", "NODEID", "LOCALID"))
    if sum(per_node) != tasks or rank >= tasks or node >= len(nodes) or local >= per_node[node]:
        raise UsageError(
            f"SLURM_PROCID, SLURM_NODEID and SLURM_LOCALID do not fit SLURM_STEP_TASKS_PER_NODE. {_WAY_OUT}"
        )
    port, token = _PORTS[(job * 101 + step) % len(_PORTS)], env.get("RANKRUN_TOKEN") or None
    meeting = Rendezvous(nodes[0].name, port, tasks, name, True, rank, rank == 0, token, one_console=True)
    task = [local, per_node[node], node, len(nodes)] if tasks > len(nodes) else None
    return Step(name, meeting, task, pmi="PMIX_RANK" in env or "PMI_RANK" in env)


_WAY_OUT = "If they are left over from another job, unset them, or pass --standalone or -H."


def _needed(env: Mapping[str, str], name: str, because: str) -> str:
    if not env.get(name, "").strip():
        raise UsageError(f"{because} is set but {name} is not. {_WAY_OUT}")
    return env[name]


def _number(env: Mapping[str, str], name: str) -> int:
    value = _needed(env, name, "SLURM_JOB_ID")
    if not re.fullmatch(r"[0-9]{1,10}", value) or (name == "SLURM_HET_SIZE" and not 0 < int(value) < 1000):
        raise UsageError(f"{name}={value[:40]} is not a number that Slurm would set. {_WAY_OUT}")
    return int(value)


def _counts(env: Mapping[str, str], name: str, listing: str, nodes: int) -> list[int]:
    """72(x2),36 is 72, 72 and 36."""
    value = _needed(env, name, listing)
    runs = [re.fullmatch(r"([0-9]{1,5})(?:\(x([0-9]{1,6})\))?", part) for part in value.split(",")]
    if not all(runs) or sum(int(run[2] or 1) for run in runs if run) != nodes:
        raise UsageError(f"{name}={value[:40]} does not fit the {nodes} nodes of {listing}. {_WAY_OUT}")
    return [int(run[1]) for run in runs if run for _ in range(int(run[2] or 1))]
