"""horovod.tensorflow.keras"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ...common.basics import *
from ...common.basics import Average
from ...common.process_sets import *
from ...common.process_sets import ProcessSet, global_process_set
from .. import broadcast_global_variables, mpi_ops
from ..compression import Compression
from ..optimizer import copy_of, distribute
from ..reducer import Reducer
from . import callbacks, elastic


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """A new optimizer of the same class and settings, which reduces gradients before it applies them."""
    reducer = Reducer(compression, sparse_as_dense, op, gradient_predivide_factor, process_set, scale_local_gradients)
    return distribute(copy_of(optimizer), reducer, backward_passes_per_step, average_aggregated_gradients)


def PartialDistributedOptimizer(*arguments: Any, local_layers: Any = None, **options: Any) -> Any:
    optimizer = DistributedOptimizer(*arguments, **options)
    optimizer._horovod.reducer.keep_layers_local(local_layers)
    return optimizer


def load_model(
    filepath: Any,
    custom_optimizers: Any = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """The model's optimizer is distributed, and has its saved state."""
    known = {**{kind.__name__: kind for kind in custom_optimizers or ()}, **(custom_objects or {})}
    model = tf.keras.models.load_model(filepath, custom_objects=known)
    if getattr(model, "optimizer", None) is not None:
        distribute(model.optimizer, Reducer(compression, False, Average, 1.0, global_process_set, True))
    return model


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = Compression.none,
) -> Any:
    return mpi_ops.allreduce(value, average, "", "", compression, op, prescale_factor, postscale_factor, name)


def allgather(value: Any, name: str | None = None) -> Any:
    return mpi_ops.allgather(value, name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    return mpi_ops.broadcast(value, root_rank, name)


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    return mpi_ops.reducescatter(value, op=op, name=name)
