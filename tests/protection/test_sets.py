"""The mechanism of sealed sets, with no library on top."""

import contextlib
import errno
import itertools
import json
import os
import random
import shutil
import threading

import numpy as np
import pytest
import safetensors.numpy
from support.protected import names_in
from support.runs import flip
from support.simulated_disk import Crash, SimulatedDisk, os_error

import surefoot
from surefoot.codec import seal as codec
from surefoot.codec.wire import MalformedError, NewerFormatError
from surefoot.formats import seals
from surefoot.protection import sets
from surefoot.protection.session import session
from surefoot.protection.sets import seal as sealing
from surefoot.protection.sets import verify
from surefoot.storage import local, processes, retry

# The first version of the seal, which every later release must read.
RELEASED = (
    b'{"version": 1, "save": "00ff", "modified": 1.5, "files": {"a/b.bin": [9, 3808858755]}, '
    b'"crc32c": 3278512649}\n'
)
OLD = {"a.bin": b"1" * 50, "stale.bin": b"1" * 50, "sub/c.json": b"1", "ignored.bin": b"1" * 50}
NEW = {"a.bin": b"2" * 50, "new.bin": b"2" * 50, "sub/c.json": b"2"}


@pytest.fixture(autouse=True)
def _small_files_count_as_large(monkeypatch):
    monkeypatch.setattr(sealing, "_COPIED_SIZE", 10)
    monkeypatch.setattr(verify, "_whole", {})


def write(folder, contents):
    """As a library would: in place, unflushed, and deleting a shard that it no longer needs."""
    store = session.disk.child(str(folder))
    store.delete("stale.bin")
    for name, data in contents.items():
        store.delete(name)
        store.write(name, data, flush=False)


def save(folder, contents, **options):
    with sets.writing(folder, "test", **options):
        write(folder, contents)


def held(folder):
    store = session.disk.child(str(folder))
    names = [name for name, is_folder in store.walk() if not is_folder and ".surefoot" not in name]
    return {name: store.read(name, 1000) for name in names}


def power_cuts(monkeypatch, prepare, work, policies):
    """Restarts from a cut at each operation of `work`, and yields whether it had ended."""
    monkeypatch.setattr(sealing, "_CHECKSUM_THREADS", 0)
    monkeypatch.setattr(sealing, "_TOUCH_SECONDS", 1000)
    monkeypatch.setattr(retry, "PATIENCE_SECONDS", 0)
    for number in itertools.count():
        monkeypatch.setattr(local, "SYSTEM", disk := SimulatedDisk())
        prepare()
        disk.clock += 1

        def cut(operation, path, left=[number]):  # noqa: B006
            left[0] -= operation not in ("stat", "scan", "open_existing")
            if left[0] < 0:
                raise Crash

        disk.before = cut
        with contextlib.suppress(Crash):
            work()
        has_ended = not disk.crashed
        for survives in policies:
            monkeypatch.setattr(local, "SYSTEM", disk.restarted(survives))
            verify._whole.clear()
            yield has_ended
        if has_ended:
            return


ALL_OR_NOTHING = [lambda: True, lambda: False]


@pytest.mark.parametrize("moves", [True, False])
def test_a_power_cut_at_any_step_leaves_the_old_set_or_the_new(monkeypatch, moves):
    # The simulated disk may lose half of a rename between two folders, which no journal does.
    dice = random.Random(0)
    policies = ALL_OR_NOTHING + [lambda: dice.random() < 0.5] * (not moves)
    monkeypatch.setattr(sealing, "_COPIED_SIZE", 10 if moves else 100)
    new, outcomes = {**NEW, "ignored.bin": OLD["ignored.bin"]}, []
    for has_ended in power_cuts(
        monkeypatch, lambda: save("/run", OLD), lambda: save("/run", NEW), policies
    ):
        assert sets.newest(["/run"]) == "/run"
        assert held("/run") in ([new] if has_ended else [OLD, new])
        outcomes.append(held("/run") == OLD)
        if len(outcomes) % 5 == 0:
            save("/run", NEW)
            assert held("/run") == new and sets.newest(["/run"])
    assert outcomes.count(True) > 50


def test_a_power_cut_while_going_back_loses_nothing(monkeypatch):
    def interrupted():
        save("/run", OLD)
        local.SYSTEM.clock += 1
        opened = sets.begin("/run", "test")
        write("/run", NEW)
        opened._save.let_go()
        sets._open.clear()

    for _ in power_cuts(monkeypatch, interrupted, lambda: sets.recover("/run"), ALL_OR_NOTHING):
        assert sets.newest(["/run"]) and held("/run") == OLD


def test_a_folder_that_is_half_pruned_is_never_whole(monkeypatch):
    dice = random.Random(0)
    policies = ALL_OR_NOTHING + [lambda: dice.random() < 0.5] * 6
    for _ in power_cuts(
        monkeypatch, lambda: save("/run", OLD), lambda: sets.prune("/run"), policies
    ):
        assert not session.disk.find("/run") or not sets.whole(["/run"]) or held("/run") == OLD


def test_an_error_of_storage_is_never_damage(monkeypatch):
    monkeypatch.setattr(retry, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(local, "SYSTEM", disk := SimulatedDisk())
    save("/1", OLD)
    save("/2", NEW)
    verify._whole.clear()

    def fail(operation, path):
        if operation == "open_existing" and path == "/2/a.bin":
            raise os_error(errno.EIO, path)

    disk.before = fail
    with pytest.raises(surefoot.PathError):
        sets.newest(["/1", "/2"])
    assert sets.whole(["/1", "/2"]) == ["/1"] and not sets.is_broken("/2")


def test_a_failed_flush_is_an_error_and_the_old_set_stands(monkeypatch):
    monkeypatch.setattr(local, "SYSTEM", disk := SimulatedDisk())
    save("/run", OLD)
    disk.clock += 1

    def fail(operation, path):
        if operation == "flush" and path == "/run/new.bin":
            raise os_error(errno.ENOSPC)

    disk.before = fail
    with pytest.raises(surefoot.SaveError):
        save("/run", NEW)
    assert held("/run") == OLD


@pytest.mark.portable
def test_a_set_is_only_the_files_of_its_call(tmp_path):
    save(tmp_path, {"other.pt": b"0"}, files=["other.pt"])
    save(tmp_path, OLD, files=["*.bin", "sub/**"])
    with pytest.raises(ZeroDivisionError), sets.writing(tmp_path, "test", files=["*.bin"]):
        assert sets.is_inside(tmp_path / "a.bin") and not sets.is_inside(tmp_path / "log.txt")
        write(tmp_path, {"a.bin": b"2", "new.bin": b"2", "log.txt": b"a line"})
        raise ZeroDivisionError
    assert held(tmp_path) == {**OLD, "log.txt": b"a line", "other.pt": b"0"}
    assert set(json.loads((tmp_path / codec.SEAL).read_bytes())["files"]) == {*OLD, "other.pt"}
    assert not sets.is_inside(tmp_path / "a.bin")


def test_a_linked_file_is_not_to_be_written_in_place(tmp_path):
    save(tmp_path, {"model.safetensors": b"1" * 50})
    with sets.writing(tmp_path, "test"):
        assert (tmp_path / "model.safetensors").read_bytes() == b"1" * 50
        assert not sets.is_inside(tmp_path / "model.safetensors")
        assert sets.is_inside(tmp_path / "new.safetensors")


def test_a_call_that_fails_before_it_writes_leaves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError), sets.writing(tmp_path / "new", "test"):
        raise ZeroDivisionError
    assert names_in(tmp_path) == []


@pytest.mark.portable
def test_a_copy_is_checked_like_its_original(tmp_path):
    save(tmp_path / "a", OLD)
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    os.utime(copy / codec.SEAL, (moment := os.path.getmtime(copy / "a.bin") - 5, moment))
    assert sets.newest([copy]) == copy
    flip(copy / "a.bin", 3)
    assert sets.newest([tmp_path / "a", copy]) == tmp_path / "a"


@pytest.mark.parametrize("text", [b"", b"{", b"\0"])
def test_text_that_no_longer_parses_is_damage(tmp_path, text):
    save(tmp_path, OLD)
    (tmp_path / "sub/c.json").write_bytes(text)
    with pytest.raises(surefoot.DamagedError, match=r"c\.json"):
        sets.require(tmp_path)


def pretrained(folder, value):
    (folder / "config.json").write_text(json.dumps({"value": value}))
    safetensors.numpy.save_file({"w": np.full(9, value)}, folder / "model.safetensors")


@pytest.mark.parametrize(("later", "expected"), [(0, 1), (60, 2)])
def test_a_plain_save_that_came_after_a_kill_is_not_undone(tmp_path, later, expected):
    with sets.writing(tmp_path, "test"):
        pretrained(tmp_path, 1)
    opened = sets.begin(tmp_path, "test")
    opened._save.let_go()
    sets._open.clear()
    pretrained(tmp_path, 2)
    for name in ("config.json", "model.safetensors"):
        os.utime(tmp_path / name, (moment := os.path.getmtime(tmp_path / name) + later, moment))
    if not later:
        with pytest.raises(surefoot.DamagedError, match="its save has not finished"):
            surefoot.load(tmp_path)
    sets.recover(tmp_path)
    assert surefoot.load(tmp_path)["model"]["w"][0] == expected


def test_a_writer_on_another_host_is_left_alone_while_it_touches_its_marker(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "is_alive", lambda who: None)
    monkeypatch.setattr(sealing, "_TOUCH_SECONDS", 0.01)
    save(tmp_path, OLD)
    opened = sets.begin(tmp_path, "test")
    sets._open.clear()
    write(tmp_path, NEW)
    sets.recover(tmp_path)
    assert held(tmp_path)["a.bin"] == NEW["a.bin"]
    opened._save.let_go()
    monkeypatch.setattr(sealing, "_SILENT_SECONDS", 0.0)
    sets.recover(tmp_path)
    assert held(tmp_path) == OLD


def test_two_writers_at_once_get_no_seal_that_the_slower_would_break(tmp_path):
    save(tmp_path, OLD)
    with sets.writing(tmp_path, "test") as first:
        sets._open.clear()
        save(tmp_path, NEW)
        sets._open.append(first)
        write(tmp_path, NEW)
    assert not any(".surefoot" in name for name in names_in(tmp_path))


def test_nodes_with_their_own_disks_agree(tmp_path):
    barrier, values, answers = threading.Barrier(2, timeout=30), [None, None], []

    def node(rank):
        def gather(value):
            values[rank] = value
            barrier.wait()
            everyones = list(values)
            barrier.wait()
            return everyones

        answers.append(sets.newest(["1", "2"], workers=sets.Workers(True, gather)))

    for name, step in itertools.product(("node0", "node1"), "12"):
        save(tmp_path / name / step, OLD)
    flip(tmp_path / "node1/2/a.bin", 0)
    with pytest.MonkeyPatch.context() as patch:
        here = lambda text: str(tmp_path / threading.current_thread().name / text)  # noqa: E731
        patch.setattr(sets.destinations, "absolute", here)
        threads = [threading.Thread(target=node, args=[n], name=f"node{n}") for n in (0, 1)]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
    assert answers == ["1", "1"]


def test_a_released_seal_is_still_read(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/b.bin").write_bytes(b"123456789")
    (tmp_path / codec.SEAL).write_bytes(b"\xef\xbb\xbf" + RELEASED.replace(b"\n", b"\r\n"))
    store = session.disk.child(str(tmp_path))
    seals.verify(store, seal := seals.in_force(store))
    assert codec.encode(seal) == RELEASED


def test_a_seal_that_is_changed_later_or_hostile_is_refused(monkeypatch):
    for position in range(len(RELEASED) - 1):
        with pytest.raises(MalformedError):
            codec.decode_seal(RELEASED[:position] + b"#" + RELEASED[position + 1 :])
    for name in ("../x", "/x", "a\\..\\..\\x", "C:x"):
        with pytest.raises(MalformedError):
            codec.decode_unsealed(codec.encode(codec.Unsealed("", None, [], {name: (1, 1)}, True)))
    with monkeypatch.context() as patch:
        patch.setattr(codec, "VERSION", 2)
        later = codec.encode(codec.Seal("", 0, {}))
    with pytest.raises(NewerFormatError):
        codec.decode_seal(later)
