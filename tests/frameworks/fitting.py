"""A model to fit with any Keras. As a script: a new process that resumes and loads."""

import importlib
import signal
import sys
from pathlib import Path

import numpy as np

import surefoot

X = np.random.default_rng(0).normal(size=(12, 3)).astype("f4")
Y = X.sum(1, keepdims=True)


def network(keras, seed, compiled=True, **options):
    """Unbuilt, with unseeded dropout."""
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    model = keras.Sequential(
        [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(1)]
    )
    if compiled:
        schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
        model.compile(keras.optimizers.Adam(schedule), "mse", jit_compile=False, **options)
    return model


def fit(keras, model, folder, stop_at=None, data=None, others=(), **options):
    """Three epochs of three batches. `stop_at` is an epoch, and a batch or "end"."""
    seen = []

    def reach(*point):
        seen.append(point)
        if point == stop_at:
            signal.raise_signal(signal.SIGTERM)

    class Preempter(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.epoch = epoch

        def on_train_batch_end(self, batch, logs=None):
            reach(self.epoch, batch)

        def on_epoch_end(self, epoch, logs=None):
            reach(epoch, "end")

    callback = surefoot.keras.CheckpointCallback(folder, **options)
    data = {"shuffle": False, **(data or {"x": X, "y": Y, "batch_size": 4})}
    callbacks = [Preempter(), *others, callback]
    model.fit(**data, epochs=3, verbose=0, callbacks=callbacks)
    assert callback.preempted == (stop_at is not None)
    return [point for point in seen if point[1] != "end"]


def check_resuming_in_mid_epoch(keras, folder, stop_at, group=1, known_length=True):
    """`group` batches are executed together."""

    def fitted(name, stop_at=None):
        keras.utils.set_random_seed(0)
        dropout = [keras.layers.Dropout(0.3)] if hasattr(keras, "ops") else []
        model = keras.Sequential([keras.Input((3,)), *dropout, keras.layers.Dense(1)])
        options = {"steps_per_execution": group, "run_eagerly": group == 1, "jit_compile": False}
        model.compile(keras.optimizers.SGD(0.1), "mse", **options)
        data = {"x": X, "y": Y, "batch_size": 4, "shuffle": hasattr(keras, "ops")}
        if not known_length:
            dataset = sys.modules["tensorflow"].data.Dataset.from_tensor_slices((X, Y))
            data = {"x": dataset.batch(4).filter(lambda *_: True)}
        halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2)
        fit(keras, model, folder / name, stop_at, data, [halving])
        return int(model.optimizer.iterations.numpy()), [w.tolist() for w in model.get_weights()]

    fitted("broken", stop_at)
    assert fitted("broken") == fitted("whole")
    assert numbers(folder / "broken")[0] == 9


def numbers(folder):
    checkpoint = surefoot.checkpoints(folder)[-1]
    names = [name for name, info in checkpoint.tensors.items() if info.dtype != "string"]
    tensors = {name: checkpoint.read(name).tobytes() for name in names}
    return checkpoint.step, tensors, checkpoint.load()["fit"]["generators"][0]["numpy"]


def stop_early(keras, folder):
    for name, stop_at in ("unbroken", None), ("stopped", (0, "end")):
        model = network(keras, 0)
        fit(keras, model, folder / name, stop_at)
        if not stop_at:
            np.save(folder / "predictions.npy", model.predict_on_batch(X))


def resume(keras, folder):
    batches = fit(keras, network(keras, 1), folder / "stopped")
    assert batches == [(epoch, batch) for epoch in (1, 2) for batch in range(3)]
    assert numbers(folder / "stopped") == numbers(folder / "unbroken")


def load_from_another_backend(keras, folder):
    bare = network(keras, 2, compiled=False)
    bare.build(X.shape)
    surefoot.load(folder / "unbroken", {"model": bare})
    predictions = keras.ops.convert_to_numpy(bare(X))
    np.testing.assert_allclose(predictions, np.load(folder / "predictions.npy"), atol=1e-5)

    model = network(keras, 3)
    assert fit(keras, model, folder / "unbroken") == []  # It resumes, and has nothing left to do.
    saved = surefoot.checkpoints(folder / "unbroken")[-1]
    for name, variable in [
        ("iterations", model.optimizer.iterations),
        ("velocities/0", model.optimizer._velocities[0]),
    ]:
        value = keras.ops.convert_to_numpy(variable)
        assert value.any() and (value == saved.read(f"model/optimizer/{name}")).all()


if __name__ == "__main__":
    package, own, *others = sys.argv[1:]
    module = importlib.import_module(package)
    if not hasattr(module, "ops"):
        module.backend.experimental.enable_tf_random_generator()
    resume(module, Path(own))
    for other in others:
        load_from_another_backend(module, Path(other))
