"""Each library on a real mount that stutters, lags or drops."""

import contextlib
import errno
import itertools
import os
import shutil

import numpy as np
import pytest
import tensorflow as tf
import torch
from support import background
from support.managers import train
from support.protected import held, names_in, wait_until_tidy

import surefoot

pytestmark = pytest.mark.usefixtures("no_pauses")
LAG = 0.3
FAILURES = (OSError, RuntimeError, tf.errors.OpError)


@pytest.fixture(autouse=True)
def nothing_left_for_the_next_test(drive):
    yield
    background.forget_what_waits()


def outages(drive, times, only=()):
    """Yields once for each call to the mount, with `times` errors set to begin at that call."""
    for instant in itertools.count():
        drive.set(fail=errno.EIO, only=only, after=instant, times=times)
        yield instant
        if not drive.heal():
            assert instant
            return
        background.retry_now()


def test_a_manager_keeps_its_saves_where_listings_lag(drive):
    drive.set(list_lag=LAG)
    assert (train(drive.path, 2), train(drive.path, 1)) == (2, 3)
    assert tf.train.latest_checkpoint(str(drive.path)) == str(drive.path / "ckpt-3")
    wait_until_tidy(drive.backing)
    assert surefoot.load(drive.backing)["w/.ATTRIBUTES/VARIABLE_VALUE"] == 3


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5", "m.weights.json", "export"])
def test_keras_keeps_its_saves_where_listings_lag(drive, tmp_path, name):
    import keras

    def save(folder):
        if name == "export":
            model.export(folder / name, verbose=False)
        elif name == "m.keras":
            model.save(folder / name)
        else:
            model.save_weights(folder / name, max_shard_size=5e-6 if "json" in name else None)

    model = keras.Sequential([keras.Input((30,)), keras.layers.Dense(30), keras.layers.Dense(30)])
    model(np.ones((1, 30)))
    (tmp_path / "steady").mkdir()
    save(tmp_path / "steady")
    drive.set(list_lag=LAG)
    save(drive.path)
    wait_until_tidy(drive.backing)
    assert names_in(drive.backing) == names_in(tmp_path / "steady") != []


def test_a_held_folder_is_renamed_whole_where_listings_lag(drive):
    drive.set(list_lag=LAG)
    (drive.path / "draft").mkdir()
    (drive.path / "draft" / "weights").write_text("new")
    with held(drive.path / "draft"):
        tf.io.gfile.rename(str(drive.path / "draft"), str(drive.path / "final"))
    background.finish_as_at_exit()
    assert names_in(drive.backing) == ["final", "final/weights"]


def test_a_folder_is_deleted_whole_where_listings_lag(drive):
    drive.set(list_lag=LAG)
    (drive.path / "backup").mkdir()
    (drive.path / "backup" / "weights").write_text("of a finished run")
    tf.io.gfile.rmtree(str(drive.path / "backup"))
    assert names_in(drive.backing) == []


@pytest.mark.parametrize("times", [2, None])
@pytest.mark.timeout(600)  # It saves once for each call that a save makes to the mount.
def test_a_save_under_errors_is_in_place_or_raises(drive, times):
    path = drive.path / "last.pt"
    torch.save(-1, path)
    for instant in outages(drive, times):
        allowed = [instant, torch.load.__wrapped__(drive.backing / "last.pt")]
        with contextlib.suppress(*FAILURES):
            torch.save(instant, path)
            allowed.pop()
        assert torch.load.__wrapped__(drive.backing / "last.pt") in allowed
    wait_until_tidy(drive.backing)


@pytest.mark.parametrize("times", [2, None])
def test_the_latest_under_errors_is_the_newest_or_raises(drive, times, said):
    train(drive.path, 2)
    before = {path: path.read_bytes() for path in drive.backing.iterdir()}
    for instant in outages(drive, times):
        with contextlib.suppress(*FAILURES):
            latest = tf.train.latest_checkpoint(str(drive.path))
            assert latest == str(drive.path / "ckpt-2"), instant
    assert {path: path.read_bytes() for path in drive.backing.iterdir()} == before
    assert said() == ""


def test_a_state_file_that_cannot_be_read_is_not_rebuilt(drive):
    train(drive.path, 2)
    before = names_in(drive.backing), (drive.backing / "checkpoint").read_bytes()
    for times in (1, 4, 8, 16, None):
        drive.set(fail=errno.EIO, only=["read"], times=times)
        with contextlib.suppress(*FAILURES):
            assert tf.train.latest_checkpoint(str(drive.path)) == str(drive.path / "ckpt-2")
        assert (names_in(drive.backing), (drive.backing / "checkpoint").read_bytes()) == before


@pytest.mark.parametrize("times", [2, None])
@pytest.mark.parametrize("look", [tf.io.gfile.exists, tf.io.gfile.glob, tf.io.gfile.isdir])
def test_gfile_does_not_take_an_error_for_absence(drive, look, times):
    (drive.backing / "there").mkdir()
    for instant in outages(drive, times):
        with contextlib.suppress(tf.errors.OpError, surefoot.PathError):
            assert look(str(drive.path / "there")), instant


def test_gfile_answers_as_tensorflow_does_for_a_path_that_is_refused(drive):
    drive.set(fail=errno.EACCES)
    path = str(drive.path / "private" / "file")
    assert not (tf.io.gfile.exists(path) or tf.io.gfile.isdir(path) or tf.io.gfile.glob(path))


def test_a_file_loads_from_a_folder_that_may_not_be_listed(drive):
    torch.save(1, drive.backing / "m.pt")
    drive.set(fail=errno.EACCES, only=["opendir"])
    assert torch.load(drive.path / "m.pt") == 1


def test_a_dropped_mount_gets_nothing_until_it_is_back(drive):
    run = drive.path / "run"
    train(run, 1)
    checkpoint = tf.train.Checkpoint(w=tf.Variable(0.0))
    drive.unmount()
    for attempt in [
        lambda: torch.save(2, run / "last.pt"),
        lambda: torch.save(2, drive.path / "never used" / "last.pt"),
        lambda: checkpoint.save(str(run / "c")),
        lambda: tf.saved_model.save(checkpoint, str(run / "export")),
        lambda: tf.io.gfile.makedirs(str(run)),
        lambda: tf.io.gfile.GFile(str(drive.path / "log"), "w").write("text"),
        lambda: tf.io.gfile.copy(__file__, str(drive.path / "copy")),
        lambda: tf.train.latest_checkpoint(str(run)),
    ]:
        with pytest.raises(FAILURES, match="mounted"):
            attempt()
        assert os.listdir(drive.path) == []
    drive.mount()
    assert train(run, 1) == 2


def test_a_waiting_save_outlasts_a_dropped_mount(drive):
    path = drive.path / "last.pt"
    torch.save(1, path)
    with held(path):
        torch.save(2, path)
        drive.unmount()
    background.retry_now()
    drive.mount()
    wait_until_tidy(drive.backing)
    assert torch.load.__wrapped__(path) == 2


def test_a_deleted_folder_is_made_again_and_that_is_said(drive, said):
    path = drive.path / "run" / "last.pt"
    path.parent.mkdir()
    torch.save(1, path)
    assert said() == ""
    shutil.rmtree(drive.backing / "run")
    torch.save(2, path)
    assert torch.load(path) == 2
    assert f"Made the folder '{path.parent}'" in said()
