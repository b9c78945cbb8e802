"""SyncBatchNormalization"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..common import basics
from .mpi_ops import allreduce


class SyncBatchNormalization(tf.keras.layers.BatchNormalization):
    """Normalizes by the statistics of all ranks' batches together. For Keras 3."""

    def __init__(self, fused: bool = False, **options: Any) -> None:
        super().__init__(**options)

    def _moments(self, inputs: Any, mask: Any) -> tuple[Any, Any]:
        mean, variance = super()._moments(inputs, mask)
        count = tf.size(inputs) // tf.size(mean) if mask is None else tf.reduce_sum(tf.cast(mask, tf.int32))
        m, v = tf.cast(mean, tf.float64), tf.cast(variance, tf.float64)
        sums = allreduce(tf.cast(count, tf.float64) * tf.stack([tf.ones_like(m), m, v + m * m]), op=basics.Sum)
        m = sums[1] / sums[0]
        return tf.cast(m, mean.dtype), tf.cast(tf.maximum(sums[2] / sums[0] - m * m, 0), mean.dtype)
