"""Files, settings and processes of the user's, which a run must neither harm nor misread."""

import errno
import os
import sys

import numpy as np
import pytest
from support.commands import write_stock
from support.places import read_file, write_file
from support.runs import python, steps_in, train
from support.simulated_disk import os_error

import surefoot

pytestmark = pytest.mark.portable


def test_settings_named_checkpoint_are_not_taken_for_a_state_file(tmp_path):
    mine = b"checkpoint_path: /data/best\nrate: 0.1\n"
    (tmp_path / "checkpoint").write_bytes(mine)
    train(tmp_path, [1])
    assert (tmp_path / "checkpoint").read_bytes() == mine


def test_a_file_named_checkpoint_that_cannot_be_read_is_not_replaced(disk):
    write_file(disk.folder, "checkpoint", b"my notes")

    def before(operation, path):
        if operation.startswith("open") and path.endswith("checkpoint"):
            raise os_error(errno.EIO)

    disk.before = before
    train(disk.folder, [1], resume=False)
    disk.before = lambda operation, path: None
    assert steps_in(disk.folder) == [1]
    assert read_file(disk.folder, "checkpoint") == b"my notes"


@pytest.mark.parametrize(
    ("written", "newest"),
    [
        (["epoch_10.ckpt", "epoch_8.ckpt", "epoch_9.ckpt"], 0),
        (["best", "model.ckpt-1000", "model.ckpt-900"], 1),
        (["loss_0.52.ckpt", "loss_0.31.ckpt"], 1),
    ],
)
def test_the_newest_with_no_state_file(tmp_path, written, newest):
    for number, name in enumerate(written):
        write_stock(tmp_path / name, {"w": np.full(1, number)})
        os.utime(tmp_path / f"{name}.index", (1e9 + number, 1e9 + number))
    assert surefoot.load(tmp_path)["w"] == newest


def test_writers_of_long_and_like_names_leave_each_other_alone(tmp_path):
    paths = [tmp_path / f"{'long' * 15}-{number}" for number in (1, 2)]
    with surefoot.RecordWriter(paths[0]) as first, surefoot.RecordWriter(paths[1]) as second:
        first.write(b"1")
        second.write(b"2")
    assert list(surefoot.read_records(paths)) == [b"1", b"2"]


def test_configuring_logging_does_not_hide_a_warning(tmp_path):
    train(tmp_path, [1])
    code = """
        import logging.config, sys, surefoot
        with surefoot.Run(sys.argv[1]) as run:
            logging.config.dictConfig({"version": 1})
            run.save(1, {})
    """
    assert "starts a new history" in python(code, tmp_path).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_leaves_its_parents_record_file_alone(tmp_path):
    code = """
        import os, sys, surefoot
        writer = surefoot.RecordWriter(sys.argv[1])
        writer.write(b"one")
        if not os.fork():
            sys.exit()
        os.wait()
        writer.close()
    """
    done = python(code, tmp_path / "data")
    assert (done.returncode, done.stderr) == (0, "")
    assert list(surefoot.read_records(tmp_path / "data")) == [b"one"]
