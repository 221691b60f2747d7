"""What a release stored must open in every later one. Never regenerate these fixtures.

The folders in tests/fixtures were written by Surefoot 0.1.0. These were made from commit 3f3e46b,
with relative paths and the host name `trainer`, and the expected values are what that code gives:

format-1-run
    One process saved steps 100 to 500 under `KEEP`, and reported an accuracy after each commit but
    the last. A byte of step 500 was flipped. A second process resumed past it, saved 600, reported
    that step's accuracy twice, saved 700, and was killed as it opened the index of step 800.
format-1-cursor
    Steps 1 to 4. The watcher "accuracy" finished two of them, and left its loop during the third.
format-1-records
    The two readers of `readers()` were saved in mid-epoch. `order.json` has what each gave before
    the save, and what it went on to give.
format-2-trainable
    A later release saved a `Trainable` with a frozen `base`, and a `head` that is tied to `tied`.
format-1-staged-file, format-1-staged-set, format-1-staged-on-windows
    A script under `surefoot run` saved four ones, then four twos under the same name while the old
    file was held, and ended. They used `torch.save`, `tf.train.Checkpoint.write` and Keras 2.10's
    `save_weights`. The first two met a simulated SMB mount's refusal on Linux, and the third a file
    that was really open, on Windows Python.
"""

import collections
import json
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.runs import assert_state_at, state_at, steps_in

import surefoot

pytestmark = pytest.mark.portable

FIXTURES = Path(__file__).parent.parent / "fixtures"
KEEP = surefoot.Keep(last=2, best=1, metric="accuracy", mode="max")


def copy_of(name, tmp_path):
    """Git keeps no file times, so this dates the files from yesterday, and a stage's the latest."""
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    yesterday = time.time() - 24 * 3600
    for path in folder.rglob("*"):
        moment = yesterday + 60 * path.relative_to(folder).parts[0].startswith(".surefoot-")
        os.utime(path, (moment, moment))
    return folder


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def command(*arguments, status=0):
    words = [sys.executable, "-m", "surefoot", *map(str, arguments)]
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def report(*arguments, status=0):
    return json.loads(command(*arguments, "--json", status=status))


def version_1_state():
    return {
        "model": collections.OrderedDict(
            w=np.arange(6, dtype="f4").reshape(2, 3), half=np.array([1.5], ml_dtypes.bfloat16)
        ),
        "moments": {0: np.array(2.5), (1, "a"): np.array([True, False])},
        "words": np.array(["é", "模型"]),
        "plain": [None, True, 2**100, -math.inf, 1 + 2j, "text", b"\xff", (1, 2), np.int8(3)],
        "counts": collections.Counter(a=2),
    }


def test_version_1_from_two_workers():
    (checkpoint,) = surefoot.checkpoints(FIXTURES / "format-1-workers")
    checkpoint.verify()
    expected = {"w": np.arange(12.0).reshape(3, 4), "own": [{"at": np.array([n])} for n in (5, 6)]}
    np.testing.assert_equal(checkpoint.load(), expected)


def test_version_1(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "run")
    (checkpoint,) = surefoot.checkpoints(folder)
    checkpoint.verify()
    assert (checkpoint.step, checkpoint.metrics) == (3500, {"loss": 0.25, "worst": math.inf})
    assert repr(checkpoint.load()) == repr(version_1_state())
    with surefoot.Run(folder, keep=1) as run:
        state, step = run.resume(version_1_state())
        run.save(step + 1, state)
    assert steps_in(folder) == [3501]


def test_a_run_folder_is_read_with_its_reported_metrics(tmp_path):
    folder = copy_of("format-1-run", tmp_path)
    found = {checkpoint.step: checkpoint for checkpoint in surefoot.checkpoints(folder)}
    assert {step: checkpoint.metrics for step, checkpoint in found.items()} == {
        200: {"loss": 0.5, "accuracy": 0.875},
        500: {"loss": 0.2},
        600: {"loss": 0.125, "accuracy": 0.75},
        700: {"loss": 0.0625},
    }
    with pytest.raises(surefoot.DamagedError):
        found.pop(500).verify()
    for step, checkpoint in found.items():
        assert_state_at(checkpoint.load(), step)
    assert_state_at(surefoot.load(folder), 700)


def test_the_commands_read_a_run_folder(tmp_path):
    folder = copy_of("format-1-run", tmp_path)
    assert {row["step"]: row["kept"] for row in report("ls", folder, status=1)["checkpoints"]} == {
        200: ["best"],
        500: ["damaged"],
        600: ["last"],
        700: ["latest", "waiting"],
        800: ["unfinished"],
    }
    results = report("verify", folder, status=1)["results"]
    assert [result["status"] for result in results] == ["ok", "damaged", "ok", "ok", "unfinished"]
    assert report("show", folder)["step"] == 700
    assert files_in(folder) == files_in(FIXTURES / "format-1-run")


def test_a_run_is_resumed_continued_and_pruned(tmp_path):
    folder = copy_of("format-1-run", tmp_path)
    with surefoot.Run(folder, keep=KEEP) as run:
        state, step = run.resume(state_at(0))
        assert step == 700
        assert_state_at(state, 700)

        def save(step, accuracy):
            run.save(step, state_at(step), metrics={"accuracy": accuracy})
            run.wait()
            return steps_in(folder)

        # Step 200 is the best, 500 is kept for inspection, and 700 still waits for its score.
        assert save(750, 0.5) == [200, 500, 700, 750]
        assert not list(folder.glob("*-800.*"))
        assert save(850, 0.5) == [200, 500, 700, 750, 850]
        run.resumed.report({"accuracy": 0.5})
        assert save(950, 0.5) == [200, 500, 850, 950]
        assert save(1050, 1.0) == [500, 950, 1050]
    assert_state_at(surefoot.load(folder), 1050)
    assert len(list(folder.glob("ckpt.*"))) == 6
    assert not list(folder.glob(".surefoot/metrics.*"))


def test_a_named_watcher_goes_on_from_its_cursor(tmp_path):
    folder = copy_of("format-1-cursor", tmp_path)

    def watched(name):
        return [each.step for each in surefoot.watch(folder, every=True, name=name, timeout=0)]

    assert [row["step"] for row in report("ls", folder)["checkpoints"]] == [1, 2, 3, 4]
    assert watched("another") == [1, 2, 3, 4]
    assert watched("accuracy") == [3, 4]
    assert watched("accuracy") == []


def readers(data):
    def reader(**options):
        return surefoot.read_examples(data, {"n": "int64"}, shuffle=16, seed=7, **options)

    return {"single": reader(epochs=2), "batched": reader(epochs=3, batch_size=4, worker=(1, 2))}


def test_record_readers_go_on_from_their_positions(tmp_path):
    folder = copy_of("format-1-records", tmp_path)
    order = json.loads((folder / "order.json").read_text())
    with surefoot.Run(folder / "run") as run:
        resumed, step = run.resume(readers(folder / "data"))
    assert step == 21
    for name, fresh in readers(folder / "data").items():
        assert [each["n"].tolist() for each in resumed[name]] == order[name]["after"]
        assert [each["n"].tolist() for each in fresh] == order[name]["before"] + order[name][
            "after"
        ]
    results = report("verify", folder)["results"]
    assert sorted(result["kind"] for result in results) == ["checkpoint", *["records"] * 3]


def test_a_record_files_count_shows_a_cut_between_records(tmp_path):
    file = copy_of("format-1-records", tmp_path) / "data" / "train-00000"
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) // 2])  # Its twenty records are all of one length.
    with pytest.raises(surefoot.DamagedError):
        list(surefoot.read_records(file))


# Each script prints the four values that it loads from the folder that it is given.
LOADERS = {
    "format-1-staged-file": """
import sys, torch
print(torch.load(sys.argv[1] + "/last.pt")["w"].tolist())
""",
    "format-1-staged-set": """
import sys, tensorflow as tf
checkpoint = tf.train.Checkpoint(w=tf.Variable([0.0] * 4))
checkpoint.read(sys.argv[1] + "/model").assert_consumed()
print(checkpoint.w.numpy().tolist())
""",
    "format-1-staged-on-windows": """
import sys, keras
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(4, use_bias=False)])
model.load_weights(sys.argv[1] + "/weights.h5")
print(model.get_weights()[0][0].tolist())
""",
}


def old_and_new_files(folder):
    (stage,) = folder.glob(".surefoot-*")
    new = {name: data for name, data in files_in(stage).items() if not name.startswith(".")}
    old = {name: (folder / name).read_bytes() for name in new}
    assert all(old[name] != new[name] for name in new)
    return old, new


@pytest.mark.parametrize("name", LOADERS)
def test_repair_puts_a_waiting_save_in_place(tmp_path, name):
    folder = copy_of(name, tmp_path)
    old, new = old_and_new_files(folder)
    command("repair", folder)
    assert {file: (folder / file).read_bytes() for file in new} == new
    (replaced,) = folder.glob(".surefoot-aside/kept-1/*")
    kept = files_in(replaced if replaced.is_dir() else replaced.parent)
    assert kept == old
    assert [path.name for path in folder.glob(".surefoot-*")] == [".surefoot-aside"]


@pytest.mark.parametrize("name", LOADERS)
def test_the_next_protected_load_puts_a_waiting_save_in_place(tmp_path, name):
    if "torch" in LOADERS[name] and sys.platform == "win32":
        pytest.skip("PyTorch is not installed on Windows")
    folder = copy_of(name, tmp_path)
    old, new = old_and_new_files(folder)
    (script := tmp_path / "load.py").write_text(LOADERS[name])
    assert command("run", script, folder).strip() == "[2.0, 2.0, 2.0, 2.0]"
    # That release's journal cannot prove that the files in place are the ones it was to replace.
    kept = {f".surefoot-aside/earlier/{name}": data for name, data in old.items()}
    assert files_in(folder) == new | kept


def test_a_frozen_base_is_known_by_its_digest_and_tied_weights_by_each_name(tmp_path):
    folder = copy_of("format-2-trainable", tmp_path)
    target = {name: np.zeros((2, 3), np.float32) for name in ("head", "tied")}
    with pytest.raises(surefoot.MismatchError, match="base"):
        surefoot.load(folder, {"model": {"base": np.ones(4, np.float32), **target}})
    surefoot.load(folder, {"model": {"base": np.arange(4, dtype=np.float32), **target}})
    np.testing.assert_equal(target, dict.fromkeys(target, np.arange(6).reshape(2, 3)))
