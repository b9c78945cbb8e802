"""DistributedGradientTape"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..common.basics import Average
from ..common.process_sets import ProcessSet, global_process_set
from .compression import Compression
from .reducer import Reducer


class DistributedGradientTape:
    """A tape whose gradients are reduced. They are always fused, so `groups` changes nothing."""

    def __init__(
        self,
        gradtape: Any,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Any = Compression.none,
        sparse_as_dense: bool = False,
        op: int = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: Any = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        self._tape = gradtape
        self._reducer = Reducer(
            compression, sparse_as_dense, op, gradient_predivide_factor, process_set, scale_local_gradients
        )

    def register_local_source(self, source: Any) -> None:
        self._reducer.keep_local([source])

    @tf.autograph.experimental.do_not_convert
    def gradient(self, target: Any, sources: Any, *arguments: Any, **options: Any) -> Any:
        options.pop("use_generic_names", None)
        gradients = self._tape.gradient(target, sources, *arguments, **options)
        return tf.nest.pack_sequence_as(gradients, self._reducer(tf.nest.flatten(gradients), tf.nest.flatten(sources)))

    def __enter__(self) -> DistributedGradientTape:
        self._tape.__enter__()
        return self

    def __exit__(self, *details: Any) -> None:
        self._tape.__exit__(*details)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)


def PartialDistributedGradientTape(*arguments: Any, local_layers: Any = None, **options: Any) -> Any:
    tape = DistributedGradientTape(*arguments, **options)
    tape._reducer.keep_layers_local(local_layers)
    return tape
