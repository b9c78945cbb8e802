"""All that the hook does."""

from __future__ import annotations

import faulthandler
import sys

from . import alone, jax_ranks
from .answers import Answers
from .channel import Channel
from .endings import Endings
from .imports import AfterImport


def start(folder: str) -> None:
    channel = Channel(folder)
    endings = Endings(channel)
    actions = {"jax.distributed": jax_ranks.supply, "torch.distributed.distributed_c10d": endings.watch_process_group}
    actions["mpi4py"] = endings.watch_sys_exit
    if alone.is_wanted():
        actions.update({"mpi4py.MPI": alone.check_mpi4py, "horovod.common.basics": alone.check_horovod})
    if "threading" in sys.modules:
        endings.before_joining_threads(sys.modules["threading"])
    else:
        actions["threading"] = endings.before_joining_threads
    sys.meta_path.insert(0, AfterImport(actions))
    if not faulthandler.is_enabled():
        faulthandler.enable()
    Answers(channel)
