import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import core, nnx, struct
from flax.training.train_state import TrainState
from support.runs import python, warnings_in
from support.states import checkpoint_of, mismatch, round_trip, save, snapshot_of, uncopied


def contents(tree):
    def plain(leaf):
        is_key = jnp.issubdtype(jnp.asarray(leaf).dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf).tolist()

    return [plain(leaf) for leaf in jax.tree.leaves(tree)]


@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, label, *items):
        self.label, self.items = label, items

    def tree_flatten(self):
        return self.items, self.label

    @classmethod
    def tree_unflatten(cls, label, items):
        return cls(label, *items)


ADAM = optax.chain(optax.clip(1.0), optax.adam(optax.linear_schedule(0.1, 0.0, 9)))


def training(seed):
    parameters = core.freeze({"dense": {"kernel": jnp.full(2, seed, jnp.bfloat16)}})
    return {
        "train": TrainState.create(apply_fn=print, params=parameters, tx=ADAM),
        "keys": jax.random.split(jax.random.key(seed)),
        "box": Box(f"static {seed}", jnp.arange(2) + seed, None),
    }


def test_pytrees_load_into_real_and_abstract_targets():
    state = training(1)
    state["train"] = state["train"].apply_gradients(grads=state["train"].params)
    stored = checkpoint_of(state)
    assert {"train/opt_state/1/0/mu/dense/kernel", "keys/data", "box/0"} < set(stored.tensors)
    for target in training(2), jax.eval_shape(lambda: training(2)):
        loaded = stored.load(target)
        assert contents(loaded) == contents(state)
        assert (type(loaded["train"]), loaded["train"].tx) == (TrainState, ADAM)
        assert (loaded["box"].label, loaded["keys"].dtype) == ("static 2", state["keys"].dtype)
        assert isinstance(loaded["train"].params, core.FrozenDict)
        assert not loaded["box"].items[0].committed
    assert stored.load()["train"]["params"]["dense"]["kernel"].dtype.name == "bfloat16"
    assert stored.load({"keys": None})["keys"].dtype == state["keys"].dtype


def test_a_python_number_stays_weakly_typed():
    loaded = round_trip(jnp.asarray(0.5), jnp.asarray(0.0))
    assert (loaded * jnp.ones((), jnp.bfloat16)).dtype == jnp.bfloat16 and loaded == 0.5


def test_mismatches():
    stored = save({"key": jax.random.key(0), "box": Box("", 1), "wide": np.ones(1)})
    wide = jax.ShapeDtypeStruct((1,), np.float64)
    message = mismatch(
        stored, {"key": jax.random.key(0, impl="rbg"), "box": Box("", 1, 2), "wide": wide}
    )
    assert "saved a threefry2x32 key, but the target is a rbg key" in message
    assert "'box/1': not in the checkpoint" in message
    assert "jax_enable_x64" in message


def test_refusals():
    with pytest.raises(TypeError, match=r"'x'.*no values"):
        checkpoint_of({"x": jax.ShapeDtypeStruct((), "f4")})
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(uncopied)(1.0)


def test_a_snapshot_is_no_copy_and_survives_donation():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    array = step(jnp.zeros(100_000))
    snapshot = snapshot_of(array)
    assert next(snapshot.tensors["value"].chunks()).ctypes.data == array.unsafe_buffer_pointer()
    later = step(step(array)).block_until_ready()
    del array
    assert set(save(snapshot).load()) == {1}

    save(snapshot_of(later))
    step(later)  # Once the snapshot is gone, donation works again.
    with pytest.raises(TypeError, match="donated"):
        uncopied(later)
    assert set(np.asarray(save(snapshot).load(later))) == {1}


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.linear = self.tied = nnx.Linear(2, 2, rngs=rngs)
        self.norm = nnx.BatchNorm(2, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x))).sum()


def test_nnx_objects_are_filled_in_place():
    def make(seed):
        model = Net(seed)
        return {"model": model, "optimizer": nnx.Optimizer(model, ADAM, wrt=nnx.Param)}

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(jnp.eye(2)))(model))

    state, target = make(0), make(1)
    objects = dict(target)
    step(**state)
    stored = checkpoint_of(state)
    assert "model/linear/kernel" in stored.tensors
    stored.load(target)
    abstract = stored.load({"model": nnx.eval_shape(lambda: Net(2))})["model"]
    as_state = stored.load({"model": nnx.state(Net(3))})["model"]
    assert (
        contents(nnx.state(abstract)) == contents(as_state) == contents(nnx.state(state["model"]))
    )
    step(**state)
    step(**objects)
    assert contents(nnx.state(objects)) == contents(nnx.state(state))
    assert objects["model"].tied is objects["model"].linear


SHARDED = """
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from support.states import round_trip

mesh = Mesh(jax.devices(), ("x",))
rows, columns = NamedSharding(mesh, P("x")), NamedSharding(mesh, P(None, "x"))
values = np.arange(4 << 20, dtype="f4").reshape(4, -1)
saved = [jax.device_put(values, rows)] * 2 + [jax.random.split(jax.random.key(0))]
target = [
    jax.device_put(values * 0, columns),
    jax.ShapeDtypeStruct(values.shape, "f4", sharding=rows),
    jax.device_put(jax.random.split(jax.random.key(1)), rows),
]
loaded = round_trip(saved, target)
assert [array.sharding for array in loaded] == [columns, rows, rows]
assert (np.asarray(loaded[0]) == values).all() and (np.asarray(loaded[1]) == values).all()
assert (loaded[2] == saved[2]).all()
"""


def test_arrays_take_the_targets_sharding():
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", SHARDED], env=environment, check=True)


def test_fine_tuning_leaves_the_head_and_all_of_optax_state(caplog):
    def state(value, outputs, dtype, body="body"):
        params = {body: jnp.full(2, value, dtype), "head": jnp.full(outputs, value, dtype)}
        made = TrainState.create(apply_fn=None, params=params, tx=optax.adam(lambda _: 0.1))
        return made.apply_gradients(grads=params) if value else made

    old = state(1, 3, "float32", "trunk")
    checkpoint, rename = checkpoint_of(old), {"trunk": "body"}
    new = checkpoint.load(state(0, 5, "bfloat16"), strict=False, rename=rename)
    assert new.params["body"].dtype == "bfloat16" and not new.params["head"].any()
    assert (new.params["body"] == old.params["trunk"].astype("bfloat16")).all()
    assert not any(leaf.any() for leaf in jax.tree.leaves(new.opt_state))
    assert "'opt_state': none of it was loaded" in caplog.text
    same = checkpoint.load(state(0, 3, "float32"), rename=rename)
    assert (same.opt_state[0].mu["body"] == old.opt_state[0].mu["trunk"]).all()


def test_an_nnx_model_takes_what_fits():
    def state(seed, outputs):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Linear(2, outputs, rngs=rngs))
        return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)}

    old, new = state(1, 3), state(2, 5)
    old["optimizer"].update(old["model"], nnx.state(old["model"], nnx.Param))
    head = contents(new["model"].layers[1])
    checkpoint_of(old).load(new, strict=False)
    assert contents(new["model"].layers[0]) == contents(old["model"].layers[0])
    assert contents(new["model"].layers[1]) == head
    assert not any(leaf.any() for leaf in jax.tree.leaves(nnx.state(new["optimizer"])))


def test_large_arrays_on_eight_devices_resume_with_their_shardings(tmp_path):
    code = """
        import itertools, sys, jax, numpy as np, surefoot
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        from support import jax_devices

        values = np.arange(2 << 20, dtype="f4").reshape(-1, 1024)  # 8 MiB, and so two blocks
        with surefoot.Run(sys.argv[1]) as run:
            for axes, spec, memory in itertools.product(
                (AxisType.Explicit, AxisType.Auto),
                (P("x"), P(None, "x"), P("y", "x"), P()),
                ("device", "pinned_host"),
            ):
                mesh = jax.make_mesh((4, 2), ("x", "y"), axis_types=(axes, axes))
                sharding = NamedSharding(mesh, spec, memory_kind=memory)
                abstract = NamedSharding(mesh.abstract_mesh, spec, memory_kind=memory)
                array = jax.device_put(values, sharding)
                with jax.set_mesh(mesh):
                    saved = run.save(1, {"w": array}).result()
                    shape = jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=abstract)
                    for target in (jax.device_put(0 * values, sharding), shape):
                        back = saved.load({"w": target})["w"]
                        assert np.array_equal(back, values) and back.sharding == sharding
                    assert jax_devices.saved_as_from_a_gpu(array) == values.tobytes()
                back = jax_devices.filled_as_across_processes(array, values)
                assert np.array_equal(back, values) and back.sharding == sharding
    """
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=8", "JAX_PLATFORMS": "cpu"}
    done = python(code, tmp_path, env=os.environ | flags)
    assert done.returncode == 0, done.stderr


@struct.dataclass
class Transition:
    reward: object


def test_an_empty_buffer_is_filled_with_the_users_registered_dataclass():
    checkpoint = checkpoint_of([Transition(jnp.ones(()))])
    assert checkpoint.load([]) == [Transition(1)] and checkpoint.load() == [{"reward": 1}]


def test_a_registered_dataclass_attribute_that_is_no_field_is_named(caplog):
    registered = jax.tree_util.register_dataclass(dataclasses.make_dataclass("Model", ["weight"]))
    (model := registered(jnp.ones(1))).best = 0.5
    checkpoint_of(model)
    [warning] = warnings_in(caplog)
    assert "'best'" in warning
