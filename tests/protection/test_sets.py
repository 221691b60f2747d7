"""The mechanism of sealed sets, with no library on top."""

import contextlib
import errno
import itertools
import json
import os
import random
import shutil
import subprocess
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support.clock import set_waits
from support.protected import names_in
from support.runs import flip
from support.simulated_disk import Crash, SimulatedDisk, os_error

import surefoot
from surefoot.codec import seal as codec
from surefoot.codec.wire import MalformedError, NewerFormatError
from surefoot.formats import seals
from surefoot.protection import sets
from surefoot.protection.session import session
from surefoot.protection.sets import begin, choose
from surefoot.protection.sets import seal as sealing
from surefoot.storage import local, processes

# The first version of the seal, which every later release must read.
RELEASED = (
    b'{"version": 1, "save": "00ff", "modified": 1.5, "files": {"a/b.bin": [9, 3808858755]}, '
    b'"crc32c": 3278512649}\n'
)
OLD = {"a.bin": b"1" * 50, "stale.bin": b"1" * 50, "sub/c.json": b"1", "ignored.bin": b"1" * 50}
NEW = {"a.bin": b"2" * 50, "new.bin": b"2" * 50, "sub/c.json": b"2"}


FILES = ["*.bin", "sub/**"]


def forget_checks():
    session.verified_files.clear()
    session.sealed.clear()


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


def save_staged(folder, contents):
    sets.save_staged(folder, "test", lambda to: write(to, contents), files=FILES, needs=["a.bin"])


def cut_off(folder, work, **options):
    """A save by a process that is gone."""
    with contextlib.suppress(Crash), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sealing.Save, "abandon", lambda *_: None)
        with sets.writing(folder, "test", **options):
            work()
            raise Crash


def everything_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def held(folder):
    store = session.disk.child(str(folder))
    names = [name for name, is_folder in store.walk() if not is_folder and ".surefoot" not in name]
    return {name: store.read(name, 1000) for name in names}


def power_cuts(monkeypatch, prepare, work, policies):
    """Restarts from a cut at each operation of `work`, and yields whether it had ended."""
    monkeypatch.setattr(sealing, "_THREADS", 1)
    set_waits(monkeypatch, CALL=0)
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
            forget_checks()
            session.recovered_folders.clear()
            session.backlog.jobs.clear()
            yield has_ended
        if has_ended:
            return


ALL_OR_NOTHING = [lambda: True, lambda: False]


def test_a_power_cut_at_any_step_leaves_the_old_set_or_the_new(monkeypatch):
    # Plain Python would have left what the new save does not write.
    new, outcomes = OLD | NEW, []
    for has_ended in power_cuts(
        monkeypatch,
        lambda: save("/run", OLD),
        lambda: save("/run", NEW, files=FILES),
        ALL_OR_NOTHING,
    ):
        if len(outcomes) % 5 == 4:
            save("/run", NEW, files=FILES)
            assert held("/run") == new and sets.newest(["/run"])
        sets.settle("/run")
        assert sets.newest(["/run"]) == "/run"
        assert held("/run") in ([new] if has_ended else [OLD, new])
        outcomes.append(held("/run") == OLD)
    assert outcomes.count(True) > 50


@pytest.mark.parametrize("earlier", [OLD, {}], ids=["again", "new"])
def test_a_power_cut_at_any_step_of_a_staged_save_leaves_one_set(monkeypatch, earlier):
    monkeypatch.setattr(processes, "is_alive", lambda who: False)
    outcomes = []
    for has_ended in power_cuts(
        monkeypatch,
        lambda: earlier and save_staged("/run", earlier),
        lambda: save_staged("/run", NEW),
        ALL_OR_NOTHING,
    ):
        assert sets.require("/run") == "/run"
        assert held("/run") in ([earlier | NEW] if has_ended else [earlier, earlier | NEW])
        assert held("/run") or not session.disk.find("/run")
        outcomes.append(held("/run") == earlier)
    assert outcomes.count(True) > 10


def test_a_power_cut_while_going_back_loses_nothing(monkeypatch):
    def interrupted():
        save("/run", OLD, files=FILES)
        cut_off("/run", lambda: write("/run", NEW), files=FILES)

    for _ in power_cuts(monkeypatch, interrupted, lambda: sets.settle("/run"), ALL_OR_NOTHING):
        sets.settle("/run")
        assert sets.newest(["/run"]) and held("/run") == OLD


def test_a_folder_that_is_half_pruned_is_never_whole(monkeypatch):
    dice = random.Random(0)
    policies = ALL_OR_NOTHING + [lambda: dice.random() < 0.5] * 6
    for _ in power_cuts(
        monkeypatch, lambda: save("/run", OLD), lambda: sets.prune("/run"), policies
    ):
        assert not session.disk.find("/run") or not sets.whole(["/run"]) or held("/run") == OLD


def test_an_error_of_storage_is_never_damage(monkeypatch):
    set_waits(monkeypatch, CALL=0)
    monkeypatch.setattr(local, "SYSTEM", disk := SimulatedDisk())
    save("/1", OLD)
    save("/2", NEW)
    forget_checks()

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

    def fail(operation, path):
        if operation == "flush" and path == "/run/new.bin":
            raise os_error(errno.ENOSPC)

    disk.before = fail
    with pytest.raises(surefoot.SaveError):
        save("/run", NEW, files=FILES)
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


def test_the_folder_never_holds_two_saves_and_a_file_keeps_its_mode(tmp_path):
    save(tmp_path, OLD)
    (tmp_path / "a.bin").chmod(0o600)
    with sets.writing(tmp_path, "test"):
        assert held(tmp_path) == {}
        write(tmp_path, NEW)
    assert (tmp_path / "a.bin").stat().st_mode & 0o777 == 0o600


def test_a_call_that_fails_before_it_writes_leaves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError), sets.writing(tmp_path / "new", "test"):
        raise ZeroDivisionError
    assert names_in(tmp_path) == []


@pytest.mark.portable
def test_a_copy_is_checked_like_its_original(tmp_path):
    save(tmp_path / "a", OLD)
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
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
    (folder / "config.json").write_text("{}")
    safetensors.numpy.save_file({"w": value}, folder / "model.safetensors")


def pretrained_zip(folder, value):
    with zipfile.ZipFile(folder / "extra.zip", "w") as archive:
        archive.writestr("data", str(value) * 99)


SEEDS = {1: np.random.default_rng(1).random(9000), 2: np.random.default_rng(2).random(9000)}
HALF_FROZEN = np.concatenate([SEEDS[1][:4500], SEEDS[2][4500:]])


@pytest.mark.parametrize(
    ("weights", "has_new_zip", "is_taken"),
    [
        (SEEDS[2], False, True),
        (SEEDS[1][:-1], False, True),
        (HALF_FROZEN, True, True),
        (HALF_FROZEN, False, False),
        (np.zeros(9000), False, False),
    ],
    ids=["new throughout", "another size", "a new zip beside it", "partly new", "zeros"],
)
def test_only_contents_show_that_a_set_was_saved_again(tmp_path, weights, has_new_zip, is_taken):
    with sets.writing(tmp_path, "test"):
        pretrained(tmp_path, SEEDS[1])
        pretrained_zip(tmp_path, 1)
    pretrained(tmp_path, weights)
    pretrained_zip(tmp_path, 1 + has_new_zip) if has_new_zip else None
    for path in tmp_path.glob("[!.]*"):  # Times that look like a later save's show nothing.
        os.utime(path, (moment := path.stat().st_mtime + 3600, moment))
    if not is_taken:
        with pytest.raises(surefoot.DamagedError, match="surefoot repair --accept"):
            sets.require(tmp_path)
        sets.accept(str(tmp_path))
    assert sets.require(tmp_path) == tmp_path
    assert surefoot.load(tmp_path)["model"]["w"].tolist() == weights.tolist()


def test_weights_that_were_converted_to_another_file_are_judged_by_their_format(tmp_path):
    with sets.writing(tmp_path, "test"):
        pretrained(tmp_path, SEEDS[1])
    (tmp_path / "model.safetensors").rename(tmp_path / "weights")
    with pytest.raises(surefoot.DamagedError, match="missing"):
        sets.require(tmp_path)
    (tmp_path / "weights").rename(tmp_path / "diffusion_pytorch_model.safetensors")
    assert sets.require(tmp_path) == tmp_path


@pytest.mark.portable
@pytest.mark.parametrize("is_alive", [None, False])
def test_a_reader_takes_the_earlier_set_where_it_lies_and_changes_nothing(
    tmp_path, monkeypatch, is_alive
):
    monkeypatch.setattr(processes, "is_alive", lambda who: is_alive)
    save(tmp_path, OLD)
    cut_off(tmp_path, lambda: write(tmp_path, {"a.bin": b"2"}))
    before = everything_in(tmp_path)
    assert held(sets.require(tmp_path)) == OLD
    assert everything_in(tmp_path) == before


def test_an_unsealed_save_counts_once_it_has_every_file(tmp_path):
    options = {"files": ["*.json", "*.safetensors"], "needs": ["model.safetensors"]}
    with sets.writing(tmp_path, "test", **options):
        pretrained(tmp_path, np.ones(9))
    cut_off(tmp_path, lambda: pretrained(tmp_path, np.full(9, 2)), **options)
    assert sets.require(tmp_path) == tmp_path
    assert surefoot.load(tmp_path)["model"]["w"][0] == 2
    os.truncate(tmp_path / "model.safetensors", 100)
    assert surefoot.load(sets.require(tmp_path))["model"]["w"][0] == 1


def test_a_crash_loop_piles_nothing_up_and_spares_the_files_of_others(tmp_path):
    save(tmp_path, OLD, files=[*FILES, "**"])
    for attempt in b"234":
        data = bytes([attempt])
        cut_off(tmp_path, lambda: write(tmp_path, {"a.bin": data}), files=[*FILES, "**"])  # noqa: B023
        (tmp_path / "notes.md").write_text("mine")
    versions = sorted(path.read_bytes()[:1] for path in tmp_path.rglob("a.bin"))
    assert versions == [b"1", b"3", b"4"]
    save(tmp_path, NEW, files=[*FILES, "**"])
    assert held(tmp_path) == OLD | NEW | {"notes.md": b"mine"}
    assert [name for name in names_in(tmp_path) if name[0] == "."] == [codec.SEAL]


@pytest.mark.parametrize("has_earlier", [False, True])
def test_a_marker_that_was_copied_licenses_nothing(tmp_path, has_earlier):
    out, folder = tmp_path / "out", tmp_path / "out/checkpoint-1"
    save(folder, OLD) if has_earlier else folder.mkdir(parents=True)
    write(out, {"mine.bin": b"mine"})
    with sets.writing(folder, "test", files=FILES):
        write(folder, NEW)
        subprocess.run(["cp", folder / codec.UNSEALED, folder / "a.bin", out], check=True)
    expected = held(out)
    sets.settle(str(out))
    assert held(out) == expected and not (out / codec.UNSEALED).exists()


def test_two_writers_at_once_get_no_seal_that_the_slower_would_break(tmp_path, monkeypatch):
    save(tmp_path, OLD)
    with sets.writing(tmp_path, "test") as first, monkeypatch.context() as patch:
        patch.setattr(sealing, "has_live_writer", lambda marker: True)
        begin._open.clear()
        save(tmp_path, NEW)
        begin._open.append(first)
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

        answers.append(sets.newest(["1", "2"], workers=sets.Workers(rank, True, gather)))

    for name, step in itertools.product(("node0", "node1"), "12"):
        save(tmp_path / name / step, OLD)
    flip(tmp_path / "node1/2/a.bin", 0)
    with pytest.MonkeyPatch.context() as patch:
        here = lambda text: str(tmp_path / threading.current_thread().name / text)  # noqa: E731
        patch.setattr(choose.destinations, "absolute", here)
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
    assert seals.verify(store, seal := seals.in_force(store))
    assert seal.files == {"a/b.bin": (9, 3808858755, ())}


def test_a_replacement_that_the_first_release_left_half_way_gives_the_earlier_set(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/set-1-killed", tmp_path / "set")

    def step_in(where):
        state = surefoot.load(where)
        return {state["model"]["weight"].item(), state["optimizer"]["param_groups"][0]["lr"]}

    assert step_in(sets.require(folder)) == {1}
    sets.settle(str(folder))
    assert step_in(folder) == {1} and sets.require(folder) == folder
    [unfinished] = folder.glob(".surefoot-aside/*/model.safetensors")
    assert safetensors.numpy.load_file(unfinished)["weight"].item() == 2


def test_a_seal_that_is_changed_later_or_hostile_is_refused(monkeypatch):
    for position in range(len(RELEASED) - 1):
        with pytest.raises(MalformedError):
            codec.decode_seal(RELEASED[:position] + b"#" + RELEASED[position + 1 :])
    for name in ("../x", "/x", "a\\..\\..\\x", "C:x"):
        with pytest.raises(MalformedError):
            codec.decode_unsealed(codec.encode(codec.Unsealed("a", None, [], [name], True, [], "")))
    with monkeypatch.context() as patch:
        patch.setattr(codec, "VERSION", 3)
        later = codec.encode(codec.Seal("", {}))
    with pytest.raises(NewerFormatError):
        codec.decode_seal(later)


def test_a_file_that_is_saved_again_in_a_subfolder_leaves_the_seal_above(tmp_path):
    save(tmp_path, {"adapter/a.bin": b"1" * 500, "b.bin": b"1"})
    sets.release(str(path := tmp_path / "adapter/a.bin"))
    path.write_bytes(b"1" * 499 + b"2")
    forget_checks()
    sets.require_file(path)
    assert [*sets.sealed_names(str(tmp_path))] == ["b.bin"]


def hiding_from_listings(monkeypatch, is_hidden):
    """As on a mount whose listing of one folder lags."""
    scan = local.SYSTEM.scan

    def lagging(folder):
        found = scan(folder).items()
        return {name: info for name, info in found if not is_hidden(os.path.join(folder, name))}

    monkeypatch.setattr(local.SYSTEM, "scan", lagging)


def test_a_new_file_that_is_not_listed_yet_is_not_replaced_by_the_earlier_one(
    tmp_path, monkeypatch
):
    save(tmp_path, OLD)
    with sets.writing(tmp_path, "test"):
        write(tmp_path, NEW)
        hiding_from_listings(monkeypatch, lambda path: path == str(tmp_path / "sub/c.json"))
    assert held(tmp_path) == OLD | NEW


def test_an_earlier_file_that_is_not_listed_yet_is_not_deleted(tmp_path, monkeypatch):
    save(tmp_path, OLD)
    cut_off(tmp_path, lambda: write(tmp_path, NEW))
    hiding_from_listings(monkeypatch, lambda path: "previous" in path and path.endswith("a.bin"))
    sets.accept(str(tmp_path))
    assert OLD["a.bin"] in [path.read_bytes() for path in tmp_path.rglob("a.bin")]
