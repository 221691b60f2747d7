"""What a script's mirror holds, keeps and gives to a new machine, one copy at a time."""

import errno
import itertools
import os
import pickle
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from support.clock import Clock, length_of, set_waits
from support.mirrored import Machine, contents
from support.protected import wait_until

import surefoot
from surefoot.formats import seals
from surefoot.protection.mirror import records
from surefoot.storage import local, open_store, pinned_files

portable = pytest.mark.portable
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs links, modes and /proc")
RELEASED = Path(__file__).parents[1] / "fixtures/script-mirror-1/sealed"
LARGE = "x" * 100_000  # Such a file is pinned by a descriptor.


@pytest.fixture
def mirror(tmp_path):
    return tmp_path / "mirror"


@pytest.fixture
def start(tmp_path, mirror):
    """Starts a run on the machine of that name, or on a new one."""
    numbers = itertools.count()
    return lambda name=None: Machine(tmp_path / (name or f"new-{next(numbers)}"), mirror)


def aside(folder):
    shelves = sorted(folder.glob(".surefoot-aside/kept-*"))
    return [contents(shelf) for shelf in shelves]


def flip(path):
    status, data = path.stat(), path.read_bytes()
    path.write_bytes(bytes([data[0] ^ 0xFF]) + data[1:])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def a_minute_later(monkeypatch):
    Clock(monkeypatch, running=True).advance(60)


# Instants


@portable
def test_a_checkpoint_of_several_files_is_dropped_only_with_the_script(start):
    first = start().write({"step-1/rank0.pkl": 1, "step-1/rank1.pkl": 1}).copy()
    first.write({"step-2/rank0.pkl": 2}).copy()
    assert start().files() == first.files()
    first.write({"step-2/rank1.pkl": 2, "step-1/rank0.pkl": None, "step-1/rank1.pkl": None}).copy()
    assert start().files() == {"step-2/rank0.pkl": 2, "step-2/rank1.pkl": 2}


@portable
def test_a_model_waits_for_its_optimizer_but_not_for_ever(start, monkeypatch):
    first = start().write({"model.pkl": 1, "optimizer.pkl": 1}).copy()
    first.write({"model.pkl": 2, "latest.txt": "2"}).copy()
    assert start().files() == {"model.pkl": 1, "optimizer.pkl": 1}
    first.write({"optimizer.pkl": 2}).copy()
    assert start().files() == {"model.pkl": 2, "optimizer.pkl": 2, "latest.txt": "2"}
    first.write({"model.pkl": 3}).copy()
    a_minute_later(monkeypatch)
    assert start().files() != first.copy().files() == start().files()


@portable
def test_logs_follow_while_a_save_is_waited_for(start, monkeypatch):
    first = start().write({"model.pkl": 1, "optimizer.pkl": 1}).copy()
    Clock(monkeypatch, running=True).advance(30)
    first.write({"model.pkl": 2, "train.log": "2"}).copy()
    assert start().files() == {"model.pkl": 1, "optimizer.pkl": 1, "train.log": "2"}


@portable
def test_a_save_between_the_look_and_the_pin_is_not_mixed_in(start, monkeypatch):
    first, add = start().write({"a.pkl": 1, "b.pkl": 1}), pinned_files.Pins.add

    def add_and_save(pins, name, copy):
        add(pins, name, copy=copy)
        first.write({"a.pkl": 2, "b.pkl": 2})

    with monkeypatch.context() as patch:
        patch.setattr(pinned_files.Pins, "add", add_and_save)
        first.copy()
    assert start().files() == {}
    assert first.copy().files() == start().files()


@portable
def test_a_slow_copy_finishes_though_the_script_saves_and_prunes(start, monkeypatch):
    first = start().write({"last.bin": LARGE, "step-1.pkl": 1})
    send = first.mirror.send

    def save_and_send(*arguments):
        first.write({"last.bin": LARGE + "2", "step-1.pkl": None, "step-2.pkl": 2})
        send(*arguments)

    monkeypatch.setattr(first.mirror, "send", save_and_send)
    first.copy()
    assert start().files() == {"last.bin": LARGE, "step-1.pkl": 1}


@portable
def test_a_file_that_is_always_written_into_during_the_copy_arrives(start, monkeypatch):
    first, letters = start().write({"state.dat": LARGE}), iter("abcdef")
    send = first.mirror.send

    def overwrite_and_send(*arguments):
        (first.out / "state.dat").write_text(next(letters) * len(LARGE))
        send(*arguments)

    monkeypatch.setattr(first.mirror, "send", overwrite_and_send)
    first.copy().copy()
    assert len({*start().files()["state.dat"]}) == 1


@portable
def test_a_full_local_disk_does_not_stop_the_copying(start, monkeypatch):
    first = start().write({"last.pkl": 1})
    with monkeypatch.context() as patch:
        patch.setattr(local.LocalStore, "replace", Mock(side_effect=OSError(errno.ENOSPC, "full")))
        assert first.end() == []
    assert start().files() == {"last.pkl": 1}


@portable
@pytest.mark.parametrize("left", ["last/.surefoot-unsealed", ".surefoot-0123abcd/x"])
def test_a_save_that_stays_open_blocks_nothing_for_good(start, monkeypatch, left):
    first = start("a").write({"last/model.pkl": 1, "step-1.pkl": 1}).copy()
    first.write({left: "", "step-1.pkl": None, "step-2.pkl": 2})
    if "unsealed" in left:  # The earlier set has been moved away, and the new one is partial.
        first.write({"last/model.pkl": None, "last/half.pkl": 2})
    first.copy()
    assert start().files() == {"last/model.pkl": 1, "step-1.pkl": 1}
    a_minute_later(monkeypatch)
    first.copy()
    assert start().files() == {"last/model.pkl": 1, "step-2.pkl": 2}
    start("a").write({"step-2.pkl": None, "step-3.pkl": 3}).copy()  # The next run does not wait.
    assert start().files() == {"last/model.pkl": 1, "step-3.pkl": 3}


@portable
def test_an_unfinished_save_gives_way_to_one_that_was_finished_elsewhere(start):
    first = start("a").write({"step-1/model.pkl": 1}).copy()
    first.write({"step-2/.surefoot-unsealed": "", "step-2/half.pkl": 2}).end()
    second = start().write({"step-2/model.pkl": 2}).copy()
    assert start("a").files() == second.files()
    assert aside(first.out) == [{"step-2/half.pkl": 2}]


@linux
def test_a_file_that_is_kept_open_follows_as_a_log_does(start, monkeypatch):
    set_waits(monkeypatch, MIRROR_LOG=0)
    first = start().write({"last.pkl": 1})
    with open(first.out / "episodes.bin", "ab", buffering=0) as file:
        for text in ("a", "ab"):
            file.write(text[-1].encode())
            first.copy()
            assert start().files() == {"last.pkl": 1, "episodes.bin": text}


@linux
def test_a_slow_save_in_place_does_not_replace_a_whole_one(start, monkeypatch):
    first = start().write({"weights.dat": "whole"}).copy()
    with open(first.out / "weights.dat", "wb", buffering=0) as file:
        file.write(b"half of it")
        first.copy()
        a_minute_later(monkeypatch)
        first.copy()
        assert start().files() == {"weights.dat": "whole"}


@portable
def test_a_file_that_a_kill_cut_short_is_not_the_last_word(start):
    (first := start("a")).out.mkdir()
    np.save(path := first.out / "last.npy", np.arange(100))
    first.copy()
    os.truncate(path, 200)
    assert first.end() == ["last.npy"]
    for machine in (start(), start("a")):
        assert np.load(machine.out / "last.npy").tolist() == [*range(100)]
    assert (first.out / ".surefoot-aside/kept-1/last.npy").stat().st_size == 200


@linux
def test_pins_are_let_go_when_the_disk_needs_their_room(tmp_path, monkeypatch):
    (tmp_path / "old.bin").write_text(LARGE)
    monkeypatch.setattr(local.LocalStore, "free_space", lambda _: 1000)
    with pinned_files.Pins(open_store(tmp_path), gives_way=True) as pins:
        pins.add("old.bin")
        assert b"".join(pins.chunks("old.bin")) == LARGE.encode()
        time.sleep(3 * length_of("MIRROR_ROOM_POLL"))
        assert not pins.gave_way  # It would free nothing.
        (tmp_path / "old.bin").unlink()
        wait_until(lambda: pins.gave_way)
        with pytest.raises(pinned_files.ChangedError):
            next(pins.chunks("old.bin"))


class Lost(BaseException):
    pass


@portable
def test_a_machine_lost_at_any_step_leaves_the_old_generation_or_the_new(tmp_path, monkeypatch):
    old = {"model.pkl": 1, "optimizer.pkl": 1, "step-1/a.pkl": 1}
    new = {"model.pkl": 2, "optimizer.pkl": 2, "step-2/a.pkl": 2}
    seen = []
    for steps in itertools.count():
        mirror, left = tmp_path / f"{steps}/mirror", iter(range(steps))
        first = Machine(mirror.parent / "first", mirror).write(old).copy()

        def counted(call, left=left):
            def step(*arguments, **options):
                if next(left, None) is None:
                    raise Lost
                return call(*arguments, **options)

            return step

        with monkeypatch.context() as patch:
            for name in ("create", "rename", "delete"):
                patch.setattr(first.mirror.store, name, counted(getattr(first.mirror.store, name)))
            try:
                first.write({**new, "step-1/a.pkl": None}).end()
                break
            except Lost:
                pass
        second = Machine(mirror.parent / "second", mirror)
        seen.append([old, new].index(received := second.files()))
        second.write({"model.pkl": 3}).end()
        assert contents(mirror) == received | {"model.pkl": 3} and aside(mirror) == []
    assert seen == sorted(seen) and {*seen} == {0, 1}


# Links and modes


@linux
def test_links_and_modes_reach_the_next_machine(start, mirror, tmp_path):
    first = start().write({"step-1/state.pkl": 1, "token.json": "{}", "run.sh": "true"})
    (tmp_path / "base.pkl").write_bytes(pickle.dumps(0))
    links = {"latest": "step-1", "best": first.out / "step-1", "base.pkl": tmp_path / "base.pkl"}
    for name, target in (links | {"outside": tmp_path}).items():
        (first.out / name).symlink_to(target)
    (first.out / "token.json").chmod(0o600)
    first.copy()
    (first.out / "run.sh").chmod(0o750)
    assert first.end() == []
    out = start().out
    assert [os.readlink(out / name) for name in ("latest", "best")] == ["step-1"] * 2
    assert contents(out)["base.pkl"] == 0 and not os.path.lexists(out / "outside")
    for folder in (out, mirror):
        modes = [stat.S_IMODE((folder / name).stat().st_mode) for name in ("token.json", "run.sh")]
        assert modes == [0o600, 0o750]


@portable
@pytest.mark.parametrize("link", ["..", "../x", "/etc", "a/../..", "C:/x", ".surefoot-aside"])
def test_a_record_cannot_hold_a_link_that_leads_out(start, mirror, link):
    first = start().write({"last.pkl": 1}).copy()
    entry = records.Entry(records.Version(0, 0, link), 0.0)
    first.mirror.commit(first.mirror.record._replace(files={"latest": entry}))
    with pytest.raises(surefoot.PathError, match="outside the folder"):
        start()


@linux
def test_a_link_in_the_mirror_leads_no_write_outside(start, mirror, tmp_path):
    first = start().write({"step/a.pkl": 1}).copy()
    (mirror / "step").rename(tmp_path / "elsewhere")
    (mirror / "step").symlink_to(tmp_path / "elsewhere")
    first.write({"step/a.pkl": None, "step/b.pkl": 2}).end()
    assert contents(tmp_path / "elsewhere") == {"a.pkl": 1}
    assert start().files() == {"step/b.pkl": 2}


# What is deleted


@portable
def test_a_deletion_waits_for_a_new_checkpoint(start, mirror):
    first = start().write({"step-1.pkl": 1, "config.json": "{}"}).copy()
    first.write({"step-1.pkl": None, "config.json": None, "plot.png": "p", "x.lock": "1"}).end()
    assert {"step-1.pkl", "config.json"} < contents(mirror).keys()
    first.write({"unlike-any-other.pt": "2"}).end()
    assert contents(mirror) == first.files()


@portable
def test_what_went_between_runs_is_not_deleted(start, mirror):
    start("a").write({"step-9.pkl": 9}).copy().write({"step-9.pkl": None, "base.pkl": 0})
    start("a").end()
    assert start().files() == {"base.pkl": 0} and contents(mirror)["step-9.pkl"] == 9


@portable
def test_files_that_were_found_are_never_deleted_or_overwritten(start, mirror):
    found = {"notes.txt": "what I tried", "step-900.pkl": "last year", "last.pkl": "mine"}
    mirror.mkdir()
    for name, text in found.items():
        (mirror / name).write_text(text)
    first = start()
    assert first.files() == found
    (mirror / "step-1.pkl").write_text("put there since")
    first.write({"notes.txt": None, "step-900.pkl": None, "last.pkl": 1, "step-1.pkl": 1}).end()
    assert contents(mirror) == found | first.files()
    assert aside(mirror) == [{"last.pkl": "mine", "step-1.pkl": "put there since"}]
    assert start().files() == first.files()


@portable
@pytest.mark.parametrize("name", ["config.json", "config.yaml"])
def test_an_edit_in_the_mirror_is_the_users(start, mirror, name):
    first = start("a").write({name: '{"lr": 0.1}', "last.pkl": 1}).copy()
    (mirror / name).write_text('{"lr": 0.2}')
    os.utime(mirror / name, (time.time() + 5,) * 2)
    assert start().files()[name] == '{"lr": 0.2}'
    first.write({"last.pkl": 2}).end()
    again = start("a")
    assert again.files() == {name: '{"lr": 0.2}', "last.pkl": 2}
    again.write({name: '{"lr": 0.3}'}).end()
    assert aside(mirror) == [{name: '{"lr": 0.2}'}]


@portable
@pytest.mark.parametrize("then", ["lr 3", None])
def test_an_edit_that_keeps_the_size_and_the_time_is_not_lost(start, mirror, then):
    first = start().write({"notes.txt": "lr 1", "last.pkl": 1}).copy()
    status = (path := mirror / "notes.txt").stat()
    path.write_text("lr 2")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    first.write({"notes.txt": then, "last.pkl": 2}).end()
    assert aside(mirror) == [{"notes.txt": "lr 2"}]


# Damage


@portable
@pytest.mark.parametrize("harm", [flip, Path.unlink])
def test_a_harmed_file_never_costs_its_neighbours(start, mirror, harm, caplog):
    start("a").write({"step-1/model.pkl": 1, "step-1/optimizer.pkl": 1}).end()
    harm(mirror / "step-1/optimizer.pkl")
    second = start()
    assert second.files() == {"step-1/model.pkl": 1} and "not brought back" in caplog.text
    assert second.end() == [] and (mirror / "step-1/model.pkl").exists()
    start("a").end()  # It still has the file, and mends the mirror.
    assert start().files() == {"step-1/model.pkl": 1, "step-1/optimizer.pkl": 1}


@portable
def test_an_old_machine_keeps_its_checkpoint_if_the_successor_is_damaged(start, mirror):
    start("a").write({"step-1.pkl": 1}).end()
    start().write({"step-1.pkl": None, "step-2.pkl": 2}).end()
    flip(mirror / "step-2.pkl")
    with pytest.raises(surefoot.DamagedError, match="nothing whole"):
        start()
    assert start("a").files() == {"step-1.pkl": 1}


@portable
def test_a_late_upload_is_taken_only_as_a_whole_save(start, mirror):
    first = start().write({"model.pkl": 1, "optimizer.pkl": 1}).copy()
    first.write({"model.pkl": 20000, "optimizer.pkl": 20000}).end()
    (mirror / "model.pkl").write_bytes(pickle.dumps(1))
    with pytest.raises(surefoot.DamagedError):
        start()
    (mirror / "optimizer.pkl").write_bytes(pickle.dumps(1))
    assert start().files() == {"model.pkl": 1, "optimizer.pkl": 1}


@portable
def test_a_damaged_file_of_a_set_does_not_pass_for_a_deleted_one(start, mirror):
    shutil.copytree(RELEASED / "mirror", mirror)
    flip(mirror / "checkpoint-2/weights.bin")
    for _ in range(2):
        machine = start("a")
        assert machine.files() == {"checkpoint-2/state.json": "2", "checkpoint-2/weights.bin": ""}
        assert machine.end() == []
    assert (mirror / "checkpoint-2/weights.bin").stat().st_size == 1


@portable
def test_a_set_that_fails_its_seal_replaces_nothing(start, mirror):
    first = start().write({"step-1.pkl": 1}).copy()
    shutil.copytree(RELEASED / "out/checkpoint-1", first.out / "checkpoint-1")
    first.write({"step-1.pkl": None, "checkpoint-1/weights.bin": "7"}).end()
    assert contents(mirror)["step-1.pkl"] == 1


# Several runs


@portable
def test_the_run_that_started_last_owns_the_mirror_once_it_saves(start, mirror):
    start().write({"last.pkl": 10}).end()
    preempted, successor = start(), start()
    assert preempted.write({"last.pkl": 11, "step-11/a.pkl": 11}).end() == []
    assert start().files()["last.pkl"] == 11
    assert successor.write({"last.pkl": 20}).end() == []
    assert aside(mirror) == [{"last.pkl": 11, "step-11/a.pkl": 11}]
    for step in (12, 13):
        assert preempted.write({"last.pkl": step}).end() == []
    assert aside(mirror)[1:] == [{"last.pkl": 13, "step-11/a.pkl": 11}]
    assert start().files() == contents(mirror) == {"last.pkl": 20}


@portable
def test_a_later_run_that_only_looks_takes_nothing_over(start, mirror):
    trainer = start().write({"step-1.pkl": 1}).copy()
    evaluator = start()
    trainer.write({"step-1.pkl": None, "step-2.pkl": 2}).copy()
    evaluator.write({"scores.json": "[1]"}).end()
    trainer.write({"step-2.pkl": None, "step-3.pkl": 3}).end()
    assert start().files() == {"step-3.pkl": 3, "scores.json": "[1]"} and aside(mirror) == []


@portable
def test_ranks_that_share_a_folder_are_one_run(start, mirror):
    ranks = [start("a"), start("a")]
    for step in range(4):
        ranks[step % 2].write({"last.pkl": step}).end()
    assert contents(mirror) == {"last.pkl": 3} and aside(mirror) == []


@portable
def test_a_released_mirror_of_sets_opens_and_loses_nothing(start, mirror, tmp_path):
    shutil.copytree(RELEASED / "mirror", mirror)
    shutil.copytree(RELEASED / "out", tmp_path / "a")  # It is one save behind.
    for machine in (start(), start("a")):
        assert machine.files() == contents(RELEASED / "mirror")
        assert seals.read_seal(open_store(machine.out / "checkpoint-2"))
    shutil.rmtree(machine.out / "checkpoint-2")
    machine.write({"last.pkl": 3}).end()
    assert start().files() == {"last.pkl": 3} and (mirror / "checkpoint-2/weights.bin").exists()


@portable
def test_a_released_mirror_that_was_killed_half_way_opens(start, mirror):
    shutil.copytree(RELEASED.parent / "mirror", mirror)
    (mirror / records.RECORDS / "00000004.json").unlink()  # The one before has last.pkl staged.
    (mirror / records.INCOMING).mkdir()
    (mirror / "last.pkl").rename(mirror / records.INCOMING / "07f44bf7bab2b056")
    (mirror / "last.pkl").write_bytes(pickle.dumps(1))
    first = start()
    assert first.files() == {"last.pkl": 2}
    assert first.write({"last.pkl": 3}).end() == [] and start().files() == {"last.pkl": 3}


@linux
@pytest.mark.parametrize("kind", ["sshfs", "rclone"])
def test_a_real_mount_serves_as_a_mirror(tmp_path, kind):
    from support.real_mounts import served

    with served(kind, tmp_path) as server:
        for step in (1, 2):
            machine = Machine(tmp_path / f"out-{step}", mirror := server.mount().path / "run")
            if step > 1:
                assert machine.files() == {"last.pkl": 1, "step-1/model.bin": LARGE}
                machine.write({"step-1/model.bin": None})
            assert machine.write({"last.pkl": step, f"step-{step}/model.bin": LARGE}).end() == []
        assert contents(mirror) == machine.files() and aside(mirror) == []


@linux
def test_ten_times_the_files_take_ten_times_the_calls(tmp_path):
    """Counted and not timed. Work within one call is left to the benchmark."""
    code = """if True:
        import cProfile, pathlib, sys
        from support.mirrored import Machine
        for count in (10, 30, 300):
            top = pathlib.Path(sys.argv[1], str(count))
            first = Machine(top / "a", top / "mirror").write({f"{n}.pkl": n for n in range(count)})
            with cProfile.Profile() as profile:
                first.copy(), Machine(top / "b", top / "mirror")
            print(sum(each.callcount for each in profile.getstats()))
    """
    _, few, many = map(int, subprocess.check_output([sys.executable, "-c", code, tmp_path]).split())
    assert many < 11 * few
