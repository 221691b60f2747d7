"""One of two workers of a `MultiWorkerMirroredStrategy`."""

import signal
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras

import surefoot
import surefoot.keras

folder, saving = Path(sys.argv[1]), sys.argv[2] == "save"
strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank = int(strategy.cluster_resolver.task_type == "worker")


def network():
    layers = [tf_keras.Input((200,)), tf_keras.layers.Dense(100), tf_keras.layers.Dense(200)]
    return tf_keras.Sequential(layers)


with strategy.scope():
    model, optimizer = network(), tf_keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)
    total = tf.Variable(
        0.0,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.SUM,
        trainable=False,
    )
rows = iter(tf.data.Dataset.range(100).shard(2, rank))
noise = tf.random.Generator.from_seed(rank + 10 * saving)
state = {"model": model, "optimizer": optimizer, "total": total, "rows": rows, "noise": noise}
state["own"] = surefoot.PerWorker(tf.Variable(rank + 10 * saving))


@tf.function
def train(row):
    def on_replica():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(tf.fill((4, 200), row + 1))))
        optimizer.minimize(loss, model.trainable_variables, tape=tape)
        total.assign_add(row)

    strategy.run(on_replica)


def values():
    own = noise.state, state["own"].value
    return [variable.numpy() for variable in (*model.variables, *optimizer.variables, total, *own)]


with surefoot.Run(folder / "loop", distributed=True) as run:
    _, done = run.resume(state)
    assert done == (0 if saving else 3)
    for step in range(done + 1, 6):
        train(tf.cast(next(rows), tf.float32))
        assert not run.stop_requested
        if step == 3:
            run.save(step, state)
if saving:
    np.savez(folder / f"{rank}.npz", *values())
else:  # Two more steps lead where they led without the interruption.
    np.testing.assert_equal(values(), list(np.load(folder / f"{rank}.npz").values()))
    assert next(rows) == 10 + rank and total.numpy() == sum(range(10))


class Preempt(tf_keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if saving and (rank, epoch) == (1, 1):
            signal.raise_signal(signal.SIGTERM)


with strategy.scope():
    fitted = network()
    fitted.compile("adam", "mse")
data = tf.data.Dataset.from_tensor_slices((np.ones((16, 200), "f"),) * 2).batch(8)
callback = surefoot.keras.CheckpointCallback(folder / "fit", distributed=True, every_seconds=1e6)
history = fitted.fit(data, epochs=4, verbose=0, callbacks=[Preempt(), callback])
assert (history.epoch, callback.preempted) == (([0, 1], True) if saving else ([2, 3], False))
assert fitted.optimizer.iterations.numpy() == (4 if saving else 8)
