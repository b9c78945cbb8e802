"""Linear regression with JAX, with the batch sharded over every rank's devices.

rankrun -np 2 examples/jax_train.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

jax.distributed.initialize()  # needs no arguments under rankrun

sharded = NamedSharding(Mesh(np.array(jax.devices()), "batch"), PartitionSpec("batch"))
truth = np.random.default_rng(0).normal(size=8).astype(np.float32)
samples = np.random.default_rng(1 + jax.process_index())


@jax.jit
def train_step(weights, inputs):
    loss, gradient = jax.value_and_grad(lambda weights: jnp.mean((inputs @ weights - inputs @ truth) ** 2))(weights)
    return weights - 0.1 * gradient, loss


weights = np.zeros(8, np.float32)
for step in range(41):
    own = samples.normal(size=(32 * jax.local_device_count(), 8)).astype(np.float32)
    weights, loss = train_step(weights, jax.make_array_from_process_local_data(sharded, own))
    if step % 20 == 0:
        print(f"step {step:3d}  loss {float(loss):.6f}")
print(f"weights {float(weights.sum()):.6f} on {jax.process_count()} ranks")
