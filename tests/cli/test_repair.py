"""`repair`, with stock TensorFlow as the judge."""

import errno
import os
import shutil

import numpy as np
import pytest
from support import failpoints
from support.commands import contents, stock_run, write_stock
from support.forgeries import state_file_naming
from support.places import named_as_latest
from support.runs import data_of, flip, python, train

import surefoot

pytestmark = pytest.mark.portable

CLEAN = 'model_checkpoint_path: "ckpt-2"\nall_model_checkpoint_paths: "ckpt-2"\n'
# Each names step 2, though step 3 is there too: a reader that merely gave up would take 3.
BROKEN = {
    "moved from Windows": CLEAN.replace('"ckpt', r'"Q:\\Users\\me\\ckpt').encode(),
    "moved from Linux": CLEAN.replace('"ckpt', '"/home/me/run/ckpt').encode(),
    "a pasted Windows path": CLEAN.replace('"ckpt', r'"C:\Users\new\ckpt').encode(),
    "Notepad, UTF-8": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Notepad, Unicode": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "Notepad, ANSI": f"# für später\r\n{CLEAN}".encode("cp1252"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "the index for the prefix": CLEAN.replace('-2"', '-2.index"').encode(),
    "the data for the prefix": CLEAN.replace('-2"', '-2.data-00000-of-00001"', 1).encode(),
    "an unknown field": f'{CLEAN}note: "mine"\n'.encode(),
}
LOST = {"deleted": None, "empty": b"", "zeros": bytes(60), "cut short": CLEAN[:27].encode()}


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def saved_by_tensorflow(tf, folder, steps):
    checkpoint = tf.train.Checkpoint(w=tf.Variable(0.0))
    manager = tf.train.CheckpointManager(checkpoint, str(folder), max_to_keep=None)
    for step in steps:
        checkpoint.w.assign(step)
        manager.save(step)
    return folder


def restored(tf, folder):
    checkpoint = tf.train.Checkpoint(w=tf.Variable(0.0))
    checkpoint.restore(tf.train.latest_checkpoint(str(folder))).expect_partial()
    return checkpoint.w.numpy()


def repair_losing_nothing(command, folder, status=0):
    before = contents(folder)
    out = command("repair", folder, status=status).out
    assert set(before.values()) <= set((after := contents(folder)).values())
    command("repair", folder, status=status)
    assert contents(folder) == after
    return out


@pytest.mark.parametrize("case", [*BROKEN, *LOST])
def test_tensorflow_restores_after_repair(tf, tmp_path, command, case):
    state = saved_by_tensorflow(tf, tmp_path, [1, 2, 3]) / "checkpoint"
    assert "nothing to repair" in command("repair", tmp_path).out
    state.unlink()
    if (data := (BROKEN | LOST)[case]) is not None:
        state.write_bytes(data)
    try:
        assert not tf.train.latest_checkpoint(str(tmp_path)) or restored(tf, tmp_path) == 0
    except (ValueError, tf.errors.OpError):
        assert case not in ("deleted", "moved from Linux")
    assert "because" in repair_losing_nothing(command, tmp_path)
    assert restored(tf, tmp_path) == (2 if case in BROKEN else 3)


def test_a_copied_run_is_pointed_at_its_own_files(tmp_path, command):
    run = stock_run(tmp_path / "run", [1])
    (run / "checkpoint").write_bytes(state_file_naming(run / "ckpt-1"))
    assert "nothing to repair" in command("repair", run).out
    repair_losing_nothing(command, copy := shutil.copytree(run, tmp_path / "copy"))
    assert (copy / "checkpoint").read_bytes() == state_file_naming("ckpt-1")


def test_a_save_that_the_state_file_missed_is_found(tmp_path, command):
    stock_run(tmp_path, [1, 2, 3])
    for path in stock_run(tmp_path, [1, 2]).iterdir():
        os.utime(path, (2e9, 2e9) if "-3" in path.name else (1e9, 1e9))
    repair_losing_nothing(command, tmp_path)
    assert surefoot.load(tmp_path)["w"][0] == 3


def test_a_higher_step_is_never_passed_over_in_silence(tmp_path, command, caplog):
    """After a failed rename of the state file, and a move that lost the files' times."""
    stock_run(tmp_path, [1, 2, 3])
    for path in stock_run(tmp_path, [1, 2]).iterdir():
        os.utime(path, (1e9, 1e9))
    warning = "'ckpt-3' has a higher step than 'ckpt-2'"
    for name in ("ls", "doctor", "repair"):
        assert warning in command(name, tmp_path).out
    command("show", tmp_path / "ckpt-2")
    assert warning not in caplog.text
    command("export", tmp_path, tmp_path / "w.npz")
    assert warning in caplog.text

    (tmp_path / "checkpoint").rename(tmp_path / "checkpoint.txt")
    assert "saved it as 'checkpoint.txt'" in command("repair", tmp_path).out
    assert surefoot.load(tmp_path)["w"][0] == 3
    assert "higher" not in command("ls", tmp_path).out


def test_a_checkpoint_that_was_restored_from_a_copy_counts_again(tmp_path, command):
    second = train(tmp_path, [1, 2])[1]
    flip(data_of(second), -1)
    train(tmp_path, [3])
    command("repair", tmp_path)
    assert "resumed past it" in command("ls", tmp_path, status=1).out
    flip(data_of(second), -1)
    assert "verifies again" in command("repair", tmp_path).out
    command("ls", tmp_path)


def test_only_what_verifies_is_named(tmp_path, command):
    first, second = train(tmp_path, [1, 2])
    flip(data_of(second), -1)
    repair_losing_nothing(command, tmp_path)
    assert first.path.endswith(named_as_latest(tmp_path))
    flip(data_of(first), -1)
    assert "No checkpoint there verifies" in repair_losing_nothing(command, tmp_path, status=1)


def test_what_else_is_named_checkpoint_is_left_alone(tmp_path, command):
    (stock_run(tmp_path, [1]) / "checkpoint").write_text("my notes")
    assert "Rename it" in repair_losing_nothing(command, tmp_path, status=1)
    assert (tmp_path / "checkpoint").read_text() == "my notes"


@pytest.mark.parametrize("case", ["unmerged", "half merged", "same step", "a part short"])
def test_a_stranded_save_is_recovered(tf, tmp_path, command, case):
    stock_run(tmp_path, [1, 2] if case == "same step" else [1])
    for path in tmp_path.iterdir():
        os.utime(path, (1e9, 1e9))
    temp = tmp_path / "ckpt-2_temp"
    for part in range(1 if case == "a part short" else 2):  # as a sharded Saver writes them
        tf.raw_ops.SaveV2(
            prefix=f"{temp.as_posix()}/part-{part:05d}-of-00002",
            tensor_names=["w", f"own{part}"],
            shape_and_slices=[f"4 {2 * part},2", ""],
            tensors=[tf.constant([20.0 + part] * 2), tf.constant(f"text {part}")],
        )
    if case == "half merged":
        moved = temp / "part-00000-of-00002.data-00000-of-00001"
        moved.rename(tmp_path / "ckpt-2.data-00000-of-00002")
    out = repair_losing_nothing(command, tmp_path)
    latest = tf.train.latest_checkpoint(str(tmp_path))
    if case == "a part short":
        assert "cannot be recovered" in out and latest.endswith("ckpt-1")
        return
    assert latest.endswith("ckpt.recovered-2" if case == "same step" else "ckpt-2")
    reader = tf.train.load_checkpoint(latest)
    assert reader.get_tensor("w").tolist() == [20, 20, 21, 21]
    assert reader.get_tensor("own1") == b"text 1"


def test_an_old_stranded_save_does_not_become_the_latest(tmp_path, command):
    write_stock(tmp_path / "ckpt-1_temp" / "part-00000-of-00001", {"w": np.ones(1)})
    assert "Recovered" in repair_losing_nothing(command, stock_run(tmp_path, [5]))
    assert surefoot.load(tmp_path)["w"][0] == 5


LEAVES_A_STAGE = """
    import pathlib, sys, numpy
    from support.commands import write_stock
    from support.forgeries import leave_a_whole_save
    arrays = {"w": numpy.array([float(sys.argv[2])])}
    leave_a_whole_save(pathlib.Path(sys.argv[1], "ckpt-1"), lambda to: write_stock(to, arrays))
"""


def test_a_save_that_a_protected_script_left_is_finished(tmp_path, command):
    old = contents(stock_run(tmp_path, [1]))
    assert python(LEAVES_A_STAGE, tmp_path, "7").returncode == 0
    assert "Finished the save" in command("repair", tmp_path).out
    assert surefoot.load(tmp_path)["w"][0] == 7
    assert set(old.values()) <= set(contents(tmp_path).values())


def test_of_two_saves_left_for_one_name_the_later_is_finished(tmp_path, command, monkeypatch):
    def no_rename(*_, **__):  # So files are copied into place, and get new times.
        raise OSError(errno.ENOTSUP, "Operation not supported")

    for value in "78":
        assert python(LEAVES_A_STAGE, tmp_path, value).returncode == 0
    failpoints.replace("rename", no_rename, monkeypatch)
    command("repair", tmp_path)
    assert surefoot.load(tmp_path)["w"][0] == 8


@pytest.mark.parametrize("offset", [3, 5 * 26 + 14])
def test_good_records_are_copied_out(tmp_path, command, offset):
    records = [b"record %03d" % number for number in range(10)]
    with surefoot.RecordWriter(path := tmp_path / "data") as writer:
        for record in records:
            writer.write(record)
    next(tmp_path.glob(".*.count")).unlink()
    assert "nothing to repair" in command("repair", path).out
    flip(path, offset)
    damaged = path.read_bytes()
    assert "Copied 9 good records" in command("repair", path).out
    del records[offset // 26]
    assert list(surefoot.read_records(tmp_path / "repaired")) == records
    assert "exists" in command("repair", path, "--output", path, status=1).err
    if (alias := tmp_path / "DATA").exists():
        assert "exists" in command("repair", path, "--output", alias, status=1).err
    command("repair", tmp_path, "--output", tmp_path / "good", status=2)
    assert path.read_bytes() == damaged


def test_a_stage_from_a_later_release_is_passed_over(tmp_path, command, caplog):
    (stock_run(tmp_path, [1]) / ".surefoot-0123abcd").mkdir()
    (journal := tmp_path / ".surefoot-0123abcd" / ".surefoot-ready").write_text("[2]")
    for name in ("ls", "doctor", "repair"):
        command(name, tmp_path)
    assert journal.exists() and "from a later release" in caplog.text
