"""Against real files and stock TensorFlow, with Keras 2.10 or tf-keras for Keras 2."""

import collections
import importlib.util

import numpy as np
import pytest
import tensorflow as tf
from support.compatibility import zip_exactly
from support.states import (
    InMemory,
    checkpoint_of,
    mismatch,
    round_trip,
    save,
    snapshot_of,
    uncopied,
)

import surefoot

pytestmark = pytest.mark.portable

OLD = tf.__version__.startswith("2.10.")
X = np.random.default_rng(0).normal(size=(8, 3)).astype("f4")
Y = X.sum(1, keepdims=True)


@pytest.fixture
def keras2():
    if not OLD and not importlib.util.find_spec("tf_keras"):
        pytest.skip("needs tf-keras")
    module = tf.keras if OLD else importlib.import_module("tf_keras")
    module.backend.experimental.enable_tf_random_generator()
    yield module
    module.backend.experimental.disable_tf_random_generator()


@pytest.fixture(params=["legacy", "keras2", "keras3", "v1"])
def adam(request):
    """Every generation of Adam keeps its moments in another way."""
    if request.param == "v1":
        return lambda: tf.compat.v1.train.AdamOptimizer(0.1)
    if request.param == "keras3":
        if OLD:
            pytest.skip("needs Keras 3")
        return lambda: tf.keras.optimizers.Adam(0.1)
    optimizers = request.getfixturevalue("keras2").optimizers
    family = optimizers.legacy if request.param == "legacy" else optimizers.experimental
    extra = {} if request.param == "legacy" else {"jit_compile": False}
    return lambda: family.Adam(0.1, **extra)


class Net(tf.Module):
    """Makes its variables when it is first called."""

    def __init__(self, seed, width=2, lazy=False):
        self.seed, self.width, self.parts = seed, width, None
        if not lazy:
            self(X)

    def __call__(self, x):
        if self.parts is None:
            draw = np.random.default_rng(self.seed).normal
            self.kernel = tf.Variable(draw(size=(3, self.width)).astype("f4"))
            self.parts = ({"a/b.c": [tf.Variable(np.float32(draw()))]},)
        return tf.reduce_sum(x @ self.kernel, 1, keepdims=True) + self.parts[0]["a/b.c"][0]


def training(seed, adam, **options):
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(8, seed=1).repeat().batch(3)
    return {
        "model": Net(seed, **options),
        "optimizer": adam(),
        "data": {"batches": iter(batches), "random": [tf.random.Generator.from_seed(seed)]},
        "step": tf.Variable(0),
    }


def train(state, steps=2, compiled=False):
    def step(x, y):
        with tf.GradientTape() as tape:
            noise = state["data"]["random"][0].normal(())
            loss = tf.reduce_mean((state["model"](x + noise) - y) ** 2)
        variables = state["model"].trainable_variables
        gradients = tape.gradient(loss, variables)
        state["optimizer"].apply_gradients(zip_exactly(gradients, variables))
        state["step"].assign_add(1)

    step = tf.function(step, autograph=False) if compiled else step
    for _ in range(steps):
        step(*next(state["data"]["batches"]))
    return [v.numpy().tobytes() for v in (*state["model"].variables, state["step"])]


def write(folder, state):
    with surefoot.Run(folder) as run:
        return run.save(1, state).result()


def test_stock_tensorflow_has_the_same_keys_and_restores_them(tmp_path, adam):
    state = training(0, adam)
    train(state)
    ours = write(tmp_path / "ours", state)
    stock = tf.train.Checkpoint(**state).save(str(tmp_path / "stock"))
    assert set(ours.tensors) == {name for name, _ in tf.train.list_variables(stock)}

    target = training(1, adam)
    train(target, 1)
    tf.train.Checkpoint(**target).restore(ours.path).assert_consumed()
    assert train(target) == train(state)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_fresh_optimizer_gets_its_moments_even_through_another_save(tmp_path, adam, lazy):
    state = training(0, adam)
    train(state)
    first = write(tmp_path / "first", state)
    between, target = training(1, adam, lazy=lazy), training(2, adam, lazy=lazy)
    first.load(between)
    write(tmp_path / "second", between).load(target)
    for file in [*tmp_path.glob("*/*.data-*")]:
        file.unlink()  # Stock TensorFlow would read it again as each variable appears.
    expected = train(state)
    assert train(between) == expected
    assert train(target, compiled=True)[-1] == expected[-1]
    np.testing.assert_allclose(target["model"].kernel, state["model"].kernel, rtol=1e-5)


def test_resuming_from_a_stock_managers_folder(tmp_path, adam):
    state, target = training(0, adam), training(1, adam)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(**state), str(tmp_path), 2)
    for _ in range(3):
        train(state)
        manager.save(state["step"])
    with surefoot.Run(tmp_path, keep=1) as run:
        assert run.resume(target) == (target, 6)
        assert train(target) == train(state)
        run.save(8, target)
    assert [checkpoint.step for checkpoint in surefoot.checkpoints(tmp_path)] == [4, 6, 8]
    assert surefoot.load(manager.latest_checkpoint, {"step": 0}) == {"step": 6}
    whole = tf.train.Checkpoint(**training(2, adam))
    assert surefoot.load(manager.latest_checkpoint, whole).step == 6


def test_every_difference_is_listed_and_nothing_changes(tmp_path):
    saved, target = Net(0), Net(1, width=5)
    saved.only_saved, target.only_here = tf.Variable(1), [tf.Variable(2)]
    saved.kind, target.kind = tf.Variable(1), tf.Variable(1.0)
    before = [v.numpy().tobytes() for v in target.variables]
    with pytest.raises(surefoot.MismatchError) as caught:
        write(tmp_path, {"m": saved, "n": Net(0)}).load({"m": target, "absent": Net(0)})
    assert sorted(str(caught.value).splitlines()[1:-1]) == [
        "  'absent': not in the checkpoint",
        "  'm/kernel': saved float32[3, 2], but the target is float32[3, 5]",
        "  'm/kind': saved int32[], but the target is float32[]",
        "  'm/only_here/0': not in the checkpoint",
        "  'm/only_saved': saved, but not in the target",
    ]
    assert [v.numpy().tobytes() for v in target.variables] == before
    assert "what was saved is not" in mismatch(save({"m": [1]}), {"m": target})


def test_a_variable_made_later_is_checked_too():
    target = round_trip(Net(0), Net(1, width=5, lazy=True))
    with pytest.raises(surefoot.MismatchError, match=r"'kernel': saved float32\[3, 2\]"):
        target(X)


def test_another_optimizer_is_a_mismatch(keras2):
    with pytest.raises(surefoot.MismatchError, match=r"optimizer\.Adam, but .*optimizer\.SGD"):
        round_trip({"o": keras2.optimizers.Adam()}, {"o": keras2.optimizers.SGD()})


def test_another_pipeline_is_refused_before_any_variable_changes(tmp_path):
    saved = {"a": tf.Variable(1), "data": iter(tf.data.Dataset.range(9))}
    target = {"a": tf.Variable(2), "data": iter(tf.data.Dataset.range(9).shuffle(2).batch(2))}
    with pytest.raises(surefoot.SurefootError, match="at 'data' refused"):
        write(tmp_path, saved).load(target)
    assert target["a"] == 2


@pytest.mark.parametrize("legacy", [False, True])
def test_keras_2_into_unbuilt_and_uncompiled_models(tmp_path, keras2, legacy):
    layers, optimizers = keras2.layers, keras2.optimizers

    def network(seed, compiled=True):
        keras2.utils.set_random_seed(seed)
        model = keras2.Sequential(
            [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(1)]
        )
        if compiled:
            family = optimizers.legacy if legacy else optimizers
            model.compile(family.Adam(0.1), "mse", run_eagerly=True)
        return model

    def step(model):
        model.train_on_batch(X, Y)
        return model(X).numpy().tobytes()

    model, bare, stock = network(0), network(1, compiled=False), network(2)
    predicted = step(model)
    checkpoint = write(tmp_path, {"model": model})
    assert checkpoint.load({"model": bare})["model"](X).numpy().tobytes() == predicted
    step(stock)
    tf.train.Checkpoint(model=stock).restore(checkpoint.path).assert_consumed()
    assert step(checkpoint.load({"model": network(3)})["model"]) == step(stock) == step(model)


@pytest.mark.current
def test_keras_3_from_a_stock_checkpoint_and_inside_a_module(tmp_path):
    def network(seed):
        tf.keras.utils.set_random_seed(seed)
        layers = [tf.keras.layers.Dense(4), tf.keras.layers.Dropout(0.5), tf.keras.layers.Dense(1)]
        model = tf.keras.Sequential([tf.keras.Input((3,)), *layers])
        model.compile(tf.keras.optimizers.Adam(0.1), "mse", run_eagerly=True)
        return model

    def values(variables):
        return [variable.numpy().tobytes() for variable in variables]

    model, target = network(0), network(1)
    model.train_on_batch(X, Y)
    surefoot.load(tf.train.Checkpoint(model=model).save(str(tmp_path / "c")), {"model": target})
    assert values(target.weights) == values(model.weights)
    assert values(target.optimizer.variables) == values(model.optimizer.variables)

    lone, unbuilt = tf.keras.layers.Dense(1), tf.keras.layers.Dense(1)
    lone(X)
    with pytest.raises(surefoot.MismatchError, match="call it on one batch"):
        surefoot.load(tf.train.Checkpoint(m=lone).save(str(tmp_path / "d")), {"m": unbuilt})

    holder, other = tf.Module(), tf.Module()
    holder.model, other.model = model, network(2)
    round_trip(holder, other)
    assert values(other.model.variables) == values(model.variables)  # Dropout's seed is one.
    assert values(other.model.optimizer.variables) == values(model.optimizer.variables)


def test_tables_python_state_and_variables_of_any_shape(tmp_path):
    class Note(tf.train.experimental.PythonState):
        def __init__(self, text):
            self.text = text

        def serialize(self):
            return self.text

        def deserialize(self, text):
            self.text = text

    def make(n):
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        table.insert([str(i) for i in range(n)], np.arange(n, dtype="i8"))
        grown = tf.Variable(np.arange(n), shape=[None])
        return {"table": table, "note": Note(str(n)), "grown": grown, "text": tf.Variable(str(n))}

    checkpoint, ours, stock = write(tmp_path, make(3)), make(1), make(1)
    checkpoint.load(ours)
    tf.train.Checkpoint(**stock).restore(checkpoint.path).assert_consumed()
    for state in ours, stock:
        assert (state["table"].lookup(tf.constant("2")), state["note"].text) == (2, b"3")
        assert (state["grown"].numpy().tolist(), state["text"].numpy()) == ([0, 1, 2], b"3")


def test_variables_and_tensors_mix_with_arrays():
    pair = collections.namedtuple("Pair", "a b")
    half = tf.constant([1.5], tf.bfloat16)
    state = {1: tf.Variable(1), "1": tf.Variable(2), "p": pair(half, tf.constant("é")), "m": Net(0)}
    stored = checkpoint_of(state)
    plain = stored.load()
    assert (plain[1], plain["1"], list(plain["m"])) == (1, 2, ["kernel", "parts/0/a/b.c/0"])
    loaded = stored.load({1: 0, "1": tf.Variable(0), "p": pair(half * 2, None)})
    assert (loaded[1], loaded["1"].numpy(), loaded["p"].b.numpy()) == (1, 2, "é".encode())
    assert tf.cast(loaded["p"].a, tf.float32).numpy().tolist() == [1.5]
    assert round_trip(np.float32([3]), tf.Variable([0.0])).numpy().tolist() == [3]


def test_a_snapshot_copies_variables_but_not_tensors():
    variable = tf.Variable(tf.ones(1000))
    tensors = {"read": variable.read_value(), "variable": variable}
    snapshot = snapshot_of(tensors)
    variable.scatter_add(tf.IndexedSlices([5.0], [0]))
    variable.assign_add(tf.ones(1000))
    assert np.shares_memory(next(snapshot.tensors["read"].chunks()), tensors["read"]._numpy())
    assert [array.sum() for array in save(snapshot).load().values()] == [1000, 1000]


def test_refusals():
    with pytest.raises(TypeError, match=r"'d'.*iter\(dataset\)"):
        checkpoint_of({"d": tf.data.Dataset.range(3)})
    generated = tf.data.Dataset.from_generator(lambda: [1], tf.int32)
    with pytest.raises(TypeError, match=r"'d'.*cannot save"):
        checkpoint_of({"d": iter(generated)})
    with pytest.raises(TypeError, match=r"outside tf\.function"):
        tf.function(uncopied, autograph=False)(tf.ones(1))


@pytest.mark.parametrize("data", [b"\xff", b"", b"\n\x04\n\x02\x08\x07"])
def test_a_malformed_graph_is_damage(data):
    stored = save(Net(0))
    arrays = {**stored.arrays, "_CHECKPOINTABLE_OBJECT_GRAPH": np.array(data, object)}
    with pytest.raises(surefoot.DamagedError, match="malformed"):
        InMemory(stored.tree, arrays).load(Net(1))


def two_parts(value, outputs=3, dtype="f4", body="body"):
    module = tf.Module()
    setattr(module, body, tf.Variable(np.full(2, value, dtype)))
    module.head = tf.Variable(np.full(outputs, value, dtype))
    return module


@pytest.mark.parametrize("writer", ["surefoot", "tensorflow"])
def test_fine_tuning_leaves_the_head_and_the_whole_optimizer(adam, writer, tmp_path, caplog):
    def descend(model, optimizer):
        optimizer.apply_gradients([(tf.ones_like(v), v) for v in model.trainable_variables])
        return model.body.numpy().tolist(), model.head.numpy().tolist()

    old = {"net": two_parts(1), "optimizer": adam(), "gone": tf.Variable(1)}
    old["optimizer"].apply_gradients([(v * -9, v) for v in old["net"].trainable_variables])
    stock = tf.train.Checkpoint(**old)
    path = checkpoint_of(old).path if writer == "surefoot" else stock.save(str(tmp_path / "c"))
    new = {"model": two_parts(0, 5), "optimizer": adam(), "ema": tf.Variable(4)}
    surefoot.load(path, new, strict=False, rename={"net": "model"})
    assert new["model"].body.numpy().tolist() == old["net"].body.numpy().tolist()
    assert all(name in caplog.text for name in ("model/head", "'optimizer': none", "ema", "gone"))
    twin = two_parts(0, 5)
    twin.body.assign(old["net"].body)
    assert descend(new["model"], new["optimizer"]) == descend(twin, adam())


@pytest.mark.parametrize("writer", ["surefoot", "tensorflow"])
def test_a_graph_is_renamed_and_cast(writer, tmp_path):
    old = {"net": two_parts(1, body="trunk")}
    stock = tf.train.Checkpoint(**old)
    path = checkpoint_of(old).path if writer == "surefoot" else stock.save(str(tmp_path / "c"))
    new = two_parts(0, dtype="f2")
    surefoot.load(path, {"net": new}, strict=False, rename={"trunk": "body"})
    assert new.body.numpy().tolist() == [1, 1] and new.head.numpy().tolist() == [1, 1, 1]
    bare = surefoot.load(path, two_parts(0, body="trunk"), rename={"net/": ""})
    assert bare.trunk.numpy().tolist() == [1, 1]
    with pytest.raises(surefoot.MismatchError, match=r"rename=\{'net': 'model'\}"):
        surefoot.load(path, {"model": two_parts(0, body="trunk")})
    with pytest.raises(surefoot.MismatchError, match="puts both"):
        surefoot.load(path, {"net": new}, rename={"trunk": "head"})
    with pytest.raises(surefoot.MismatchError):
        surefoot.load(path, {"net": two_parts(0, 5)}, strict=False)


def test_a_checkpoint_of_bare_names_is_renamed_and_taken_in_part(tmp_path, caplog):
    path, names = str(tmp_path / "c"), ["tower/w", "tower/head", "unused"]
    tf.raw_ops.SaveV2(prefix=path, tensor_names=names, shape_and_slices=[""] * 3, tensors=[X] * 3)
    assert sorted(surefoot.load(path, rename={"tower/": ""})) == ["head", "unused", "w"]
    into = {"net": {"w": tf.Variable(np.zeros(X.shape)), "head": np.zeros(1)}}
    surefoot.load(path, into, strict=False, rename={"tower": "net"})
    assert (into["net"]["w"].numpy() == X).all()
    assert "'net/head'" in caplog.text and "'unused'" in caplog.text
