"""Linear regression with TensorFlow's MultiWorkerMirroredStrategy, which finds the other ranks in TF_CONFIG.

rankrun -np 2 examples/tensorflow_train.py
"""

import os

import tensorflow as tf

# Left alone, every rank on a node would take all its GPUs.
if gpus := tf.config.list_physical_devices("GPU"):
    tf.config.set_visible_devices(gpus[int(os.environ["LOCAL_RANK"])], "GPU")

strategy = tf.distribute.MultiWorkerMirroredStrategy()
truth = tf.random.stateless_normal([8, 1], seed=[0, 0])
with strategy.scope():
    weights = tf.Variable(tf.zeros([8, 1]))


def replica_step(step):
    context = tf.distribute.get_replica_context()
    inputs = tf.random.stateless_normal([32, 8], seed=[step, context.replica_id_in_sync_group])
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(inputs @ weights - inputs @ truth))
    return loss, tape.gradient(loss, weights)


@tf.function
def train_step(step):
    loss, gradient = (strategy.reduce("MEAN", value, axis=None) for value in strategy.run(replica_step, (step,)))
    weights.assign_sub(0.1 * gradient)
    return loss


for step in range(41):
    loss = train_step(tf.constant(step))
    if step % 20 == 0:
        print(f"step {step:3d}  loss {float(loss):.6f}")
print(f"weights {float(tf.reduce_sum(weights)):.6f} on {strategy.num_replicas_in_sync} ranks")
