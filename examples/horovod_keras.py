"""Train with Horovod and Keras.

    rankrun -np 4 -H n1:2,n2:2 python examples/horovod_keras.py

Each rank takes its share of one batch, so the final loss is the same for any number of ranks that divides it.
"""

import horovod.tensorflow.keras as hvd
import numpy as np
from tensorflow import keras

BATCH, STEPS = 96, 20

hvd.init()
draw = np.random.default_rng(0)
inputs = draw.normal(size=(STEPS * BATCH, 16)).astype("float32")
targets = inputs @ draw.normal(size=(16, 1)).astype("float32")

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(32, "tanh"), keras.layers.Dense(1)])
model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.02)), "mse")

share = slice(hvd.rank(), None, hvd.size())
model.fit(
    inputs[share],
    targets[share],
    batch_size=BATCH // hvd.size(),
    epochs=3,
    shuffle=False,
    verbose=2 if hvd.rank() == 0 else 0,
    callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0), hvd.callbacks.MetricAverageCallback()],
)
print(f"rank {hvd.rank()} of {hvd.size()}: final loss {model.evaluate(inputs, targets, verbose=0):.6f}")
