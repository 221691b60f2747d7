"""Orbax's, Flax's and Keras's checkpoints give what their own libraries load."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import h5py
import msgpack
import numpy as np
import psutil
import pytest
from fastcrc import crc32
from support.buckets import no_real_cloud, s3, servers  # noqa: F401
from support.commands import command  # noqa: F401
from support.libraries import assert_cuts_are_caught, checked, problem
from support.runs import python

import surefoot

OLDER = Path(__file__).parent.parent / "fixtures" / "orbax-0.4.1"

SAME = """
import jax, numpy as np, surefoot

def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs), (ours, theirs)
    for pair in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        is_key = ["key" in str(getattr(x, "dtype", "")) for x in pair]
        a, b = (np.asarray(jax.random.key_data(x) if k else x) for x, k in zip(pair, is_key))
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), pair

def resumed(state, path, **options):
    with surefoot.Run("run") as run:
        return run.resume(state, path, **options)
"""

JAX = """
import flax, jax.numpy as jnp, optax, orbax.checkpoint as ocp, os
from orbax.checkpoint import v1
from flax import nnx
from flax.training import train_state

jax.config.update("jax_num_cpu_devices", 2)
tx = optax.chain(optax.clip(1.0), optax.adam(0.1))

def state(seed):
    layers = [jax.random.normal(jax.random.key(seed + n), (40, 9)) for n in range(12)]
    params = {"layers": layers, "a/0": jnp.full(3, seed, jnp.bfloat16), "z": jnp.zeros(2)}
    made = train_state.TrainState.create(apply_fn=None, params=params, tx=tx)
    return made.apply_gradients(grads=params) if seed else made

trained = state(1)
split = jax.sharding.NamedSharding(jax.make_mesh((2,), "x"), jax.P("x"))
tree = {
    "state": trained, "key": jax.random.key(5), "plain": [1, 2.5, None, {}, (), "text"],
    "split": jax.device_put(jnp.arange(4000.0).reshape(4, -1), split), "by": {3: np.ones(1)},
}
for name in ("ocdbt", "ocdbt3", "files", "files3"):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt="ocdbt" in name, use_zarr3="3" in name)
    ocp.Checkpointer(handler).save(path := os.path.abspath(name), tree)
    assert_same(surefoot.load(path), ocp.Checkpointer(handler).restore(path))
    fresh = {"state": state(0), "key": jax.random.key(0), "by": {3: np.zeros(1)}}
    assert_same(resumed(fresh, path)[0], {key: tree[key] for key in fresh})

v1.save(os.path.abspath("v1"), trained.params)
assert_same(surefoot.load("v1"), v1.load(os.path.abspath("v1")))

def module(seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))

options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"])
with ocp.CheckpointManager(os.path.abspath("manager"), options=options) as manager:
    saved = ocp.args.StandardSave({"model": nnx.state(module(1))})
    manager.save(3, args=saved, metrics={"loss": 0.5})
assert resumed({"model": (live := module(0))}, "manager")[1] == 3
assert_same(nnx.state(live), nnx.state(module(1)))
assert surefoot.checkpoints("manager")[0].metrics == {"loss": 0.5}

flax.serialization.MAX_CHUNK_SIZE = 1000  # It is 1 GiB, beyond which an array is cut up.
os.mkdir("flax")
with open("flax/checkpoint_1", "wb") as file:
    file.write(data := flax.serialization.to_bytes(trained))
assert_same(surefoot.load("flax"), flax.serialization.msgpack_restore(data))
assert_same(resumed(state(0), "flax"), (trained, 1))
"""

KERAS = """
import keras, pytest

class Block(keras.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.parts = [keras.layers.Dense(3, dtype="bfloat16"), keras.layers.Dense(3)]
    def build(self, shape):
        self.scale = self.add_weight(shape=(), initializer="random_normal")
    def call(self, x):
        return self.parts[1](self.parts[0](x)) * self.scale

def model(width=3):
    layers = keras.layers
    body = [layers.Dense(3), layers.BatchNormalization(), layers.Dropout(0.1), Block()]
    made = keras.Sequential([keras.Input([3]), *body, layers.Dense(width)])
    made.compile("adam", "mse", metrics=["mae"])
    return made

def values(model):
    return [np.asarray(v.numpy()) for v in (*model.weights, *model.optimizer.variables)]

(trained := model()).fit(np.eye(3), np.eye(3), verbose=0)
trained.save("model.keras")
trained.save_weights("model.weights.h5")
for path in ("model.keras", "model.weights.h5"):
    last = surefoot.load(path)["layers"]["dense_1"]["vars"]
    assert_same(last["0"], trained.layers[-1].kernel.numpy())
    live = model()
    resumed({"model": live, "optimizer": live.optimizer} if "h5" in path else live, path)
    assert_same(values(live), values(trained))
with pytest.raises(surefoot.MismatchError, match=r"saved float32\\[3, 3\\]"):
    resumed({"model": model(4)}, "model.keras")
shorter = keras.Sequential([keras.Input([3]), keras.layers.Dense(3)])
with pytest.raises(surefoot.MismatchError, match="dense_1.*not in the target"):
    resumed({"model": shorter}, "model.keras")
"""


def run(code, folder, **options):
    done = python(code, cwd=folder, **options)
    assert done.returncode == 0, done.stderr


def array(values):
    return msgpack.ExtType(1, msgpack.packb((values.shape, values.dtype.name, values.tobytes())))


def test_orbax_and_flax_load_as_they_do_themselves_and_fill_live_trees(tmp_path):
    run(SAME + JAX, tmp_path)


def test_keras_files_fill_a_live_model_and_its_optimizer(tmp_path):
    run('import os; os.environ["KERAS_BACKEND"] = "jax"' + SAME + KERAS, tmp_path)


@pytest.mark.parametrize("layout", ["files", "ocdbt", "ocdbt-and-metadata"])
def test_the_layouts_of_an_older_orbax(tmp_path, layout):
    folder = shutil.copytree(OLDER / layout, tmp_path / "run")
    for path in (folder, folder / "7", folder / "7/default"):
        tree = surefoot.load(path)
        assert tree["params"]["w"].tolist() == [[0, 1, 2], [3, 4, 5]] and tree["step"] == 7
        assert tree["params"]["z"].tolist() == [0, 0, 0] and tree["l"][1].tolist() == [1, 1]
    assert_cuts_are_caught(folder)
    for chunk in folder.glob("7/default/params.z/0"):
        chunk.unlink()
        assert "lacks a chunk" in problem(folder)


def test_a_real_keras_file_gives_what_h5py_reads():
    path = Path(os.environ.get("SUREFOOT_SHARED", "../shared"), "corpus/others/iris_model.keras")
    if not path.exists():
        pytest.skip("the corpus is absent")
    with zipfile.ZipFile(path) as zipped, h5py.File(zipped.open("model.weights.h5")) as file:

        def plain(item):
            is_group = hasattr(item, "items")
            return {k: plain(v) for k, v in item.items()} if is_group else item[...].tobytes()

        assert plain(surefoot.load(path)) == plain(file) != {}


def test_no_framework_is_imported_and_a_missing_extra_is_named(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["w"] = np.ones(3)
    (tmp_path / "x.msgpack").write_bytes(msgpack.packb({"w": array(np.ones(3))}))
    shutil.copytree(OLDER / "ocdbt", tmp_path / "orbax")
    code = """
        import os, sys, pytest, surefoot

        needs = {"x.h5": "keras.*h5py", "x.msgpack": "jax.*msgpack", "orbax": "jax.*tensorstore"}
        for path, words in needs.items():
            sys.modules[package := words.partition("*")[2]] = None
            with pytest.raises(surefoot.SurefootError, match=f"extra '{words}") as caught:
                surefoot.load(path)
            assert caught.type is surefoot.SurefootError
            del sys.modules[package]
            surefoot.load(path)
        assert not {"jax", "flax", "orbax", "keras", "tensorflow"} & sys.modules.keys()
        if not os.fork():
            with pytest.raises(surefoot.SurefootError, match="forked"):
                surefoot.load("orbax")
            os._exit(0)
        assert os.wait()[1] == 0
    """
    run(code, tmp_path)


@pytest.mark.parametrize("kind", ["external", "soft", "virtual", "raw", "circle", "huge"])
def test_nothing_leads_out_of_an_hdf5_file_or_exhausts_memory(tmp_path, kind):
    with h5py.File(outside := str(tmp_path / "outside.h5"), "w") as file:
        file["w"] = np.ones(3)
    with h5py.File(path := tmp_path / "model.weights.h5", "w") as file:
        if kind == "virtual":
            layout = h5py.VirtualLayout((3,), "f8")
            layout[:] = h5py.VirtualSource(outside, "w", (3,))
            file.create_virtual_dataset("w", layout)
        elif kind == "raw":
            file.create_dataset("w", (8,), "u1", external=[(outside, 0, 8)])
        elif kind == "huge":
            file.create_dataset("w", (1 << 40,), "u1", chunks=(8,))
        else:
            links = {"external": h5py.ExternalLink(outside, "w"), "soft": h5py.SoftLink("/w")}
            file["w"] = links.get(kind, file)
    with pytest.raises(surefoot.SurefootError, match=r"is a link|other files|twice|would expand"):
        surefoot.load(path)
    assert not [each for each in psutil.Process().open_files() if str(tmp_path) in each.path]


def test_no_path_in_orbaxs_metadata_leads_out(tmp_path):
    import tensorstore

    plain = shutil.copytree(OLDER / "files/7/default", tmp_path / "plain")
    shutil.copytree(plain / "params.w", tmp_path / "outside")
    (plain / "checkpoint").write_bytes(msgpack.packb({"w": "PLACEHOLDER://../outside"}))
    with pytest.raises(surefoot.DamagedError, match="lacks the array"):
        surefoot.load(plain)

    (packed := tmp_path / "packed").mkdir()
    spec = {"driver": "ocdbt", "base": f"file://{packed}/", "config": {"compression": None}}
    tensorstore.KvStore.open(spec).result()["key"] = b"value"
    (packed / "_METADATA").write_text("{}")
    [node] = (packed / "d").iterdir()
    node.rename(tmp_path / node.name[1:])
    manifest = (packed / "manifest.ocdbt").read_bytes()[:-4]
    manifest = manifest.replace(f"d/{node.name}".encode(), f"../{node.name[1:]}".encode())
    (packed / "manifest.ocdbt").write_bytes(manifest + crc32.iscsi(manifest).to_bytes(4, "little"))
    assert "not within it" in problem(packed)


def test_an_orbax_array_is_not_allocated_on_its_descriptions_word(tmp_path):
    folder = shutil.copytree(OLDER / "files", tmp_path / "run")
    path = folder / "7/default/params.z/.zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chunks": [1 << 40]}))
    with pytest.raises(surefoot.SurefootError, match="would expand"):
        surefoot.load(folder)


@pytest.mark.parametrize("name", ["checkpoint_2", "state-2.msgpack", "2.ckpt"])
def test_a_flax_file_is_whole_and_a_torn_or_zeroed_one_is_damaged(tmp_path, name):
    data = msgpack.packb({"params": {key: array(np.ones(600, "f4")) for key in "abc"}, "n": 1})
    (path := tmp_path / name).write_bytes(data)
    assert checked(tmp_path)[name].about.step == 2
    assert_cuts_are_caught(tmp_path)
    for broken in (bytes(16) + data[16:], data[:3000].ljust(len(data), b"\0"), data[:1]):
        path.write_bytes(broken)
        assert checked(tmp_path)[name].condition == "damaged"


@pytest.mark.parametrize("value", [{"labels": [1, 2]}, [1, 2], {"t": msgpack.ExtType(1, b"x")}])
def test_msgpack_that_holds_no_array_is_not_a_folders_checkpoint(tmp_path, value):
    (tmp_path / "labels-9.msgpack").write_bytes(msgpack.packb(value))
    late = {"notes": "x" * 9000, "w": array(np.ones(3))}
    (tmp_path / "state-2.msgpack").write_bytes(msgpack.packb(late))
    assert list(checked(tmp_path)) == ["state-2.msgpack"]


def test_each_is_read_in_a_bucket(s3, tmp_path, command):  # noqa: F811
    folder = shutil.copytree(OLDER / "ocdbt", tmp_path / "run")
    (folder / "checkpoint_1").write_bytes(msgpack.packb({"w": array(np.ones(3))}))
    with h5py.File(folder / "2.h5", "w") as file:
        file["w"] = np.ones(3)
    command("cp", folder, s3.url)
    for name in ("7", "checkpoint_1", "2.h5"):
        assert "0 differences" in command("diff", folder / name, f"{s3.url}/{name}").out
