"""Publishing a set of files on a simulated disk, with a crash or a holder at every step."""

import contextlib
import errno
import itertools
import json
import os
import time

import pytest
from support.clock import Clock, set_waits
from support.simulated_disk import Crash, File, SimulatedDisk, os_error

from surefoot import SaveError
from surefoot.codec import state_file
from surefoot.protection import disposal
from surefoot.protection.session import session
from surefoot.protection.stage import recovery, transaction
from surefoot.runtime import exit_status
from surefoot.storage import local, processes, staging

pytestmark = pytest.mark.portable
NAMES = ["saved_model.pb", "variables/variables.data", "variables/variables.index"]


@pytest.fixture(autouse=True)
def no_background(monkeypatch):
    set_waits(monkeypatch, CLAIM=0)
    monkeypatch.setattr(session.backlog, "_has_thread", True)
    yield
    end_process()


def end_process():
    session.backlog.jobs.clear()
    session.report.forget()
    session.recovered_folders.clear()
    exit_status._unsettled.clear()


def save(disk, version, names=NAMES):
    with transaction.staged(disk.folder, inside=True) as stage:
        for name in names:
            session.disk.write(stage.staged(name), b"version %d" % version, flush=False)


def path(disk, name):
    return session.disk.join(disk.folder, name)


def versions(disk, names=NAMES):
    files = session.disk
    found = (path(disk, name) for name in names)
    return [files.read(each, 99).decode()[8:] if files.find(each) else None for each in found]


def restart(mount, disk, *, power_cut=False):
    end_process()
    disk = mount(disk.restarted(lambda: not power_cut))
    for file in disk.nodes(File):
        file.delete_pending = False
    recovery.recover(disk.folder)
    return disk


def hold_nothing(disk):
    pass


def hold_sharing_delete(disk):
    for name in NAMES:
        disk.hold(path(disk, name), shares_delete=True)


def hold_the_last_to_leave(disk):
    disk.hold(path(disk, NAMES[1]))


def hold_with_a_save_waiting(disk):
    hold_the_last_to_leave(disk)
    save(disk, 1)


@pytest.mark.parametrize(
    "hold", [hold_nothing, hold_sharing_delete, hold_the_last_to_leave, hold_with_a_save_waiting]
)
@pytest.mark.parametrize("names", [NAMES, NAMES[1:2]])
def test_a_kill_at_each_step_leaves_one_whole_set(disk, mount, monkeypatch, hold, names):
    set_waits(monkeypatch, CALL=0)  # Timed retries would renumber the steps.
    save(disk, 1)
    outcomes = []
    for step in itertools.count():
        doomed = restart(mount, disk)
        hold(doomed)
        steps = itertools.count()

        def before(operation, path, steps=steps, step=step):
            if operation not in ("stat", "scan") and next(steps) == step:
                raise Crash

        doomed.before = before
        with contextlib.suppress(Crash):
            save(doomed, 2, names)
        finished = not doomed.crashed
        # Even with no protection, what loads is not a mix.
        seen = versions(mount(doomed.restarted(lambda: True)), names)
        assert len(set(seen) - {None}) <= 1
        [outcome] = set(versions(restart(mount, doomed), names))
        outcomes.append(outcome)
        if finished:
            break
    assert outcomes == sorted(outcomes) and set(outcomes) == {"1", "2"}


def test_a_lone_file_that_waited_for_a_holder_never_lacks_its_name(disk, monkeypatch):
    set_waits(monkeypatch, CALL=0)
    names, found = ["last.pt"], []
    save(disk, 1, names)
    disk.hold(target := path(disk, "last.pt"))
    save(disk, 2, names)
    disk.release_all()
    disk.before = lambda *_: found.append(disk.find(target))
    session.backlog.retry()
    assert all(found) and versions(disk, names) == ["2"]


def test_ctrl_c_at_each_step_leaves_one_whole_set_in_place(disk, mount):
    save(disk, 1)
    for step in itertools.count():
        interrupted, steps = restart(mount, disk), itertools.count()

        def before(operation, path, steps=steps, step=step):
            if operation not in ("stat", "scan") and next(steps) == step:
                raise KeyboardInterrupt

        interrupted.before = before
        with contextlib.suppress(KeyboardInterrupt):
            save(interrupted, 2)
            break
        assert set(versions(interrupted)) in ({"1"}, {"2"})
    assert step > 15


@pytest.mark.parametrize("hold", [hold_nothing, hold_sharing_delete, hold_the_last_to_leave])
def test_a_power_cut_once_the_save_has_returned(disk, mount, hold):
    save(disk, 1)
    hold(disk)
    save(disk, 2)
    assert versions(restart(mount, disk, power_cut=True)) == ["2"] * 3


def test_new_files_that_a_scanner_keeps_are_copied(disk):
    save(disk, 1)
    with transaction.staged(disk.folder, inside=True) as stage:
        for name in NAMES:
            session.disk.write(stage.staged(name), b"version 2", flush=False)
            disk.hold(stage.staged(name))
    assert versions(disk) == ["2"] * 3
    disk.release_all()
    session.backlog.retry()
    assert session.disk.names(disk.folder) == ["saved_model.pb", "variables"]


def test_a_mount_that_cannot_rename(disk):
    def before(operation, path):
        if operation == "rename":
            raise os_error(errno.ENOTSUP)

    disk.before = before
    for version in (1, 2):
        save(disk, version)
    assert versions(disk) == ["2"] * 3


def test_a_copy_that_failed_is_never_published_over_a_later_save(disk, mount):
    full = []

    def before(operation, where):
        if operation == "rename":
            raise os_error(errno.ENOTSUP)
        if full and operation == "write" and where.endswith(path(disk, NAMES[0])):
            raise os_error(errno.ENOSPC)

    disk.before = before
    save(disk, 1)
    full.append(True)
    with pytest.raises(SaveError, match="It is whole in"):
        save(disk, 2)
    full.clear()
    save(disk, 3)
    assert versions(restart(mount, disk)) == ["3"] * 3


def test_a_full_disk_raises(disk):
    save(disk, 1)
    disk.capacity = 200
    with pytest.raises(SaveError, match=r"Earlier saves are untouched.*free some space"):
        save(disk, 2)
    assert versions(disk) == ["1"] * 3


@pytest.mark.parametrize("name", ["../outside", "/outside", "C:outside", "..\\outside"])
def test_a_journal_cannot_reach_outside_its_folder(mount, name):
    disk = mount(SimulatedDisk(windows="/" not in name))
    files, journal = session.disk, json.dumps([1, "", {name: 0}, 0, 0]).encode()
    files.write(path(disk, ".surefoot-0123abcd/.surefoot-ready"), journal, flush=True)
    with pytest.raises(staging.JournalError, match="outside the folder"):
        staging.Stage(files.child(disk.folder), ".surefoot-0123abcd").read_journal()


@pytest.mark.parametrize("journal", [b'[2, "from a later release"]', b"[1, damaged"])
def test_a_half_published_set_stays_if_its_journal_cannot_be_used(disk, mount, said, journal):
    files = session.disk
    stage = {".surefoot-ready": journal, ".surefoot-old-0123abcd": b"old", "weights": b"new"}
    for name, data in stage.items():
        files.write(path(disk, f".surefoot-0123abcd/{name}"), data, flush=True)
    disk = restart(mount, disk)
    assert session.disk.names(path(disk, ".surefoot-0123abcd")) == sorted(stage)
    assert "which stays there, since its journal is damaged" in said()


def test_a_stage_that_cannot_be_looked_at_is_never_taken_for_saved(disk, mount):
    save(disk, 1)
    for step in itertools.count():
        flaky, steps = restart(mount, disk), itertools.count()

        def before(operation, path, steps=steps, step=step):
            if operation in ("stat", "scan") and ".surefoot-" in path and next(steps) == step:
                raise os_error(errno.EIO)

        flaky.before = before
        try:
            save(flaky, 2)
        except SaveError:
            allowed = [{"1"}, {"2"}]
        else:
            allowed = [{"2"}]
        reached = next(steps) > step
        assert set(versions(restart(mount, flaky))) in allowed
        if not reached:
            break
    assert step > 15


def test_another_hosts_stage_is_left_to_it_while_it_moves(disk, mount, monkeypatch):
    files = session.disk
    theirs = staging.Stage(files.child(disk.folder))
    theirs.begin("weights")
    files.write(theirs.staged("weights"), b"new", flush=True)
    theirs.flush()
    theirs.seal()
    theirs._note_copying()
    mount(disk)
    ours = staging.Stage(files.child(disk.folder), theirs.path[-18:])
    assert ours.read_journal()

    def a_second_of_their_work(_):
        clock.advance(1)
        files.delete(path(disk, "weights"))
        files.write(path(disk, "weights"), bytes(int(clock.passed)), flush=False)
        if clock.passed == 10:
            theirs.unseal()

    clock = Clock(monkeypatch, on_sleep=a_second_of_their_work)
    set_waits(monkeypatch, CLAIM=3)
    assert not ours.claim()


@pytest.mark.parametrize("trainer_lives", [False, True])
def test_another_process_spares_what_a_held_state_file_names(mount, trainer_lives):
    disk = mount(SimulatedDisk(windows=os.name == "nt"))
    files, first = session.disk, path(disk, "ckpt-1.index")

    def point_to(prefix):
        with transaction.staged(path(disk, "checkpoint")) as stage:
            files.write(stage.staged("checkpoint"), state_file.render([prefix]), flush=False)

    point_to("ckpt-1")
    files.write(first, b"index", flush=True)
    disk.hold(path(disk, "checkpoint"))
    point_to("ckpt-2")
    disposal.delete_later(first, lambda: True)
    trainers_jobs = list(session.backlog.jobs)
    end_process()
    if not trainer_lives:
        mount(disk)

    recovery.recover(disk.folder)
    if trainer_lives:  # Its next save puts another stage in the place of the one just seen.
        own_jobs, session.backlog.jobs[:] = list(session.backlog.jobs), trainers_jobs[:1]
        point_to("ckpt-2")
        trainers_jobs, session.backlog.jobs[:] = list(session.backlog.jobs), own_jobs
        session.backlog.retry()
    assert files.find(first) and disposal.is_deleted(first)
    disk.release_all()
    session.backlog.jobs[:0] = trainers_jobs if trainer_lives else []
    session.backlog.retry()
    assert files.names(disk.folder) == ["checkpoint"]
    assert b"ckpt-2" in files.read(path(disk, "checkpoint"), 999)


@pytest.mark.parametrize("operation", ["stat", "open_existing"])
def test_a_deletion_stays_put_off_while_the_state_file_cannot_be_read(mount, operation):
    disk = mount(SimulatedDisk(windows=os.name == "nt"))
    files, index = session.disk, path(disk, "ckpt-1.index")
    files.write(path(disk, "checkpoint"), state_file.render(["ckpt-1"]), flush=True)
    files.write(index, b"index", flush=True)
    disposal.delete_later(index, lambda: True)
    end_process()

    def before(done, where):
        if done == operation and where.endswith("checkpoint"):
            raise os_error(errno.EIO)

    disk.before = before
    recovery.recover(disk.folder)
    assert files.find(index)


def test_a_failed_flush_is_not_tried_again(disk):
    """The system drops what it failed to write, so a second flush would pass."""
    errors = [os_error(errno.EIO)]

    def before(operation, where):
        if operation == "flush" and errors:
            raise errors.pop()

    save(disk, 1)
    disk.before = before
    with pytest.raises(SaveError):
        save(disk, 2)
    assert versions(disk) == ["1"] * 3


def test_an_error_at_any_step_of_recovery_loses_no_sealed_save(disk, mount):
    save(disk, 1)
    hold_the_last_to_leave(disk)
    save(disk, 2)
    for step in itertools.count():
        end_process()
        flaky, steps = mount(disk.restarted(lambda: True)), itertools.count()

        def before(operation, path, steps=steps, step=step):
            if operation in ("stat", "scan", "open_existing") and 0 <= next(steps) - step < 9:
                raise os_error(errno.EIO)

        flaky.before = before
        with contextlib.suppress(OSError):
            recovery.recover(flaky.folder)
            reached, flaky.before = next(steps) > step, lambda *_: None
            assert versions(flaky) == ["2"] * 3
            if not reached:
                break
        assert versions(restart(mount, flaky)) == ["2"] * 3


def stage_of_another_host(folder, monkeypatch, *, minutes_old):
    with monkeypatch.context() as patch:
        patch.setattr(processes, "host", lambda: "a pod that is gone")
        stage = staging.Stage(session.disk.child(str(folder)))
        stage.begin("weights")
    session.disk.write(stage.staged("weights"), b"new", flush=False)
    for file in folder.rglob("*"):
        os.utime(file, (time.time() - 60 * minutes_old,) * 2)
    return stage


@pytest.mark.parametrize("minutes_old", [55, 65])
def test_another_hosts_unfinished_save_goes_after_an_hour(tmp_path, monkeypatch, minutes_old):
    stage = stage_of_another_host(tmp_path, monkeypatch, minutes_old=minutes_old)
    recovery.readable(tmp_path / "weights")
    assert len(os.listdir(tmp_path)) == 1  # A reader leaves it.
    recovery.recover(str(tmp_path), saving=True)
    assert len(os.listdir(tmp_path)) == (minutes_old < 60)
    if minutes_old > 60:  # Its writer was only slow, and must not publish what remains.
        session.disk.write(stage.staged("more weights"), b"new", flush=False)
        with pytest.raises(OSError, match="removed the unfinished save"):
            stage.flush()


def test_the_hour_is_measured_by_the_storages_clock(tmp_path, monkeypatch):
    stage_of_another_host(tmp_path, monkeypatch, minutes_old=0)
    Clock(monkeypatch, running=True).advance(7200)
    recovery.recover(str(tmp_path), saving=True)
    assert len(os.listdir(tmp_path)) == 1


def test_another_hosts_finished_save_stays_however_old(tmp_path, monkeypatch):
    stage = stage_of_another_host(tmp_path, monkeypatch, minutes_old=0)
    stage.flush()
    stage.seal()
    for file in tmp_path.rglob("*"):
        os.utime(file, (1e9, 1e9))
    (tmp_path / "weights").write_text("saved since")
    recovery.recover(str(tmp_path), saving=True)
    [kept] = tmp_path.glob(".surefoot-aside/kept-1/*/weights")
    assert (kept.read_text(), (tmp_path / "weights").read_text()) == ("new", "saved since")


def test_a_file_that_only_seems_older_than_a_waiting_save_is_kept(tmp_path, monkeypatch):
    stage = stage_of_another_host(tmp_path, monkeypatch, minutes_old=0)
    stage.flush()
    stage.seal()
    (tmp_path / "weights").write_text("saved since, by a slow clock")
    os.utime(tmp_path / "weights", (1e9, 1e9))
    monkeypatch.setattr(processes, "is_alive", lambda who: False)
    recovery.recover(str(tmp_path))
    assert (tmp_path / "weights").read_text() == "new"
    assert "saved since" in (tmp_path / ".surefoot-aside/earlier/weights").read_text()


def test_a_sealed_save_is_finished_where_listings_lag(drive, monkeypatch):
    stage = stage_of_another_host(drive.path, monkeypatch, minutes_old=65)
    stage.flush()
    stage.seal()
    drive.set(list_lag=60)
    recovery.recover(str(drive.path))
    assert (drive.backing / "weights").read_bytes() == b"new"


def test_deleting_a_folder_that_may_not_be_entered_raises(tmp_path, monkeypatch):
    """Simulated, since no permission stops root."""
    locked, names = tmp_path / "locked", local.SYSTEM.names
    locked.mkdir()
    (locked / "file").touch()

    def guarded(path):
        if path.endswith("locked"):
            raise os_error(errno.EACCES)
        return names(path)

    monkeypatch.setattr(local.SYSTEM, "names", guarded)
    monkeypatch.setattr(local.SYSTEM, "is_read_only", lambda path: path.endswith("locked"))
    with pytest.raises(PermissionError):
        disposal.delete_tree(str(locked))
