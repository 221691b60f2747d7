"""Run by test_keras.py once for each backend, since a process can have only one."""

import os
import zlib
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest
from frameworks import fitting
from support.compatibility import zip_exactly
from support.states import InMemory, checkpoint_of, chunks_of, mismatch, round_trip, save

BACKEND = keras.backend.backend()
X = np.random.default_rng(0).normal(size=(8, 3)).astype("f4")
Y = X.sum(1, keepdims=True)
numpy = keras.ops.convert_to_numpy

if BACKEND == "tensorflow":
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


class Block(keras.Layer):
    def __init__(self):
        super().__init__()
        # With neither a seed nor a shape, dropout on PyTorch draws from the global generator.
        self.steps = [
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.3, noise_shape=(1, 4)),
        ]
        self.head = keras.layers.Dense(1)
        self.gain = self.add_weight(shape=(), initializer="ones")

    def build(self, shape):
        for layer in (*self.steps, self.head):
            layer.build(shape)

    def call(self, x, training=False):
        for step in self.steps:
            x = step(x, training=training)
        return self.head(x) * self.gain


def network(seed, compiled=True, width=4):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(width), Block()])
    if compiled:
        model.compile(keras.optimizers.Adam(0.05), "mse", jit_compile=False)
    return model


def fit(model, *callbacks):
    model.fit(X, Y, batch_size=4, shuffle=False, verbose=0, callbacks=list(callbacks))


def assert_equal(a, b):
    for x, y in zip_exactly(a.variables, b.variables):
        np.testing.assert_array_equal(numpy(x), numpy(y))


def test_every_backend_has_the_same_names_and_types():
    """With the loading of these very tensors, this is what makes a checkpoint portable."""
    model = network(0)
    model.optimizer.build(model.trainable_variables)
    stored = save({"m": model})
    expected = {
        "m/layers/0/kernel": ("float32", (3, 4)),
        "m/layers/0/bias": ("float32", (4,)),
        "m/layers/1/gain": ("float32", ()),
        "m/layers/1/steps/1/seed_generator": ("int64", (2,)),
        "m/layers/1/head/kernel": ("float32", (4, 1)),
        "m/layers/1/head/bias": ("float32", (1,)),
        "m/optimizer/iterations": ("int64", ()),
        "m/optimizer/learning_rate": ("float32", ()),
    }
    for name in ("gamma", "beta", "moving_mean", "moving_variance"):
        expected[f"m/layers/1/steps/0/{name}"] = ("float32", (4,))
    for i, shape in enumerate([(3, 4), (4,), (), (4,), (4,), (4, 1), (1,)]):
        for name in ("momentums", "velocities"):
            expected[f"m/optimizer/{name}/{i}"] = ("float32", shape)
    assert stored.tensors == expected
    sevens = {name: np.full(shape, 7, dtype) for name, (dtype, shape) in expected.items()}
    target = InMemory(stored.tree, sevens).load({"m": network(1)})["m"]
    assert all((numpy(v) == 7).all() for v in target.variables + target.optimizer.variables)


def test_saving_and_loading_in_the_middle_of_fit():
    first, second, saves = network(0), network(1), []

    class Saver(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if BACKEND == "jax":
                with pytest.raises(TypeError, match="put the model in the state"):
                    checkpoint_of(first.optimizer)
            saves.append(save({"optimizer": first.optimizer, "model": first}))

    class Loader(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 0:
                saves[0].load({"optimizer": second.optimizer, "model": second})

    fit(first, Saver())
    fit(second, Loader())
    assert [stored.arrays["optimizer/iterations"] for stored in saves] == [1, 2]
    assert_equal(first, second)

    fresh = saves[1].load({"model": network(2)})["model"]
    assert_equal(first.optimizer, fresh.optimizer)
    assert_equal(first, saves[1].load({"model": network(3, compiled=False)})["model"])


@pytest.mark.parametrize("scaled", [False, True])
def test_a_separate_optimizer_is_built_on_the_same_variables(scaled):
    def make(seed):
        optimizer = keras.optimizers.Adam()
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer
        return {"optimizer": optimizer, "model": network(seed, compiled=False)}

    saved, target = make(0), make(1)
    variables = saved["model"].layers[1].trainable_variables
    saved["optimizer"].build(variables)
    for i, variable in enumerate(saved["optimizer"].variables):
        variable.assign(np.full(variable.shape, i + 1, variable.dtype))
    assert "optimizer.build" in mismatch(save(saved), {"optimizer": target["optimizer"]})
    round_trip(saved, target)
    assert_equal(saved["optimizer"], target["optimizer"])
    variables = target["model"].layers[1].trainable_variables
    assert list(map(id, target["optimizer"]._trainable_variables)) == list(map(id, variables))


def test_an_optimizer_that_the_model_holds_too_is_stored_once():
    saved, target = network(0), network(1)
    saved.optimizer.build(saved.trainable_variables)
    saved.optimizer._momentums[0].assign(np.ones((3, 4), "f4"))
    stored = checkpoint_of({"model": saved, "optimizer": saved.optimizer})
    assert stored.tensors == checkpoint_of({"model": saved}).tensors
    stored.load({"model": target, "optimizer": target.optimizer})
    assert_equal(saved.optimizer, target.optimizer)


def test_metrics():
    saved, target = ([keras.metrics.Mean(), keras.metrics.AUC()] for _ in range(2))
    saved[0].update_state([1.0, 4.0])
    saved[1].update_state([0, 1], [0.2, 0.7])
    assert [float(metric.result()) for metric in round_trip(saved, target)] == [2.5, 1]
    assert "keras.metric.Sum" in mismatch(save(saved[0]), keras.metrics.Sum())


@pytest.mark.skipif(BACKEND != "tensorflow", reason="uses tf.distribute")
def test_every_replica_of_a_mirrored_variable_is_loaded():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    def make(seed):
        with strategy.scope():
            count = tf.Variable(
                float(seed),
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.SUM,
            )
            return {"plain": tf.Variable([float(seed)]), "count": count, "model": network(seed)}

    def replicas(state):
        variables = [*state["model"].weights, *state["model"].optimizer.variables]
        mirrored = [state["plain"], *(variable.value for variable in variables)]
        return [[part.numpy().tolist() for part in each.values] for each in mirrored]

    saved, target = make(1), make(2)
    with strategy.scope():
        saved["model"].optimizer.build(saved["model"].trainable_variables)
    saved["model"].optimizer._momentums[0].assign(np.ones((3, 4), "f4"))
    round_trip(saved, target)
    assert replicas(target) == replicas(saved) and replicas(target)[0] == [[1], [1]]
    assert target["count"].numpy() == saved["count"].numpy() == 2

    with strategy.scope():  # This optimizer goes in TensorFlow's object graph.
        saved["model"], target["model"] = keras.optimizers.Adam(), keras.optimizers.Adam()
        saved["model"].build([saved["plain"]])
    saved["model"]._momentums[0].assign([3.0])
    moments = round_trip(saved, target)["model"]._momentums[0].value.values
    assert [part.numpy().tolist() for part in moments] == [[3], [3]]


def test_a_save_before_the_first_step():
    saved, built = network(0), network(1)
    built.optimizer.build(built.trainable_variables)
    assert_equal(round_trip(saved, network(2)), saved)
    assert_equal(round_trip(saved, built), saved)


def test_mismatches():
    stored = save(network(0))
    assert "'layers/0/kernel': saved float32[3, 4]" in mismatch(stored, network(0, width=5))
    assert "not built" in mismatch(stored, keras.Sequential([keras.layers.Dense(4), Block()]))
    assert "'optimizer': not in the checkpoint" in mismatch(save(network(0, False)), network(0))


def test_shared_layers_recurrent_layers_and_normalization():
    def make(seed):
        keras.utils.set_random_seed(seed)
        inputs, shared = keras.Input((3, 1)), keras.layers.Dense(1)
        x = shared(shared(keras.layers.Normalization()(inputs)))
        return keras.Model(inputs, keras.layers.GRU(2, dropout=0.1)(x))

    saved, batch = make(0), X[..., None]
    saved.layers[1].adapt(batch * 3 + 1)
    assert len(checkpoint_of(saved).tensors) == len(saved.variables)
    np.testing.assert_array_equal(numpy(round_trip(saved, make(1))(batch)), numpy(saved(batch)))


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "bool"])
def test_variables(dtype):
    saved, target = (keras.Variable(v, (2,), dtype, trainable=False) for v in ("ones", "zeros"))
    assert round_trip(saved).dtype.name == dtype
    assert round_trip(saved, target) is target
    assert numpy(target).tolist() == [1, 1]


def test_a_large_variable_is_not_copied():
    variable = keras.Variable("ones", (32, 1_000_000))
    if BACKEND == "tensorflow":
        variable.value.sparse_read([0])
    elif BACKEND == "jax":
        variable.value.block_until_ready()
    memory = psutil.Process().memory_info
    before = memory().rss
    for chunk in chunks_of(variable):
        zlib.crc32(chunk)
        assert memory().rss - before < 40e6


@pytest.mark.skipif(BACKEND != "torch", reason="wraps a PyTorch module")
def test_a_wrapped_module_keeps_its_buffers():
    import torch

    saved, target = (keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(2)) for _ in range(2))
    saved.module.running_mean += 3
    assert round_trip(saved, target).module.running_mean.tolist() == [3, 3]


@pytest.mark.skipif(keras.backend.backend() == "tensorflow", reason="test_callback.py has these")
@pytest.mark.parametrize("group", [1, 2])
def test_a_fit_resumed_in_mid_epoch_equals_an_unbroken_one(tmp_path, group):
    fitting.check_resuming_in_mid_epoch(keras, tmp_path, (1, 1), group)


def test_a_fit_for_a_new_process_to_resume():
    fitting.stop_early(keras, Path(os.environ["FIT_FOLDER"]))
    assert fitting.numbers(Path(os.environ["FIT_FOLDER"], "stopped"))[0] == 3


def test_fine_tuning_takes_the_layers_that_fit_and_none_of_the_optimizer(caplog):
    def model(outputs):
        layers = [keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dense(outputs)]
        made = keras.Sequential(layers)
        made.compile(keras.optimizers.Adam(0.05), "mse", jit_compile=False)
        return made

    old, new, same = model(1), model(2), model(1)
    old.optimizer.apply([keras.ops.ones(v.shape) for v in old.weights], old.weights)
    head, checkpoint = numpy(new.layers[1].kernel).copy(), checkpoint_of({"net": old})
    checkpoint.load({"model": new}, strict=False, rename={"net": "model"})
    assert (numpy(new.layers[0].kernel) == numpy(old.layers[0].kernel)).all()
    assert (numpy(new.layers[1].kernel) == head).all()
    assert not any(numpy(v).any() for v in (new.optimizer.iterations, *new.optimizer._momentums))
    assert "'model/optimizer': none of it was loaded" in caplog.text
    checkpoint.load(same, strict=False, rename={"net/": ""})
    assert (numpy(same.optimizer._momentums[0]) == numpy(old.optimizer._momentums[0])).all()
