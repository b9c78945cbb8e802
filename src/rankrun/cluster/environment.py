"""Which of the launching shell's variables go to the ranks."""

from __future__ import annotations

from rankrun.cluster import child
from rankrun.spec import JobSpec
from rankrun.wire.messages import Program

# These describe the launching machine or this login on it. A remote rank keeps its own node's values.
_LOCAL_NAMES = frozenset(
    {
        *("HOME", "USER", "LOGNAME", "USERNAME", "SHELL", "MAIL", "HOST", "HOSTNAME", "HOSTTYPE", "MACHTYPE", "OSTYPE"),
        *("OLDPWD", "SHLVL", "_", "TMPDIR", "TMP", "TEMP", "KRB5CCNAME", "GPG_AGENT_INFO", "GPG_TTY", "MOTD_SHOWN"),
        *(
            "DISPLAY",
            "WAYLAND_DISPLAY",
            "XAUTHORITY",
            "WINDOWID",
            "SESSION_MANAGER",
            "STY",
            "WINDOW",
            "TMUX",
            "TMUX_PANE",
        ),
        *("XDG_RUNTIME_DIR", "XDG_SEAT", "XDG_VTNR", "INVOCATION_ID", "JOURNAL_STREAM", "NOTIFY_SOCKET", "NCCL_HOSTID"),
    }
)
_LOCAL_PREFIXES = ("SSH_", "XDG_SESSION_", "DBUS_", "SUDO_", "VSCODE_", "SLURM_", "SLURMD_", "PBS_", "LSB_")
DEVICE_MASKS = tuple(f"{kind}_VISIBLE_DEVICES" for kind in ("CUDA", "NVIDIA", "HIP", "ROCR"))


def program(spec: JobSpec, remote: bool) -> Program:
    env = child.environment()
    if remote:
        env = {
            name: value
            for name, value in env.items()
            if name not in _LOCAL_NAMES and name not in DEVICE_MASKS and not name.startswith(_LOCAL_PREFIXES)
        }
        # Scripts size their loaders by it, and the agent's step was started without it.
        env.update({name: spec.env[name] for name in ("SLURM_CPUS_PER_TASK",) if spec.detected and name in spec.env})
    given = {name: variable.value for name, variable in spec.node.env.items()}
    return Program(spec.argv, spec.cwd, {**env, "PWD": spec.cwd, **given}, spec.mpi is not None)
