"""`cp` and `export`."""

import errno
import os
import sys

import ml_dtypes
import numpy as np
import pytest
from support import failpoints
from support.commands import contents, stock_run, write_stock
from support.runs import data_of, flip, litter, resumed_step, state_at, steps_in, train

import surefoot

pytestmark = pytest.mark.portable


def test_a_run_arrives_whole_with_its_reports_and_other_files(tmp_path, command):
    run, copy = tmp_path / "run", tmp_path / "far" / "copy"
    train(run, [1, 2])[0].report({"acc": 0.5})
    stock_run(run / "best", [7])
    (run / "log.txt").write_bytes(b"one\n")
    command("cp", run, copy)
    assert contents(copy) == contents(run)
    assert surefoot.checkpoints(copy)[0].metrics == {"acc": 0.5}

    train(run, [3])
    (run / "log.txt").write_bytes(b"one\ntwo\n")
    again = command("cp", run, copy, "--json").json
    assert (len(again["copied"]), len(again["present"]), again["other_files"]) == (1, 3, 1)
    assert contents(copy) == contents(run)


def test_one_checkpoint(tmp_path, command):
    command("cp", train(tmp_path / "run", [1, 2])[0].path, tmp_path / "run" / "kept")
    assert resumed_step(tmp_path / "run" / "kept") == 1
    stock_run(tmp_path / "stock", [1, 2, 3])
    for step, latest in ((2, 2), (1, 2), (3, 3)):
        command("cp", tmp_path / "stock" / f"ckpt-{step}.index", tmp_path / "copy")
        assert surefoot.load(tmp_path / "copy")["w"][0] == latest


def test_a_copy_does_not_lead_back_to_the_original(tmp_path, command):
    run = stock_run(tmp_path / "run", [1])
    (run / "checkpoint").write_text(f'model_checkpoint_path: "{run.as_posix()}/ckpt-1"')
    command("cp", run, tmp_path / "copy")
    assert 'model_checkpoint_path: "ckpt-1"' in (tmp_path / "copy" / "checkpoint").read_text()


@pytest.mark.parametrize("clash", ["ckpt-2.index", "ckpt-2.data-00000-of-00001", "log.txt"])
def test_different_data_is_never_overwritten(tmp_path, command, clash):
    (stock_run(tmp_path / "run", [1, 2]) / "log.txt").write_text("the source's own log")
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy" / clash).write_text("mine")
    outcome = command("cp", tmp_path / "run", tmp_path / "copy", status=1)
    assert f"{clash}' exists with other contents" in outcome.out + outcome.err
    assert (tmp_path / "copy" / clash).read_text() == "mine"


def test_a_name_in_another_case_is_not_overwritten(tmp_path, command):
    (stock_run(tmp_path / "run", [1]) / "w.npz").write_text("the source's own")
    (tmp_path / "copy").mkdir()
    (mine := tmp_path / "copy" / "W.npz").write_text("mine")
    if not (alias := mine.with_name("w.npz")).exists():
        pytest.skip("this disk tells the cases apart")
    command("export", tmp_path / "run", alias, status=1)
    command("cp", tmp_path / "run", tmp_path / "copy", status=1)
    assert mine.read_text() == "mine"


def test_two_runs_are_not_mixed(tmp_path, command):
    last = train(tmp_path / "a", [1, 2, 3])[-1]
    train(tmp_path / "b", [100])
    stock_run(tmp_path / "stock", [5])
    before = contents(tmp_path)
    for source, target in ((tmp_path / "a", "b"), (last.path, "b"), (last.path, "stock")):
        assert "another run" in command("cp", source, tmp_path / target, status=1).err
    assert contents(tmp_path) == before


def test_what_is_left_out_is_named(tmp_path, command):
    train(run := tmp_path / "run", [1])
    write_stock(run / "ckpt-2_temp" / "part-00000-of-00001", {"w": np.ones(1)})
    (run / "ckpt.0002.aaaaaa-2.pending").touch()
    stock_run(run / "step_7", [7])
    expected = ["ckpt-2_temp", "ckpt.0002.aaaaaa-2"]
    if sys.platform != "win32":
        (run / "best").symlink_to("step_7")
        (run / "up").symlink_to("..")
        expected += ["best", "up"]
    left_out = command("cp", run, tmp_path / "copy", "--json").json["left_out"]
    assert sorted(left_out) == sorted(str(run / name) for name in expected)
    assert steps_in(tmp_path / "copy" / "step_7") == [7]


def test_a_copy_names_the_save_that_the_state_file_missed(tmp_path, command):
    stock_run(tmp_path / "run", [1, 2, 3])
    for path in stock_run(tmp_path / "run", [1, 2]).iterdir():
        os.utime(path, (1e9, 1e9 + 60 * ("-3" in path.name)))
    command("cp", tmp_path / "run", tmp_path / "copy")
    assert surefoot.load(tmp_path / "copy")["w"][0] == 3


def test_a_live_run_does_not_prune_what_is_yet_to_be_copied(tmp_path, command, monkeypatch):
    with surefoot.Run(tmp_path / "run", keep=2, background=False) as run:
        steps = iter(range(1, 100))

        def save_twice():
            for step in (next(steps), next(steps)):
                run.save(step, state_at(step))

        save_twice()
        failpoints.before("copy a file", lambda *_: save_twice(), monkeypatch)
        command("cp", tmp_path / "run", tmp_path / "copy")
    assert (steps_in(tmp_path / "copy"), litter(tmp_path / "copy")) == ([1, 2], [])
    assert len(steps_in(tmp_path / "run")) == 2


def test_a_backup_restores_a_damaged_file_once_that_is_moved_away(tmp_path, command):
    [checkpoint] = train(run := tmp_path / "run", [1])
    command("cp", run, tmp_path / "backup")
    flip(data_of(checkpoint), -1)
    assert "move that file away" in command("cp", tmp_path / "backup", run, status=1).out
    data_of(checkpoint).unlink()
    command("cp", tmp_path / "backup", run)
    with open(f"{checkpoint.path}.pending", "w"):  # as a kill just after the index leaves
        pass
    command("cp", tmp_path / "backup", run)
    assert contents(run) == {".surefoot": None} | contents(tmp_path / "backup")


def test_a_folder_is_not_copied_into_itself(tmp_path, command):
    train(tmp_path, [1])
    for target in (tmp_path, tmp_path / "inner"):
        assert "into itself" in command("cp", tmp_path, target, status=1).err


def test_damage_is_blamed_on_the_side_that_has_it(tmp_path, command, monkeypatch):
    second = train(tmp_path / "run", [1, 2, 3])[1]
    flip(data_of(second), -1)
    out = command("cp", tmp_path / "run", tmp_path / "a", status=1).out
    assert f"{data_of(second)}' is damaged" in out
    assert (steps_in(tmp_path / "a"), litter(tmp_path / "a")) == ([1, 3], [])

    def spoiling(copy, source, name, size, target, new_name):
        crc = copy(source, name, size, target, new_name)
        if name.endswith(spoilt):
            flip(tmp_path / "b" / new_name, -1)
        return crc

    failpoints.intercept("copy a file", spoiling, monkeypatch)
    for spoilt in ("-of-00001", ".index"):  # noqa: B007
        assert (
            "reads back differently"
            in command("cp", tmp_path / "run", tmp_path / "b", status=1).err
        )
        assert steps_in(tmp_path / "b") == []


def test_an_interrupted_copy_shows_no_damage_and_resumes(tmp_path, command, monkeypatch):
    run = tmp_path / "run"
    train(run, [1, 2])[1].report({"acc": 1})
    left = [0]

    def failing(path, size):
        left[0] -= (is_copy := str(copy) in path)
        if is_copy and left[0] == -1:
            raise OSError(errno.ENOSPC, "No space left on device")

    failpoints.before("open to write", failing, monkeypatch)
    for allowed in range(2, 11):
        copy, left[0] = tmp_path / str(allowed), allowed
        assert "No space left" in command("cp", run, copy, status=1).err
        for checkpoint in surefoot.checkpoints(copy):
            checkpoint.verify()
        command("cp", run, copy)
        assert contents(copy) == contents(run)


ARRAYS = {
    "f": np.arange(6, dtype=np.float32).reshape(2, 3),
    "scalar": np.array(3),
    "empty": np.zeros((0, 2)),
    "flag": np.array([True, False, True]),
}


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_export_is_read_by_the_formats_own_library(tmp_path, command, suffix):
    from safetensors.numpy import load_file

    with surefoot.Run(tmp_path) as run:
        run.save(1, {"model": ARRAYS | {"words": np.array(["a"])}, "other": np.ones(1)})
    out = tmp_path / f"out{suffix}"
    assert "Left out" in command("export", tmp_path, out, "--only", "model").out
    if suffix == ".npz":
        with np.load(out) as archive:
            loaded = dict(archive)
    else:
        loaded = load_file(str(out))
    np.testing.assert_equal(loaded, ARRAYS)
    assert all(loaded[name].dtype == array.dtype for name, array in ARRAYS.items())
    assert "exists" in command("export", tmp_path, out, status=1).err
    wrong = command("export", tmp_path, tmp_path / f"x{suffix}", "--only", "modle", status=1)
    assert "It has 'model', 'other'" in wrong.err
    command("export", tmp_path, tmp_path / "out.pt", status=2)


def test_any_name_can_be_exported(tmp_path, command):
    from safetensors.numpy import load_file

    write_stock(tmp_path / "ckpt", {"__metadata__": np.ones(1), "a\0b": np.zeros(1)})
    (staged := tmp_path / ".w.npz.0123abcd.surefoot-new").write_bytes(b"of a killed export")
    assert staged.name in command("doctor", tmp_path, status=1).out  # It has no state file.
    for name in ("w.safetensors", "w.npz"):
        command("export", tmp_path / "ckpt", tmp_path / name)
    with np.load(tmp_path / "w.npz") as archive:
        assert set(archive) == {"__metadata__~", r"a\x00b"} or sys.platform == "win32"
    assert set(load_file(str(tmp_path / "w.safetensors"))) == {"__metadata__~", r"a\x00b"}
    assert not staged.exists()


@pytest.mark.parametrize("saver", ["TensorFlow", "Surefoot"])
def test_a_subtree_of_an_object_graph_has_its_own_variables(tmp_path, command, saver):
    import tensorflow as tf

    model = tf.Module()
    model.head = tf.Module()
    model.head.w = tf.Variable([1.0, 2.0])
    optimizer = tf.compat.v1.train.MomentumOptimizer(0.0, 0.9)
    optimizer.apply_gradients([(tf.constant([3.0, 4.0]), model.head.w)])
    # The shortest path to the weight is not the model's, as with a Keras 3 optimizer.
    state = {"model": model, "optimizer": optimizer, "watched": model.head.w}
    if saver == "TensorFlow":
        tf.train.Checkpoint(**state).write(str(tmp_path / "ckpt"))
    else:
        with surefoot.Run(tmp_path) as run:
            run.save(1, state)
    for root, expected in (
        ("model", {"head/w": [1, 2]}),
        ("optimizer", {"momentum/watched": [3, 4]}),
        ("watched", {"watched": [1, 2]}),
    ):
        command("export", tmp_path, tmp_path / f"{root}.npz", "--only", root)
        with np.load(tmp_path / f"{root}.npz") as archive:
            assert {key: archive[key].tolist() for key in archive} == expected
    assert ".ATTRIBUTES" not in command("show", tmp_path).out


def test_bfloat16_is_widened_for_numpy(tmp_path, command):
    write_stock(tmp_path / "ckpt", {"w": np.array([1.5, -3], ml_dtypes.bfloat16)})
    assert "Converted to float32" in command("export", tmp_path, tmp_path / "w.npz").out
    with np.load(tmp_path / "w.npz") as archive:
        assert archive["w"].tolist() == [1.5, -3]


def test_damage_is_never_exported(tmp_path, command):
    second = train(tmp_path / "run", [1, 2])[1]
    flip(data_of(second), -1)
    before = contents(tmp_path)
    assert "checksum" in command("export", second.path, tmp_path / "w.npz", status=1).err
    assert contents(tmp_path) == before
    assert (
        command("export", tmp_path / "run", tmp_path / "w.npz", "--json").json["source"][-1] == "1"
    )


def test_a_copy_never_names_a_damaged_checkpoint_as_the_latest(tmp_path, command):
    good, _ = train(tmp_path / "run", [1, 2])
    command("cp", tmp_path / "run", copy := tmp_path / "copy")
    flip(data_of(surefoot.checkpoints(copy)[-1]), 3)
    command("repair", copy)
    mended = (copy / "checkpoint").read_text()
    assert os.path.basename(good.path) in mended
    command("cp", tmp_path / "run", copy, status=1)
    assert (copy / "checkpoint").read_text() == mended
