"""Saves that are staged on another disk, and so are published by writing into the old files."""

import contextlib
import itertools
import os
import subprocess
import sys
import warnings

import pytest
from support import mounts
from support.protected import names_in

from surefoot.protection.session import session
from surefoot.protection.stage import recovery, room, transaction
from surefoot.storage import file_kinds, local

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="kills a forked process")
OLD, NEW = b"old" * 1000, b"new" * 1100


@pytest.fixture
def run(tmp_path):
    for name in ("run", "spare"):
        (tmp_path / name).mkdir()
    yield tmp_path / "run"
    session.backlog.jobs.clear()


def save(run, suffixes):
    with transaction.begin(str(run / "c"), place=str(run.parent / "spare")) as stage:
        for suffix in suffixes:
            session.disk.write(stage.staged("c" + suffix), NEW, flush=False)


def is_killed(work, kills):
    """Runs `work` in a child, which dies at the first step whose number and name `kills` takes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # The test run has threads.
        if pid := os.fork():
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            assert status in (0, 9)
            return status == 9
    steps = itertools.count()

    def mortal(call):
        def step(*arguments):
            if kills(next(steps), call.__name__):
                if call.__name__ == "overwrite":
                    call(*arguments)
                    os.truncate(arguments[1], 100)
                os._exit(9)
            return call(*arguments)

        return step

    try:
        for name in ("open_new", "remove", "make_folder", "remove_folder", "flush_file"):
            setattr(local.SYSTEM, name, mortal(getattr(local.SYSTEM, name)))
        for name in ("make_private_folder", "empty", "overwrite"):
            setattr(file_kinds, name, mortal(getattr(file_kinds, name)))
        work()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.portable
def test_a_transaction_may_end_in_a_later_call(run):
    (run / "c").write_bytes(OLD)
    for end, expected in [("abort", OLD), ("commit", NEW)]:
        saving = transaction.begin(str(run / "c"), lone_file=True, place=str(run.parent / "spare"))
        session.disk.write(saving.stage.staged("c"), NEW, flush=False)
        assert len(list(run.parent.glob("spare/*/c"))) == 1
        getattr(saving, end)()
        assert (run / "c").read_bytes() == expected
        assert names_in(run.parent) == ["run", "run/c", "spare"]


@needs_fork
@pytest.mark.parametrize("suffixes", [[""], [".data", ".index"]])
def test_the_next_run_finishes_after_a_kill_at_each_step(run, suffixes):
    paths, outcomes = [run / f"c{suffix}" for suffix in suffixes], []
    for last in itertools.count():
        for path in paths:
            path.write_bytes(OLD)
        killed = is_killed(lambda: save(run, suffixes), lambda step, _, last=last: step == last)
        # A script that looks before it loads must find the names, and never a mix.
        assert {path.read_bytes() for path in paths} != {OLD, NEW}
        recovery.recover(str(run), again=True, saving=True)
        [outcome] = {path.read_bytes() for path in paths}
        outcomes.append([OLD, NEW].index(outcome))
        assert names_in(run.parent / "spare") == []
        if not killed:
            break
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


@pytest.fixture
def torn(run):
    (run / "c").write_bytes(OLD)
    assert is_killed(lambda: save(run, [""]), lambda _, name: name == "overwrite")
    return run / "c"


@needs_fork
def test_what_was_saved_since_the_kill_stands(torn, said):
    torn.write_bytes(b"later work")
    os.utime(torn, (4e9, 4e9))
    recovery.recover(str(torn.parent), again=True)
    [staged] = torn.parent.parent.glob("spare/*/c")
    assert (torn.read_bytes(), staged.read_bytes()) == (b"later work", NEW)
    assert f"kept in '{staged.parent}'" in said()


@needs_fork
def test_a_host_without_the_other_disk_leaves_the_job_to_one_that_has_it(torn, tmp_path):
    (tmp_path / "spare").rename(tmp_path / "away")
    torn.write_bytes(bytes(len(NEW)))
    os.utime(torn, (1, 1))
    recovery.recover(str(torn.parent), again=True)
    assert len(list(torn.parent.glob("*/.surefoot-ready"))) == 1


@needs_fork
def test_a_stage_cannot_name_any_folder_as_its_own(torn, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "c").write_bytes(NEW)
    [pointer] = torn.parent.glob("*/.surefoot-overwrite")
    pointer.write_text(str(tmp_path / "mine"))
    recovery.recover(str(torn.parent), again=True)
    assert (names_in(tmp_path / "mine"), torn.read_bytes()) == (["c"], NEW[:100])


def test_the_place_is_chosen_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with mounts.mounted(tmp_path / "disk") as disk:
        path = str(disk / "c")
        assert next(room.places(path)) is None
        (disk / "c").write_bytes(bytes(5 << 20))
        assert (next(room.places(path)), next(room.places(path, size=9))) == (str(tmp_path), None)
        assert room.fits_in_place(path, 8 << 20) and not room.fits_in_place(path, (8 << 20) + 1)


def test_a_file_that_is_a_mount_of_its_own(run):
    with mounts.mounted(run / "disk") as disk, contextlib.ExitStack() as stack:
        for path in (run / "c", disk / "c"):
            path.write_bytes(OLD)
        subprocess.run(["mount", "--bind", run / "c", disk / "c"], check=True)
        stack.callback(subprocess.run, ["umount", disk / "c"], check=True)
        with transaction.staged(str(disk / "c"), lone_file=True) as stage:
            session.disk.write(stage.staged("c"), NEW, flush=False)
        assert (run / "c").read_bytes() == NEW
