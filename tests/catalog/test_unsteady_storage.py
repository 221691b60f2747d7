"""Storage that does not answer has not said "nothing is here". These run on a real FUSE mount."""

import contextlib
import errno
import itertools
import os
import pickle
import shutil
import subprocess

import pytest
from support.clock import set_waits
from support.runs import assert_state_at, litter, resumed_step, state_at, steps_in, train

import surefoot
from surefoot.storage import local, open_store, system


@pytest.fixture(autouse=True)
def no_second_look(no_pauses, monkeypatch):
    """A fault then outlasts every retry, as one of a few seconds would."""
    set_waits(monkeypatch, CALL=0, LISTING_LAG=0)


@pytest.mark.parametrize("only", [["getattr"], ["readdir", "open", "read"]])
def test_a_brief_fault_at_any_instant_deletes_no_acknowledged_checkpoint(drive, only):
    train(first := drive.backing / "first", [1, 2])
    for instant in itertools.count():
        name, acknowledged = f"run{instant}", [1, 2, 4]
        shutil.copytree(first, drive.backing / name)
        with surefoot.Run(drive.path / name, keep=None, background=False) as run:
            run.resume(state_at(0))
            drive.set(fail=errno.EIO, only=only, after=instant, times=2)
            if not run.save(3, state_at(3)).exception():
                acknowledged.append(3)
            struck = drive.heal()
            run.save(4, state_at(4))
        assert set(steps_in(drive.backing / name)) >= set(acknowledged), instant
        if not struck:
            break
    assert instant > 5


@pytest.mark.parametrize("times", [2, 5, None])
def test_resume_under_a_fault_gives_the_newest_step_or_raises(drive, times):
    train(drive.backing / "run", [1, 2])
    for instant in itertools.count():
        with surefoot.Run(drive.path / "run") as run:
            drive.set(fail=errno.EIO, only=["getattr"], after=instant, times=times)
            with contextlib.suppress(surefoot.PathError):
                assert run.resume(state_at(0))[1] == 2, instant
            if not drive.heal():
                break
    assert instant > 10


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOTCONN, errno.ESTALE])
def test_a_stutter_is_waited_for(drive, monkeypatch, code):
    set_waits(monkeypatch, CALL=30)
    train(drive.backing / "run", [1, 2])
    drive.set(fail=code, after=6, times=8)
    assert_state_at(surefoot.load(drive.path / "run"), 2)
    assert drive.heal()


def test_a_folder_that_vanishes_before_resume_is_not_a_fresh_start(tmp_path):
    train(tmp_path / "run", [1, 2])
    with surefoot.Run(tmp_path / "run") as run:
        (tmp_path / "run").rename(tmp_path / "moved")
        with pytest.raises(surefoot.PathError, match="vanished"):
            run.resume(state_at(0))


@pytest.mark.parametrize("folder", ["", "deep/run"])
def test_no_save_is_acknowledged_on_a_bare_mount_point(drive, folder):
    with surefoot.Run(drive.path / folder) as run:
        first = run.save(1, state_at(1)).result()
        drive.unmount()
        with pytest.raises(surefoot.SaveError, match=r"no longer there.*Mount it again"):
            run.save(2, state_at(2)).result()
        for look in (first.load, lambda: run.resume(state_at(0))):
            with pytest.raises(surefoot.PathError, match="no longer there"):
                look()
        assert os.listdir(drive.path) == []
        drive.mount()
        run.save(3, state_at(3)).result()
    assert steps_in(drive.backing / folder) == [1, 3]


def test_nor_on_other_storage_in_its_place(drive):
    with surefoot.Run(drive.path / "run", background=False) as run:
        run.save(1, state_at(1)).result()
        drive.unmount()
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", drive.path], check=True)
        try:
            assert isinstance(run.save(2, state_at(2)).exception(), surefoot.SaveError)
            assert os.listdir(drive.path) == []
        finally:
            subprocess.run(["umount", drive.path], check=True)
        drive.mount()
        run.save(3, state_at(3))


def test_a_folder_that_was_deleted_from_its_mount_is_made_again(drive):
    with surefoot.Run(drive.path / "run", background=False) as run:
        run.save(1, state_at(1))
        shutil.rmtree(drive.backing / "run")
        run.save(2, state_at(2))
    assert steps_in(drive.backing / "run") == [2]


def test_a_pickled_checkpoint_is_not_tied_to_this_hosts_mounts(drive):
    (saved,) = train(drive.path / "run", [1])
    pickled = pickle.dumps(saved)
    drive.unmount()
    shutil.copytree(drive.backing / "run", drive.path / "run")
    assert_state_at(pickle.loads(pickled).load(), 1)


def test_a_mount_point_in_fstab_is_refused_until_it_is_mounted(drive, tmp_path, monkeypatch):
    (tmp_path / "fstab").write_text(f"# a share\r\nhost:/x {drive.path}/ nfs noauto 0 0\r\n")
    monkeypatch.setattr(system, "FSTAB", str(tmp_path / "fstab"))
    train(drive.path / "run", [1])
    drive.unmount()
    for use in (surefoot.Run, surefoot.checkpoints, surefoot.load):
        with pytest.raises(surefoot.PathError, match="nothing is mounted there") as raised:
            use(drive.path / "run")
        assert raised.value.remedy.startswith("Mount it first")
    assert os.listdir(drive.path) == []
    train(tmp_path / "mountain", [1])
    drive.mount()
    assert resumed_step(drive.path / "run") == 1


@pytest.mark.parametrize("point", ["/content/drive", "/Volumes/No Such Disk"])
def test_so_is_a_drive_of_colab_or_macos(point):
    existed = os.path.exists(point)
    if existed and os.path.ismount(point):
        pytest.skip("it is mounted here")
    with pytest.raises(surefoot.PathError, match=f"'{point}' is a mount point"):
        surefoot.Run(f"{point}/runs/a")
    assert os.path.exists(point) == existed


@pytest.mark.portable
@pytest.mark.parametrize("winerror", [15, 53, 67])
def test_a_lost_share_on_windows_is_not_an_empty_folder(disk, winerror):
    def lose(operation, path):
        error = FileNotFoundError(errno.ENOENT, "The network path was not found")
        error.winerror = winerror
        raise error

    train(disk.folder, [1])
    disk.before = lose
    for use in (surefoot.checkpoints, surefoot.load):
        with pytest.raises(surefoot.PathError, match="network path"):
            use(disk.folder)


@pytest.mark.windows
def test_nor_is_a_drive_that_is_not_there():
    with pytest.raises(surefoot.PathError, match="cannot be reached"):
        surefoot.checkpoints("Q:/runs/a")


def test_saves_succeed_where_listings_lag(drive):
    drive.set(list_lag=60)
    train(drive.path / "run", [1, 2, 3], keep=2)
    assert steps_in(drive.backing / "run")[-2:] == [2, 3]
    drive.heal()
    train(drive.path / "run", [4], keep=2)
    assert (steps_in(drive.backing / "run"), litter(drive.backing / "run")) == ([3, 4], [])


@pytest.mark.parametrize("listed", [[], [1]])
def test_a_restart_finds_the_newest_save_that_listings_do_not_show_yet(drive, listed):
    train(drive.backing / "run", listed)
    drive.set(list_lag=60)
    train(drive.path / "run", [2, 3])
    assert resumed_step(drive.path / "run") == surefoot.load(drive.path / "run")["seen"] == 3
    train(drive.path / "run", [4])
    assert steps_in(drive.backing / "run") == [*listed, 2, 3, 4]


def test_an_answer_from_the_bare_mount_point_is_void_even_if_the_mount_is_back_at_once(
    drive, monkeypatch
):
    train(drive.path / "run", [1])
    store, mount_of = open_store(drive.path / "run"), local.SYSTEM.mount_of

    def remount_after_the_look(path):
        mount = mount_of(path)
        # A thread that an earlier test left may look too, and its mount would outlive this test.
        if path.startswith(str(drive.path)) and not os.path.ismount(drive.path):
            drive.mount()
        return mount

    drive.unmount()
    monkeypatch.setattr(local.SYSTEM, "mount_of", remount_after_the_look)
    assert "checkpoint" in store.list()


def test_resume_waits_for_the_listing_where_the_state_file_cannot_help(drive, monkeypatch):
    (drive.backing / "checkpoint").mkdir()
    drive.set(list_lag=1)
    train(drive.path, [100, 200], resume=False)
    set_waits(monkeypatch, LISTING_LAG=120)
    assert resumed_step(drive.path) == 200


def test_a_watcher_of_every_checkpoint_skips_none_that_are_not_listed_yet(drive):
    train(drive.backing, [1])
    drive.set(list_lag=60)
    train(drive.path, [2, 3])
    seen = [each.step for each in surefoot.watch(drive.path, every=True, name="a", timeout=0)]
    drive.heal()
    seen += [each.step for each in surefoot.watch(drive.path, every=True, name="a", timeout=0)]
    assert seen == [1, 2, 3]


@pytest.mark.parametrize("point", ["/content", "/Volumes"])
def test_a_folder_that_holds_the_usual_mount_points_may_be_a_mount_itself(point):
    assert system.System().unmounted(f"{point}/drive/run", system.Mount(point)) is None
