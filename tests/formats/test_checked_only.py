"""How `.keras`, HDF5 and Orbax checkpoints are checked."""

import json
import os
import shutil
import zipfile

import h5py
import numpy as np
import pytest
from support import libraries
from support.libraries import assert_cuts_are_caught, checked, made_by, problem

import surefoot


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def plain_orbax_run(folder):
    return libraries.orbax_run(folder, use_ocdbt=False)


def zarr3_orbax_run(folder):
    return libraries.orbax_run(folder, use_ocdbt=False, use_zarr3=True)


@pytest.mark.parametrize(
    ("maker", "expected", "advice"),
    [
        (
            libraries.keras_run,
            {"model.keras": True, "model.weights.h5": False, "legacy.h5": False},
            "load_",
        ),
        (libraries.orbax_run, {"2": False, "4": False}, "restore"),
        (plain_orbax_run, {"2": False, "4": False}, "restore"),
        (zarr3_orbax_run, {"2": False, "4": False}, "restore"),
    ],
)
def test_real_checkpoints_verify_and_cutting_any_file_is_caught(tmp_path, maker, expected, advice):
    folder = made_by(maker, tmp_path / "out")
    assert {name: e.summary.checksummed for name, e in checked(folder).items()} == expected
    for name in expected:
        assert advice in checked(folder)[name].summary.resume and surefoot.load(folder / name)
    last = folder / name
    assert_cuts_are_caught(last if last.is_dir() else folder, but="commit_success.txt")


@pytest.mark.parametrize("user_block", [0, 512, 8192])
@pytest.mark.parametrize("version", ["earliest", "v108", "latest"])
def test_each_hdf5_superblock(tmp_path, version, user_block):
    (folder := tmp_path / "open").mkdir()
    path = tmp_path / "model.h5"
    with h5py.File(path, "w", libver=(version, "latest"), userblock_size=user_block) as file:
        file["w"] = np.ones(90_000)
        shutil.copy(path, folder)
    assert "has not closed it" in problem(folder)
    assert list(checked(tmp_path)) == ["model.h5"] and not problem(tmp_path)
    shutil.rmtree(folder)
    assert_cuts_are_caught(tmp_path)
    if version != "earliest":
        flip(path, user_block + 20)
        assert "fails its checksum" in problem(tmp_path)


def test_an_hdf5_file_with_a_block_put_in_front(tmp_path):
    with h5py.File(path := tmp_path / "model.hdf5", "w") as file:
        file["w"] = np.ones(9)
    path.write_bytes(b"#" * 1024 + path.read_bytes())
    h5py.File(path).close()
    assert list(checked(tmp_path)) == [path.name]
    assert_cuts_are_caught(tmp_path)


def test_a_keras_file_with_a_flipped_bit_or_no_weights(tmp_path):
    path = made_by(libraries.keras_run, tmp_path) / "model.keras"
    flip(path, path.stat().st_size - 1000)
    assert "fails its checksum" in problem(tmp_path)
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("config.json", "{}")
    assert "no member 'model.weights.h5'" in problem(tmp_path)


@pytest.mark.parametrize(
    ("maker", "patterns"),
    [
        (libraries.orbax_run, "4/state/manifest.ocdbt 4/state/_METADATA 4/state/d/* 4/notes/m*"),
        (plain_orbax_run, "4/state/w/*"),
        (zarr3_orbax_run, "4/state/w/c/*"),
    ],
)
def test_a_missing_file_is_caught(tmp_path, maker, patterns):
    made_by(maker, tmp_path)
    for pattern in patterns.split():
        paths = list(tmp_path.glob(pattern))
        assert paths
        for path in paths:
            path.rename(tmp_path / "aside")
            assert "incomplete" in problem(tmp_path), path
            (tmp_path / "aside").rename(path)


def test_an_orbax_save_that_was_never_finalised(tmp_path):
    made_by(libraries.orbax_run, tmp_path)
    folder = (tmp_path / "4").rename(tmp_path / "4.orbax-checkpoint-tmp-0")
    assert "never finalised" in problem(tmp_path)
    assert checked(tmp_path)[folder.name].about.step == 4
    folder = folder.rename(tmp_path / "4")
    (folder / "commit_success.txt").unlink()
    assert not problem(tmp_path)
    about = json.loads((folder / "_CHECKPOINT_METADATA").read_text())
    (folder / "_CHECKPOINT_METADATA").write_text(
        json.dumps(about | {"commit_timestamp_nsecs": None})
    )
    assert "never finalised" in problem(tmp_path)
    (folder / "_CHECKPOINT_METADATA").unlink()  # Older releases wrote none.
    assert list(checked(tmp_path)) == ["2", "4"] and not problem(tmp_path)


def test_a_deep_ocdbt_tree_is_followed_to_its_values(tmp_path):
    import tensorstore

    config = {"max_inline_value_bytes": 4, "max_decoded_node_bytes": 200}
    spec = {"driver": "ocdbt", "base": f"file://{tmp_path}/", "config": config}
    store = tensorstore.KvStore.open(spec).result()
    store["first"] = b"?" * 999
    [first] = (tmp_path / "d").iterdir()
    for number in range(40):
        store[f"w/{number}"] = b"x" * 9
    (tmp_path / "_METADATA").write_text("{}")
    assert tensorstore.ocdbt.dump(store.base).result()["versions"][-1]["root_height"]
    assert checked(tmp_path) and not problem(tmp_path)
    os.truncate(first, 998)
    assert "998 of 999 bytes" in problem(tmp_path)
    flip(tmp_path / "manifest.ocdbt", 30)
    assert "fails its checksum" in problem(tmp_path)
