"""The variables that the planner knows.

SETTABLE is also a line of defence: a node that joins by itself accepts no other variable from the controller. So no
name may be added whose value could load code or name a file to write.
"""

# Who a rank is. These are never inherited, and cannot be given with -x.
IDENTITY = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "ROLE_NAME",
    "ROLE_RANK",
    "ROLE_WORLD_SIZE",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_MAX_RESTARTS",
    "TORCHELASTIC_USE_AGENT_STORE",
    "TORCHELASTIC_SIGNALS_TO_HANDLE",
    "RANKRUN_RUN_ID",
    "RANKRUN_NODE",
)

SETTABLE = frozenset(
    {
        *IDENTITY,
        "PYTHONUNBUFFERED",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING",
        "CUDA_VISIBLE_DEVICES",
        "MASTER_ADDR",
        "MASTER_PORT",
        "GLOO_SOCKET_IFNAME",
        "TP_SOCKET_IFNAME",
        "NCCL_SOCKET_IFNAME",
        "NCCL_SOCKET_FAMILY",
        "OMPI_MCA_btl_tcp_if_include",
        "OMPI_MCA_oob_tcp_if_include",
    }
)

# What agents report of the ranks' environment. It is stored and sent to the controller, so it must hold no secret.
WATCHED = sorted(
    {
        *SETTABLE.difference(IDENTITY),
        "OMPI_MCA_btl_tcp_if_exclude",
        "OMPI_MCA_oob_tcp_if_exclude",
        "TORCHELASTIC_ENABLE_FILE_TIMER",
        "TORCHELASTIC_HEALTH_CHECK_PORT",
    }
)


def is_watched(name: str) -> bool:
    return any(name == entry or (entry.endswith("*") and name.startswith(entry[:-1])) for entry in WATCHED)
