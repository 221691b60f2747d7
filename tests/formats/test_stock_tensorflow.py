"""Real TensorFlow reads what Surefoot writes, and Surefoot what it writes."""

import os
import shutil

import ml_dtypes
import numpy as np
import pytest
from support.runs import data_of, flip, state_at, steps_in, train, warnings_in

import surefoot
from surefoot.codec import bundle, crc, protos, table

tf = pytest.importorskip("tensorflow")
pytestmark = pytest.mark.portable

NUMERIC = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]


def arrays():
    found = {name: np.arange(6).reshape(2, 3).astype(name) for name in NUMERIC}
    return found | {"scalar": np.array(1.5), "empty": np.zeros((0, 3), "f4"), "模型": np.ones(1)}


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    for name, array in expected.items():
        assert np.asarray(found[name]).dtype == array.dtype, name
        np.testing.assert_array_equal(found[name], array)


def stock_save(prefix, tensors, specs=None):
    names, specs = list(tensors), specs or [""] * len(tensors)
    values = [
        tf.constant(value) if isinstance(value, np.ndarray) else value for value in tensors.values()
    ]
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=names, shape_and_slices=specs, tensors=values
    )


def manager_saves(folder, steps):
    weights = tf.Variable(0.0)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(w=weights), str(folder), 9)
    for step in steps:
        weights.assign(step)
        manager.save(step)


def stock_weight(path):
    return float(surefoot.load(path)["w/.ATTRIBUTES/VARIABLE_VALUE"])


def test_tensorflow_reads_ours(tmp_path):
    state = arrays() | {
        "complex64": np.array([1 + 2j], "c8"),
        "complex128": np.array([1 + 2j]),
        "strings": np.array([b"ab", b"", b"\0" * 200], object),
    }
    state |= {f"many{'.x' * 60}{n}": np.full(2, n) for n in range(3000)}  # several index blocks
    state |= {f"tied.{name}": state[name] for name in ("complex64", "complex128")}
    with surefoot.Run(tmp_path) as run:
        saved = run.save(3500, state | {"bf": np.array([1.5], ml_dtypes.bfloat16)}).result()
    assert os.path.normpath(tf.train.latest_checkpoint(str(tmp_path))) == saved.path
    reader = tf.train.load_checkpoint(str(tmp_path))
    assert len(reader.get_variable_to_shape_map()) == len(state) + 1
    assert_same({name: reader.get_tensor(name) for name in state}, state)
    assert reader.get_variable_to_dtype_map()["bf"] == tf.bfloat16
    assert float(reader.get_tensor("bf")[0]) == 1.5


def test_safetensors_reads_ours(tmp_path):
    import safetensors.numpy

    unknown = {"complex128": np.array([1 + 2j]), "strings": np.array([b"ab", b""], object)}
    with surefoot.Run(tmp_path) as run:
        saved = run.save(1, arrays() | unknown).result()
    loaded = safetensors.numpy.load_file(data_of(saved))
    assert loaded.pop("complex128").tobytes() == unknown["complex128"].tobytes()
    assert loaded.pop("strings").tobytes().endswith(b"ab")
    assert_same(loaded, arrays())


def test_a_stock_manager_leaves_ours_alone(tmp_path):
    (saved,) = train(tmp_path, [7])
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(), str(tmp_path), max_to_keep=1)
    manager.save()
    manager.save()
    saved.verify()
    assert steps_in(tmp_path) == [2, 7]


def test_reads_every_type(tmp_path):
    tensors = arrays() | {
        "a_odd": np.ones(3, "i1"),  # Leaves what follows unaligned.
        "complex": np.array([1 + 2j]),
        "strings": np.array([[b"ab", b""], [b"\xff" * 300, b"\0"]], object),
        "no_strings": np.zeros(0, object),
    }
    tensors |= {f"many{'/x' * 10}/{n}{'y' * 100}": np.full(2, n) for n in range(3000)}
    special = {"bf": tf.constant([1.5], tf.bfloat16), "q": tf.constant([-3], tf.qint8)}
    stock_save(tmp_path / "c", tensors | special | {"no_strings": tf.constant([], tf.string)})
    tensors |= {"bf": np.array([1.5], ml_dtypes.bfloat16), "q": np.array([-3], "i1")}
    assert_same(surefoot.load(tmp_path / "c"), tensors)
    flip(tmp_path / "c.index", 300_000)  # TensorFlow would silently list fewer tensors.
    with pytest.raises(surefoot.DamagedError):
        surefoot.load(tmp_path / "c")


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint64", "string"])
def test_reads_slices_over_several_shards(tmp_path, dtype):
    whole = np.arange(600).reshape(200, 3)
    whole = whole.astype("S").astype(object) if dtype == "string" else whole.astype(dtype)
    parts = {"0,70:-": whole[:70], "70,130:0,1": whole[70:, :1], "70,130:1,2": whole[70:, 1:]}
    for number, (spec, part) in enumerate(parts.items()):
        stock_save(tmp_path / "parts" / str(number), {"w": part}, [f"200 3 {spec}"])
    with pytest.raises(surefoot.DamagedError, match="leave part of it out"):
        surefoot.load(tmp_path / "parts" / "0")
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=[str(tmp_path / "parts" / str(n)) for n in range(3)],
        destination_prefix=str(tmp_path / "c"),
    )
    assert_same(surefoot.load(tmp_path / "c.data-00002-of-00003"), {"w": whole})


def test_a_variant_is_listed_and_verified_and_stops_nothing(tmp_path):
    iterator = iter(tf.data.Dataset.range(10))
    next(iterator)
    path = tf.train.Checkpoint(data=iterator, w=tf.Variable(3.0)).write(str(tmp_path / "c"))
    (checkpoint,) = surefoot.checkpoints(path)
    (name,) = [name for name, info in checkpoint.tensors.items() if info.dtype == "variant"]
    checkpoint.verify()
    assert stock_weight(path) == 3
    data = data_of(checkpoint)
    flip(data, data.read_bytes().index(checkpoint.read(name)[0]) + 5)
    with pytest.raises(surefoot.DamagedError, match="data/"):
        checkpoint.verify()


def test_reads_the_other_byte_order_as_tensorflow_does(tmp_path):
    expected = {"f": np.array([1.5, -2], "f4"), "c": np.array([1 + 2j]), "i": np.array([258], "i2")}
    data, pieces = b"", {}
    for name, array in expected.items():
        raw = array.astype(array.dtype.newbyteorder(">")).tobytes()
        place = (0, len(data), len(raw), crc.masked_crc(raw))
        pieces[name] = [bundle.Piece(*place, array.dtype.name, array.shape, name)]
        data += raw
    lengths = (2).to_bytes(4, "big")
    rest = crc.masked_crc(lengths).to_bytes(4, "big") + b"ab"
    pieces["s"] = [
        bundle.Piece(0, len(data), 7, crc.masked_crc(lengths + rest), "string", (1,), "s")
    ]
    expected["s"] = np.array([b"ab"], object)
    items = dict(bundle.index_items(bundle.Contents(1, {}, pieces)))
    items[b""] = protos.checkpoint.Header(num_shards=1, endianness=1).SerializeToString()
    (tmp_path / "c.index").write_bytes(table.build(items.items(), {}))
    (tmp_path / "c.data-00000-of-00001").write_bytes(data + b"\2" + rest)
    reader = tf.train.load_checkpoint(str(tmp_path / "c"))
    assert_same({name: reader.get_tensor(name) for name in expected}, expected)
    assert_same(surefoot.load(tmp_path / "c"), expected)


def test_reads_v1_with_shards_and_slices(tmp_path):
    kinds = ["bool", "int8", "int16", "int32", "int64", "uint8", "float16", "float64", "complex64"]
    tensors = {kind: np.array([-1, 0, 100]).astype(kind) for kind in kinds}
    tensors["s"] = np.array([b"ab", b""], object)
    whole = np.arange(12, dtype="f4").reshape(4, 3)
    for shard, (own, spec) in enumerate([(tensors, "0,1:-"), ({}, "1,3:-")]):
        tf.raw_ops.SaveSlices(
            filename=str(tmp_path / f"model-7-0000{shard}-of-00002"),
            tensor_names=[*own, "w"],
            shapes_and_slices=[""] * len(own) + [f"4 3 {spec}"],
            data=[*map(tf.constant, own.values()), whole[1:] if shard else whole[:1]],
        )
    for name in ("", "model-7", "model-7-00001-of-00002", "model-7-?????-of-00002"):
        assert_same(surefoot.load(tmp_path / name), tensors | {"w": whole})
    assert steps_in(tmp_path) == [7]
    (tmp_path / "model-7-00001-of-00002").unlink()
    with pytest.raises(surefoot.DamagedError, match="missing"):
        surefoot.load(tmp_path / "model-7")


def test_reads_a_saved_model(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(4.0)
    tf.saved_model.save(module, str(tmp_path))
    assert stock_weight(tmp_path) == stock_weight(tmp_path / "saved_model.pb") == 4


def test_tensorflows_own_order_first_can_be_resumed_and_are_never_pruned(tmp_path, caplog):
    for step in (9, 10):
        stock_save(tmp_path / f"model.ckpt-{step}", {"w": state_at(step)["w"]})
    with surefoot.Run(tmp_path, keep=1) as run:
        state, step = run.resume({"w": state_at(0)["w"]})
        assert (step, state["w"][0]) == (10, 10)
        for step in (1, 2):
            run.save(step, state_at(step))
    assert (steps_in(tmp_path), warnings_in(caplog)) == ([9, 10, 2], [])


@pytest.mark.parametrize(
    ("content", "step"),
    [
        (b'model_checkpoint_path: "/home/someone/run/ckpt-2"', 2),
        (rb'model_checkpoint_path: "C:\Users\me\new\ckpt-2"', 2),
        ('model_checkpoint_path: "D:\\\\run\\\\ckpt-2"\r\n'.encode("utf-16"), 2),
        (b'\xef\xbb\xbfmodel_checkpoint_path: "./ckpt-2"\r\n', 2),
        (b'model_checkpoint_path: "ckpt-11"', 10),
        (b"", 10),
        (None, 10),
    ],
)
def test_state_files_as_people_leave_them(tmp_path, content, step):
    manager_saves(tmp_path, [1, 2, 10])
    (tmp_path / "checkpoint").unlink()
    if content is not None:
        (tmp_path / "checkpoint").write_bytes(content)
        assert stock_weight(tmp_path / "checkpoint") == step
    assert stock_weight(tmp_path) == step


def test_a_copied_run_reads_its_own_files_and_a_pointer_is_followed(tmp_path):
    manager_saves(tmp_path / "original", [1])
    pointer = f'model_checkpoint_path: "{(tmp_path / "original" / "ckpt-1").as_posix()}"'
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    (tmp_path / "empty").mkdir()
    for folder, meant in [("copy", "copy"), ("empty", "original")]:
        (tmp_path / folder / "checkpoint").write_text(pointer)
        (found,) = surefoot.checkpoints(tmp_path / folder)
        assert found.path == str(tmp_path / meant / "ckpt-1")


def test_falls_back_past_a_damaged_stock_checkpoint(tmp_path, caplog):
    manager_saves(tmp_path, [1, 2])
    flip(tmp_path / "ckpt-2.data-00000-of-00001", 1)
    assert stock_weight(tmp_path) == 1
    assert "Falling back to step 1" in caplog.text
