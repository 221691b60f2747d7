"""One of two JAX processes, with two devices each."""

import signal
import sys
from pathlib import Path

import jax
import keras
import numpy as np
import optax
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support.compatibility import zip_exactly
from support.thresholds import set_thresholds

import surefoot

folder, saving, port, rank = Path(sys.argv[1]), sys.argv[2] == "save", sys.argv[3], int(sys.argv[4])
jax.config.update("jax_num_cpu_devices", 2)
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("hosts", "devices"))
set_thresholds(worker_slice_bytes=40)
TABLE = np.arange(96, dtype=np.float32).reshape(8, 12)


def spread(array, spec):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)


def make(scale, specs):
    weights = [spread(TABLE * scale, spec) for spec in specs]
    keys = jax.random.key_data(jax.random.split(jax.random.key(scale), 4))
    return {
        "weights": weights,
        "optimizer": optax.ScaleByAdamState(spread(np.int32(scale), P()), weights, weights[::-1]),
        "keys": jax.random.wrap_key_data(spread(np.asarray(keys), P("hosts"))),
        "common key": jax.random.wrap_key_data(spread(np.asarray(keys[0]), P())),
        "own key": jax.random.key(scale + rank),
        "position": surefoot.PerWorker(scale + rank),
    }


def plain(leaf):
    if isinstance(leaf, surefoot.PerWorker):
        return leaf.value
    leaf = jax.random.key_data(leaf) if "key" in str(leaf.dtype) else leaf
    return np.asarray(leaf) if leaf.is_fully_addressable else process_allgather(leaf, tiled=True)


specs = [P("hosts", "devices"), P(None, "hosts"), P("devices"), P(), P(("hosts", "devices"))]
with surefoot.Run(folder, distributed=True) as run:
    if saving:
        assert run.resume(make(0, specs))[1] == 0
        run.save(1, make(3, specs))
    else:
        target = make(0, specs[::-1])
        first = target["weights"][0]
        target["weights"] = [
            jax.ShapeDtypeStruct(first.shape, first.dtype, sharding=first.sharding),
            *target["weights"][1:],
        ]
        state, step = run.resume(target)
        expected = make(3, specs[::-1])
        assert step == 1
        for got, wanted in zip_exactly(jax.tree.leaves(state), jax.tree.leaves(expected)):
            np.testing.assert_array_equal(plain(got), plain(wanted), strict=True)
            if isinstance(got, jax.Array):
                assert got.sharding.is_equivalent_to(wanted.sharding, got.ndim)
    with jax.set_mesh(mesh):
        assert not run.stop_requested

# Keras 3, with a kernel that is cut across the processes: by columns, and on resuming by rows.
grid = keras.distribution.DeviceMesh((2, 2), ("model", "batch"), jax.devices())
layouts = keras.distribution.LayoutMap(grid)
layouts[".*wide/kernel"] = (None, "model") if saving else ("model", None)
keras.distribution.set_distribution(
    keras.distribution.ModelParallel(
        layout_map=layouts, batch_dim_name="batch", auto_shard_dataset=False
    )
)
keras.utils.set_random_seed(int(saving))
layers = [keras.Input((12,)), keras.layers.Dense(12, name="wide"), keras.layers.Dropout(0.5)]
model = keras.Sequential(layers)
model.compile("adam", "mse")


def values():
    return [plain(variable.value) for variable in (*model.variables, *model.optimizer.variables)]


def begin(epoch, logs):
    if (rank, epoch) == (1, 1):
        signal.raise_signal(signal.SIGTERM)
    if epoch == 2:
        np.testing.assert_equal(values(), list(np.load(folder / "fit.npz").values()))


callback = surefoot.keras.CheckpointCallback(folder / "fit", distributed=True)
callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=begin), callback]
history = model.fit(TABLE, TABLE, 8, 3, 0, callbacks)
assert (history.epoch, callback.preempted) == (([0, 1], True) if saving else ([2], False))
assert not model.layers[0].kernel.value.is_fully_replicated
if (final := values()) and saving and rank:
    np.savez(folder / "fit.npz", *final)
jax.distributed.shutdown()
