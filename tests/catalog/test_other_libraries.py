"""Which of other libraries' files stand for a folder's checkpoints, and what never touches them."""

import contextlib
import errno
import os

import numpy as np
import pytest
import safetensors.numpy
from support.clock import set_waits
from support.commands import contents
from support.libraries import checked
from support.runs import resumed_step, state_at, steps_in, train, warnings_in

import surefoot

portable = pytest.mark.portable
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 999\n"


def save(path, value, **metadata):
    path.write_bytes(safetensors.numpy.save({"w": np.full(64, value, "f4")}, metadata or None))
    return path


def watched(path, **options):
    return [each.step for each in surefoot.watch(path, timeout=0, **options)]


@portable
@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("ckpt_10", 10),
        ("000200", 200),
        ("epoch3", 3),
        ("model.7", 7),
        ("epoch=9-step=10", 10),
        ("ppo_5000_steps", 5000),
        ("resnet50", None),
        ("loss=0.25", None),
        ("v1-final", None),
        ("pretrained", None),
    ],
)
def test_the_step_in_a_name(tmp_path, name, step):
    path = save(tmp_path / f"{name}.safetensors", 1)
    assert steps_in(tmp_path) == watched(tmp_path) == [step] * (step is not None)
    assert steps_in(path) == [step or 0]


@portable
def test_a_folder_goes_by_step_and_falls_back_past_damage_loudly(tmp_path, caplog):
    for step in (10, 9, 100):
        save(tmp_path / f"step-{step}.safetensors", step)
    assert steps_in(tmp_path) == [9, 10, 100]
    os.truncate(tmp_path / "step-100.safetensors", 100)
    assert surefoot.load(tmp_path)["w"][0] == 10
    [warning] = warnings_in(caplog)
    assert "step-100" in warning and "Falling back to step 10" in warning
    for step in (9, 10):
        os.truncate(tmp_path / f"step-{step}.safetensors", 100)
    with pytest.raises(surefoot.DamagedError, match="step-9"):
        surefoot.load(tmp_path)


@portable
def test_a_later_file_whose_step_was_lost_with_it_is_not_passed_over_in_silence(tmp_path, caplog):
    save(tmp_path / "step-5.safetensors", 5)
    os.truncate(save(tmp_path / "last.safetensors", 9, step="9"), 100)
    assert surefoot.load(tmp_path)["w"][0] == 5
    assert "last.safetensors" in warnings_in(caplog)[0]


@portable
def test_files_with_no_step_are_named_and_not_taken(tmp_path):
    save(tmp_path / "pretrained.safetensors", 1)
    np.save(tmp_path / "stats.npy", np.ones(3))
    assert steps_in(tmp_path) == watched(tmp_path, every=True) == []
    with pytest.raises(surefoot.NotFoundError, match=r"pretrained\.safetensors"):
        surefoot.load(tmp_path)


@portable
def test_a_watcher_that_waits_for_the_first_save_is_handed_no_stray(tmp_path):
    save(tmp_path / "pretrained.safetensors", 1, step="5000")
    save(tmp_path / "teacher.safetensors", 1, step="7000")
    np.save(tmp_path / "stats_1.npy", np.ones(3))
    assert watched(tmp_path, every=True) == []
    save(tmp_path / "epoch=1-loss=0.25.safetensors", 9, step="9")
    assert watched(tmp_path, every=True) == [9]
    (arrays := tmp_path / "arrays").mkdir()
    for name in ("predictions-100.npz", "step-5.npz"):
        np.savez(arrays / name, w=np.ones(3))
    assert watched(arrays, every=True) == [5]


@portable
@pytest.mark.parametrize("name", ["model.bin", "ggml-model.bin", "model.tar", "model.pkl"])
def test_a_model_in_an_unknown_format_is_not_called_damaged(tmp_path, name):
    (tmp_path / name).write_bytes(b"lmgg" + bytes(range(256)))
    assert not checked(tmp_path)
    (tmp_path / name).rename(tmp_path / "pytorch_model.bin")
    assert checked(tmp_path)["pytorch_model.bin"].condition == "damaged"


@portable
def test_arrays_beside_checkpoints_are_not_the_newest(tmp_path):
    save(tmp_path / "step-5.safetensors", 5)
    np.save(tmp_path / "predictions-9.npy", np.ones(3))
    assert steps_in(tmp_path) == [5]


@portable
def test_a_run_neither_resumes_from_them_unasked_nor_deletes_them(tmp_path, caplog):
    save(tmp_path / "final-9000.safetensors", 9000)
    (tmp_path / "cut-9001.pt").write_bytes(b"")
    before = contents(tmp_path)
    assert resumed_step(tmp_path) == 0
    assert repr(str(tmp_path / "final-9000.safetensors")) in warnings_in(caplog)[0]
    train(tmp_path, [1, 2, 3], keep=1)
    assert steps_in(tmp_path) == watched(tmp_path, every=True) == [3]
    assert surefoot.load(tmp_path)["seen"] == 3
    assert before.items() <= contents(tmp_path).items()


@portable
def test_a_script_that_still_names_the_old_file_hears_of_its_later_saves(tmp_path, caplog):
    old = save(tmp_path / "old-700.safetensors", 700)
    for expected in (0, 1):
        with surefoot.Run(tmp_path) as run:
            caplog.clear()
            state, step = run.resume({"w": np.zeros(64, "f4")}, old)
            assert (step, state["w"][0]) == (700, 700)
            assert sum("step 800 is there too" in w for w in warnings_in(caplog)) == expected
            run.save(800, state)


@portable
def test_a_watcher_takes_each_step_once_and_waits_for_a_file_to_be_complete(tmp_path):
    def next_steps():
        return watched(tmp_path, every=True, name="accuracy")

    save(tmp_path / "step-9.safetensors", 9)
    save(tmp_path / "last.safetensors", 9, step="9")
    os.truncate(save(tmp_path / "step-10.safetensors", 10), 100)
    assert next_steps() == [9]
    save(tmp_path / "step-10.safetensors", 10)
    save(tmp_path / "last.safetensors", 11, step="11")
    assert next_steps() == [10, 11]
    assert next_steps() == []
    with surefoot.Run(tmp_path) as run:
        run.save(1, state_at(1))
    assert next_steps() == [1]


@portable
def test_an_evaluator_can_report_on_them(tmp_path):
    save(tmp_path / "step-9.safetensors", 9)
    surefoot.checkpoints(tmp_path)[0].report({"accuracy": 0.5})
    assert surefoot.checkpoints(tmp_path)[0].metrics == {"accuracy": 0.5}


@portable
@pytest.mark.parametrize(
    "name", ["best.pth", "x.safetensors", "pytorch_model.bin", "x.npz", "x.h5"]
)
@pytest.mark.parametrize(
    ("data", "words"),
    [
        (POINTER, "git lfs pull"),
        (POINTER.replace(b"\n", b"\r\n"), "git lfs pull"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>Sign in", "HTML page.*Download it again"),
        (b"Entry not found", "server's error.*Download it again"),
        (b"", "zero bytes"),
        (bytes(5000), "zeros"),
    ],
    ids=["pointer", "pointer from Windows", "page", "error", "empty", "zeros"],
)
def test_what_poses_as_a_checkpoint_is_named_with_its_remedy(tmp_path, name, data, words):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(surefoot.DamagedError, match=words):
        surefoot.load(tmp_path / name)
    with pytest.raises(surefoot.SurefootError, match=words):
        surefoot.load(tmp_path)


@portable
def test_other_files_with_such_suffixes_are_left_out(tmp_path):
    (tmp_path / "tokens-1.bin").write_bytes(bytes(5000))
    (tmp_path / "editable-2.pth").write_text("/home/me/project\n")
    with pytest.raises(surefoot.NotFoundError, match="no checkpoint at"):
        surefoot.load(tmp_path)


@pytest.mark.parametrize("only", [["getattr"], ["open", "read"]])
def test_a_failing_mount_never_makes_a_load_fall_back(drive, no_pauses, monkeypatch, only):
    set_waits(monkeypatch, CALL=0)
    save(drive.backing / "step-1.safetensors", 1)
    save(drive.backing / "last.safetensors", 2, step="2")
    for instant in range(1000):
        drive.set(fail=errno.EIO, only=only, after=instant, times=2)
        with contextlib.suppress(surefoot.PathError):
            assert surefoot.load(drive.path)["w"][0] == 2
        if not drive.heal():
            break
    assert instant > 2
