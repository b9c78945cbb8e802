"""From the options given to a JobSpec."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence

from rankrun import text
from rankrun.cli import arguments, config, torchrun
from rankrun.cli.arguments import Choices
from rankrun.cli.options import Option
from rankrun.cluster import environment, hosts, schedulers, ssh
from rankrun.cluster.schedulers import Allocation, Step
from rankrun.errors import UsageError
from rankrun.plan import placement
from rankrun.plan.names import IDENTITY
from rankrun.spec import DEFAULT_LABEL, Display, Host, JobSpec, Ssh
from rankrun.wire.options import NodeOptions, Variable

# Options that go to a JobSpec field of the same meaning, when given.
_PLAIN = {
    "np": "np",
    "stdin": "stdin_rank",
    "log-limit": "log_limit",
    "rdzv-id": "job_id",
    "grace": "grace",
    "requeue-on": "requeue_on",
    "hang-warning": "hang_warning",
    "hang-timeout": "hang_timeout",
    "start-timeout": "start_timeout",
    "node-timeout": "node_timeout",
    "signals-to-handle": "stop_signals",
}
_PER_NODE = {
    "nproc-per-node": "per_node",
    "network": "network",
    "master-addr": "master_addr",
    "master-port": "master_port",
    "role": "role",
    "threads": "threads",
    "loader-workers": "loader_workers",
    "bind": "bind",
    "fabric": "fabric",
    "roce-priority": "roce_priority",
    "virtual-local-rank": "virtual_local_rank",
}


def read(words: list[str], extra: Sequence[Option], usage: str, description: str) -> tuple[Choices, list[str]]:
    """The options from every source, and the program. Exits after --help."""
    try:
        choices, program = arguments.scan(words, extra)
    except arguments.HelpWanted:
        from rankrun.cli import help

        print(help.text(usage, description, extra), end="", flush=True)
        raise SystemExit(0) from None
    arguments.add_environment(choices, os.environ)
    choices.config_files = [] if choices.get("no-config") else config.files(os.environ)
    config.add(choices, choices.config_files)
    return choices, program


def build(choices: Choices, program: list[str], env: Mapping[str, str]) -> tuple[JobSpec, list[str]]:
    """The spec, and warnings about it."""
    warnings: list[str] = []
    for first, second in (
        ("hosts", "hostfile"),
        ("label", "no-label"),
        ("module", "no-python"),
        ("network", "local-addr"),
        ("bind", "numa-binding"),
    ):
        choices.one_of(first, second)
    found = None if _says_where(choices) else schedulers.detect(env)
    if found:
        for name in ("hosts", "hostfile"):
            choices.given.pop(name, None)
    listed = _hosts(choices, warnings, found.hosts if isinstance(found, Allocation) else [])
    meeting = torchrun.rendezvous(choices, env, bool(listed)) if not isinstance(found, Step) else found.meeting
    task = found.task if isinstance(found, Step) else None
    if task:
        if choices.get("nproc-per-node", "1") != "1":
            raise UsageError(
                f"{choices.origin('nproc-per-node')} needs one task on each node, but SLURM_STEP_TASKS_PER_NODE is"
                f" {env['SLURM_STEP_TASKS_PER_NODE']}. Add --ntasks-per-node=1 to srun, or let each task be one rank."
            )
        choices.imply("nproc-per-node", "1")
    if isinstance(found, Step):
        choices.imply("start-timeout", torchrun.JOIN_TIMEOUT)
    if "requeue-on" in choices and "SLURM_JOB_ID" not in env:
        if choices.given.pop("requeue-on").source == "flag":
            raise UsageError("--requeue-on works only in a Slurm job. Leave it out.")
    elif "requeue-on" in choices:
        stopping = [
            *choices.get("signals-to-handle", JobSpec._field_defaults["stop_signals"]),
            choices.get("requeue-on"),
        ]
        choices.given["signals-to-handle"] = choices.given["requeue-on"]._replace(value=list(dict.fromkeys(stopping)))
    if choices.get("mpi") and meeting:
        raise UsageError("--mpi needs one launcher that reaches the nodes itself. Use -H or --hostfile, not --nnodes.")
    if "mpi-args" in choices and not choices.get("mpi") and choices.given["mpi-args"].source == "flag":
        raise UsageError("--mpi-args has no use without --mpi. Add --mpi.")
    if "local-addr" in choices:
        choices.given["network"] = choices.given["local-addr"]._replace(value=torchrun.local_addresses(choices))
    if "numa-binding" in choices:
        choices.given["bind"] = choices.given["numa-binding"]
    log_dir = os.path.expanduser(choices.get("log-dir", ".rankrun"))
    node = _node_options(choices, env)._replace(task=task)
    spec = JobSpec(
        argv=_command(choices, program, env),
        cwd=_directory(env),
        env=dict(env),
        hosts=listed,
        rendezvous=meeting,
        node=node,
        ssh=_ssh(choices),
        display=_display(choices, env, node.role),
        log_dir=None if log_dir == os.devnull else log_dir,
        mpi=choices.get("mpi-args", []) if choices.get("mpi") else None,
        detected=found.name if found else "",
        config_files=choices.config_files,
        **{field: choices.get(name) for name, field in _PLAIN.items() if name in choices},
    )
    if not found and not all(ssh.is_this_machine(host, spec.ssh) for host in listed):
        for name in environment.DEVICE_MASKS:
            if name in env and name not in node.env and name != "NVIDIA_VISIBLE_DEVICES":
                warnings.append(f"{name} describes this machine, so other nodes keep their own. To send it: -x {name}")
    return spec, warnings


def _command(choices: Choices, program: list[str], env: Mapping[str, str]) -> list[str]:
    python = env.get("PYTHON_EXEC") or sys.executable
    if not program:
        return [python]
    if not program[0]:
        raise UsageError("the program's name is empty. Is a shell variable unset?")
    if choices.get("module"):
        return [python, "-m", *program]
    if choices.get("run-path") or (program[0].lower().endswith(".py") and not choices.get("no-python")):
        return [python, "./" * program[0].startswith("-") + program[0], *program[1:]]
    return program


def _directory(env: Mapping[str, str]) -> str:
    """As the shell names it. A link such as /home can lead to different places on different machines."""
    try:
        real = os.getcwd()
    except OSError:
        raise UsageError("the current directory no longer exists. Change to one that does.") from None
    named = env.get("PWD", "")
    return named if os.path.isabs(named) and os.path.realpath(named) == real else real


def _says_where(choices: Choices) -> bool:
    """Options that place the job beat a scheduler's variables. Hosts that are only a file's default do not."""
    placing = ("standalone", "node-rank", "rdzv-endpoint", "rdzv-backend", "rdzv-conf", "local-addr", "facts")
    listed = any(name in choices and choices.given[name].source == "flag" for name in ("hosts", "hostfile"))
    return listed or choices.get("nnodes") == 1 or any(name in choices for name in placing)


def _hosts(choices: Choices, warnings: list[str], allocated: list[Host]) -> list[Host]:
    """Only those that will get ranks."""
    meeting = ("nnodes", "node-rank", "rdzv-endpoint", "rdzv-backend", "rdzv-conf", "standalone")
    for name in ("hosts", "hostfile"):
        choices.drop_weaker(name, *meeting, *(("master-addr", "master-port") if "node-rank" in choices else ()))
    for name in meeting[1:]:
        choices.drop_weaker(name, "hosts", "hostfile")
    if allocated:
        # The scheduler's tasks are a default, not a limit: `sbatch -n1 -c8` with -np 4 is a fair request.
        over = choices.get("np", 0) > sum(host.slots or 0 for host in allocated)
        listed = [host._replace(slots=None) if over else host for host in allocated]
    elif "hostfile" in choices:
        from rankrun.cluster import hostfile

        listed = hostfile.read(os.path.expanduser(choices.get("hostfile")))
    elif "hosts" in choices:
        listed = hosts.parse(choices.get("hosts"), choices.origin("hosts"))
    elif "exclude" in choices and choices.given["exclude"].source == "flag":
        raise UsageError("--exclude needs a list of hosts to take from. Add -H or --hostfile.")
    else:
        return []
    listed, unmatched = hosts.without(listed, hosts.parse(choices.get("exclude", []), choices.origin("exclude")))
    if unmatched and choices.given["exclude"].source == "flag":
        warnings.append(f"--exclude names {text.nodes(unmatched)}, which the host list does not have.")
    if not listed:
        raise UsageError("no host is left to run on. List one that has a slot and is not excluded.")
    if choices.get("nnodes", 0) > len(listed):
        raise UsageError(f"--nnodes {choices.get('nnodes')} is more than the {text.count(len(listed), 'host')} listed.")
    listed = listed[: choices.get("nnodes")]
    per_node = choices.get("nproc-per-node")
    if "np" in choices and (per_node is None or per_node.isdigit()):
        counts = placement.fill(choices.get("np"), [int(per_node) if per_node else host.slots for host in listed])
        listed = [host for host, count in zip(listed, counts) if count]
    return listed


def _node_options(choices: Choices, env: Mapping[str, str]) -> NodeOptions:
    variables = {}
    entries = [(entry, "config") for entry in choices.configured_env] + [(e, "flag") for e in choices.get("env", [])]
    for entry, source in entries:
        name, equals, value = entry.partition("=")
        if not re.fullmatch(r"[^\s=]+", name):
            raise UsageError(f"-x {name[:80]!r}: expected NAME or NAME=VALUE.")
        if name in IDENTITY or name == "TORCHELASTIC_ERROR_FILE":
            raise UsageError(f"-x {name}: rankrun sets this for each rank. Leave it out.")
        if not equals and name not in env:
            if source == "config":  # a file names what to pass on whenever it is there
                continue
            raise UsageError(f"-x {name}: there is no such variable in this shell. Export it, or write -x {name}=VALUE")
        variables[name] = Variable(value if equals else env[name], source)
    given = {field: choices.given[name] for name, field in _PER_NODE.items() if name in choices}
    sources = {field: each.source for field, each in given.items()}
    plain = {field: each.value for field, each in given.items()}
    return NodeOptions(env=variables, sources=sources, hook=not choices.get("no-hook"), **plain)


def _ssh(choices: Choices) -> Ssh:
    identity = choices.get("ssh-identity") and os.path.expanduser(choices.get("ssh-identity"))
    if identity and not os.access(identity, os.R_OK):
        raise UsageError(f"{choices.origin('ssh-identity')} {identity}: no such key can be read. Check the path.")
    return Ssh(choices.get("ssh-port"), identity, choices.get("ssh-option", []))


def _display(choices: Choices, env: Mapping[str, str], role: str) -> Display:
    template = env.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
    label = choices.get("label", torchrun.label(template, role) if template else DEFAULT_LABEL)
    return Display(
        label="" if choices.get("no-label") else label,
        fold=not choices.get("no-fold"),
        ranks=choices.get("show-ranks"),
        local_ranks=choices.get("local-ranks-filter"),
        hidden=torchrun.hidden_streams(choices),
    )
