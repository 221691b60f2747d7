"""safetensors files and sharded weights, as the real library writes them."""

import json
import os
import subprocess
import sys

import hypothesis
import hypothesis.extra.numpy as arrays
import hypothesis.strategies as st
import numpy as np
import pytest
import safetensors.numpy
from support.runs import warnings_in

import surefoot

pytestmark = pytest.mark.portable

TYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
ARRAYS = arrays.arrays(st.sampled_from(TYPES), arrays.array_shapes(min_dims=0, min_side=0))
NAMES = st.text(max_size=8).filter(lambda name: name != "__metadata__")
INDEX = "model.safetensors.index.json"


def save(path, tensors, **metadata):
    path.write_bytes(safetensors.numpy.save(tensors, metadata or None))
    return path


def by_hand(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


@hypothesis.settings(derandomize=True, max_examples=60)
@hypothesis.given(st.dictionaries(NAMES, ARRAYS, max_size=4))
def test_random_states_come_back_as_the_library_gives_them(tmp_path_factory, tensors):
    path = save(tmp_path_factory.getbasetemp() / "random.safetensors", tensors)
    loaded, expected = surefoot.load(path), safetensors.numpy.load(path.read_bytes())
    assert loaded.keys() == expected.keys()
    for name, array in expected.items():
        assert (loaded[name].dtype, loaded[name].shape) == (array.dtype, array.shape)
        assert loaded[name].tobytes() == array.tobytes() and loaded[name].flags.writeable


@pytest.mark.parametrize("length", [0x80, 0x280, 0x4B50])
@pytest.mark.parametrize("name", ["x.safetensors", "x.pt", "x.bin", "x"])
def test_a_header_whose_length_reads_like_a_pickle_or_a_zip(tmp_path, name, length):
    header = b'{"w":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}'.ljust(length)
    assert surefoot.load(by_hand(tmp_path / name, header, b"\1\2"))["w"].tolist() == [1, 2]


def test_the_step_is_taken_from_the_metadata_before_the_name(tmp_path):
    save(tmp_path / "a-3.safetensors", {"w": np.ones(1)}, step="700")
    save(tmp_path / "step-4.safetensors", {"w": np.ones(1)}, step="many")
    assert [each.step for each in surefoot.checkpoints(tmp_path)] == [4, 700]


def test_every_cut_is_caught(tmp_path):
    path = save(tmp_path / "x.safetensors", {"w": np.arange(1, 5, dtype="f4")})
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(surefoot.DamagedError, match=r"x\.safetensors"):
            surefoot.load(path)


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [1 << 40], "data_offsets": [0, 4 << 40]},
        {"dtype": "F32", "shape": [1 << 40], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [0, 1 << 62, 1 << 62], "data_offsets": [0, 0]},
        {"dtype": "F32", "shape": [-1, -1], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [1] * 100, "data_offsets": [0, 4]},
        {"dtype": "U8", "shape": [2], "data_offsets": [2, 4]},
        {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]},
        {"dtype": ["U8"], "shape": [4], "data_offsets": [0, 4]},
        None,
    ],
)
def test_a_header_that_does_not_fit_its_file_is_refused(tmp_path, entry):
    with pytest.raises(surefoot.DamagedError):
        surefoot.load(by_hand(tmp_path / "x.safetensors", {"w": entry}, b"1234"))


def test_a_type_that_numpy_lacks_is_given_as_bytes_with_a_warning(tmp_path, caplog):
    header = {"w": {"dtype": "F4", "shape": [4], "data_offsets": [0, 2]}}
    assert surefoot.load(by_hand(tmp_path / "x.safetensors", header, b"\1\2"))["w"].size == 2
    assert "'F4'" in warnings_in(caplog)[0]


def test_no_framework_is_imported(tmp_path):
    path = save(tmp_path / "x.safetensors", {"w": np.ones(2)}, format="pt")
    code = "import sys, surefoot; surefoot.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, path], text=True).split()
    assert {"torch", "safetensors", "tensorflow", "jax"}.isdisjoint(modules)


@pytest.fixture
def sharded(tmp_path):
    files = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate("ab", 1)}
    for name, file in files.items():
        save(tmp_path / file, {name: np.full(2, ord(name))})
    (tmp_path / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=2))
    return tmp_path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards_are_joined_however_their_index_was_saved(sharded, encoding):
    index = sharded / INDEX
    index.write_bytes(index.read_text().replace("\n", "\r\n").encode(encoding))
    np.testing.assert_equal(surefoot.load(index), {"a": [97, 97], "b": [98, 98]})


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 70)])
def test_a_shard_that_is_missing_or_cut_is_named(sharded, harm):
    harm(sharded / "model-00002-of-00002.safetensors")
    with pytest.raises(surefoot.DamagedError, match="00002-of-00002"):
        surefoot.load(sharded / INDEX)


def test_shards_without_their_index_are_not_taken_for_whole_checkpoints(sharded):
    (sharded / INDEX).unlink()
    assert surefoot.checkpoints(sharded) == []
    with pytest.raises(surefoot.SurefootError, match=r"index\.json.* missing"):
        surefoot.load(sharded)


@pytest.mark.parametrize("file", ["../x.safetensors", "/x", "C:x", "..", "", "a\0", INDEX, 3])
def test_an_index_leads_to_no_file_but_those_beside_it(sharded, file):
    (sharded / INDEX).write_text(json.dumps({"weight_map": {"a": file}}))
    with pytest.raises(surefoot.DamagedError, match=r"no file beside it|no map"):
        surefoot.load(sharded / INDEX)


@pytest.mark.parametrize("value", [b"[],", b'{"a":0},'])
def test_a_header_of_millions_of_values_is_refused_before_it_is_parsed(tmp_path, value):
    text = b'{"w":[' + value * 1_600_000 + b"0]}"
    (path := tmp_path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    with pytest.raises(surefoot.SurefootError, match="over 3,000,000 values") as caught:
        surefoot.load(path)
    assert not isinstance(caught.value, surefoot.DamagedError)
