"""Starting and stopping, and what a rank can ask about its place."""

from __future__ import annotations

import atexit
import os
import warnings
from collections.abc import Iterable
from typing import Any

from . import process_sets as sets
from .unsupported import NotSupported, refusing

try:
    import torch.distributed as dist
except ModuleNotFoundError as error:
    raise ImportError("rankrun's built-in Horovod moves tensors with PyTorch: pip install torch") from error

from ..core import world
from ..core.engine import Engine

__all__ = [
    "Average", "Sum", "Adasum", "Min", "Max", "Product",
    "init", "shutdown", "is_initialized", "is_homogeneous", "start_timeline", "stop_timeline",
    "rank", "size", "local_rank", "local_size", "cross_rank", "cross_size",
    "gloo_built", "gloo_enabled", "nccl_built", "cuda_built", "rocm_built", "check_extension",
    "mpi_built", "mpi_enabled", "mpi_threads_supported", "ccl_built", "ddl_built",
]  # fmt: skip

Average, Sum, Adasum, Min, Max, Product = range(6)
_REDUCTIONS = {Average: "Average", Sum: "Sum", Min: "Min", Max: "Max", Product: "Product"}

_running: list[Engine] = []


def init(comm: Any = None, process_sets: Iterable[sets.ProcessSet] | str | None = None) -> None:
    if _running:
        return
    if comm is not None and comm != []:
        raise NotSupported("hvd.init(comm)", "Use process sets")
    if os.environ.get("HOROVOD_TIMELINE"):
        raise NotSupported("The timeline", "Leave --timeline-filename out, and use torch.profiler")
    if isinstance(process_sets, str) and process_sets.lower() != "dynamic":
        raise ValueError(f'process_sets is a list of ProcessSet or "dynamic", and this is {process_sets!r}.')
    _running.append(Engine(world.meet()))
    sets.begin(rank(), size())
    for each in () if isinstance(process_sets, str) else process_sets or ():
        sets.add_process_set(each)


@atexit.register
def shutdown() -> None:
    while _running:
        _running.pop().close()
    sets.end()


def engine() -> Engine:
    if not _running:
        raise ValueError("Horovod has not been initialized; use hvd.init().")
    return _running[0]


def status() -> tuple[int, int, list[tuple[str, str, list[int], bool]]]:
    """For rankrun's hook: operations submitted and completed; and of those pending, name, kind, set and if awaited."""
    for each in _running[:1]:
        pending = [(name, h.operation.kind, list(ranks), h.awaited) for (ranks, name), h in each.pending.copy().items()]
        return each.submitted, each.completed, pending
    return 0, 0, []


def reduction_name(op: int) -> str:
    if op == Adasum:
        raise NotSupported("Adasum")
    if op not in _REDUCTIONS:
        raise ValueError(f"op is one of hvd.{', hvd.'.join(_REDUCTIONS.values())}, and this is {op!r}.")
    return _REDUCTIONS[op]


def handle_average_backwards_compatibility(op: int | None, average: bool | None) -> int:
    if op is not None and average is not None:
        raise ValueError("The op parameter supersedes average. Give only one of them.")
    if average is not None:
        warnings.warn("average is deprecated: use op=hvd.Average or hvd.Sum.", DeprecationWarning, stacklevel=3)
        return Average if average else Sum
    return Average if op is None else op


def is_initialized() -> bool:
    return bool(_running)


def rank() -> int:
    return engine().world.rank


def size() -> int:
    return engine().world.size


def local_rank() -> int:
    return engine().world.local_rank


def local_size() -> int:
    return engine().world.local_size


def cross_rank() -> int:
    return engine().world.cross_rank


def cross_size() -> int:
    return engine().world.cross_size


def is_homogeneous() -> bool:
    return engine().world.homogeneous


def gloo_built() -> bool:
    return True


def nccl_built() -> int:
    return int(dist.is_nccl_available())


def cuda_built() -> bool:
    return bool(__import__("torch").version.cuda)


def rocm_built() -> bool:
    return bool(__import__("torch").version.hip)


def mpi_built() -> bool:
    return False


def check_extension(*names: Any) -> None:
    """There is none that could be missing."""


gloo_enabled = gloo_built
mpi_enabled = mpi_threads_supported = ccl_built = ddl_built = mpi_built
start_timeline = stop_timeline = refusing("The timeline", "Use torch.profiler")
