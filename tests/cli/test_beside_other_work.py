"""Commands that run while something else changes the folder, or while its storage fails."""

import errno
import itertools
import os
import runpy
import sys

import numpy as np
import pytest
from support import failpoints
from support.clock import set_waits
from support.commands import MAIN, contents, stock_run, write_stock
from support.runs import flip, index_of, python, resumed_step, state_at, steps_in, train

import surefoot


@pytest.fixture
def meanwhile(monkeypatch):
    """Runs `action` just before the first data file is read."""

    def arrange(action):
        actions = [action]

        def interrupted(path):
            if ".data-" in path and actions:
                actions.pop()()

        failpoints.before("open to read", interrupted, monkeypatch)

    return arrange


@pytest.mark.portable
@pytest.mark.parametrize("make", [train, stock_run])
def test_prune_spares_what_cp_is_reading(tmp_path, command, meanwhile, make):
    make(run := tmp_path / "run", [1, 2, 3])
    before = contents(run)
    prune = ["prune", run, "--last=1", "--tensorflow", "--yes"]
    meanwhile(lambda: python(MAIN, *prune, check=True))
    command("cp", run, tmp_path / "copy")
    assert (steps_in(tmp_path / "copy"), contents(run)) == ([1, 2, 3], before)
    command(*prune)
    assert steps_in(run) == [3]


@pytest.mark.portable
def test_repair_does_not_rewind_a_live_runs_state_file(tmp_path, command, meanwhile):
    with surefoot.Run(tmp_path, background=False) as run:
        run.save(1, state_at(1))
        (tmp_path / "checkpoint").unlink()
        meanwhile(lambda: run.save(2, state_at(2)))
        assert "saved meanwhile" in command("repair", tmp_path, status=1).err
        assert '-2"' in (tmp_path / "checkpoint").read_text()


@pytest.mark.portable
def test_export_overwrites_no_file_even_one_that_appears_meanwhile(tmp_path, command, meanwhile):
    train(tmp_path, [1])
    meanwhile(lambda: (tmp_path / "model.safetensors").write_text("a trainer's"))
    for _ in range(2):
        assert "exists" in command("export", tmp_path, tmp_path / "model.safetensors", status=1).err
        assert (tmp_path / "model.safetensors").read_text() == "a trainer's"


@pytest.mark.portable
@pytest.mark.parametrize("spoil", [lambda index: flip(index, -1), os.remove])
def test_a_damaged_first_save_is_damage_beside_a_folder_named_checkpoint(tmp_path, spoil):
    (tmp_path / "checkpoint").mkdir()
    spoil(index_of(*train(tmp_path, [1])))
    with pytest.raises(surefoot.DamagedError):
        resumed_step(tmp_path)


def test_no_fault_makes_prune_delete_a_checkpoint_that_it_should_keep(
    drive, monkeypatch, no_pauses
):
    set_waits(monkeypatch, CALL=0)
    for instant in itertools.count(0, 3):
        train(drive.backing / str(instant), [1, 2, 3])
        words = ["surefoot", "prune", str(drive.path / str(instant)), "--last=2", "--yes"]
        monkeypatch.setattr(sys, "argv", words)
        drive.set(fail=errno.EIO, only=["getattr"], after=instant, times=4)
        with pytest.raises(SystemExit):
            runpy.run_module("surefoot", run_name="__main__")
        kept = surefoot.checkpoints(drive.backing / str(instant))
        assert [each.load()["seen"] for each in kept[-2:]] == [2, 3], instant
        if not drive.heal():
            break
    assert len(kept) == 2


@pytest.fixture
def unreachable(monkeypatch, no_pauses):
    """Makes one file fail to open, as on a mount that stutters."""

    def arrange(file):
        def failing(path):
            if path.endswith(str(file)):
                raise OSError(errno.EIO, "Input/output error")

        failpoints.before("open to read", failing, monkeypatch)

    return arrange


def test_prune_keeps_what_may_be_ahead_of_a_checkpoint_that_it_cannot_read(
    tmp_path, command, unreachable
):
    first, *_ = train(tmp_path, [1000, 5000, 10_000])
    with surefoot.Run(tmp_path) as run:
        run.resume(state_at(0), first)
        unreachable(index_of(run.save(1100, state_at(1100)).result()))
    before = contents(tmp_path)
    assert "Cannot read" in command("prune", tmp_path, "--last=1", "--yes", status=1).err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("words", [["ls"], ["verify"], ["cp", "copy"], ["prune", "--yes"]])
def test_no_command_succeeds_on_a_state_file_that_it_could_not_reach(
    tmp_path, command, unreachable, monkeypatch, words
):
    monkeypatch.chdir(tmp_path)
    train("run", [1, 2])
    unreachable(tmp_path / "run" / "checkpoint")
    assert "Input/output error" in "".join(command(words[0], "run", *words[1:], status=1)[1:])


def test_cp_waits_for_a_listing_that_lags(drive, tmp_path, command):
    train(drive.backing / "run", [1])
    drive.set(list_lag=1)
    train(drive.path / "run", [2, 3], resume=False)
    command("cp", drive.path / "run", tmp_path / "copy")
    assert steps_in(tmp_path / "copy") == [1, 2, 3]


def test_prune_waits_for_a_lease_that_is_not_listed_yet(drive, command):
    train(drive.backing, [1, 2, 3])
    drive.set(list_lag=1)
    watcher = surefoot.watch(drive.path, every=True)
    command("prune", drive.path, "--last=1", "--yes")
    watcher.close()
    assert steps_in(drive.backing) == [1, 2, 3]


def test_repair_finds_a_v1_checkpoint_that_is_not_listed_yet(drive, corpus, command):
    v1 = (corpus / "checkpoints" / "mnist-v1-2015" / "softmax-1000.ckpt").read_bytes()
    (drive.backing / "m.ckpt-1").write_bytes(v1)
    drive.set(list_lag=60)
    (drive.path / "m.ckpt-2").write_bytes(v1)
    (drive.backing / "checkpoint").write_text('model_checkpoint_path: "m.ckpt-2"\n')
    assert "nothing to repair" in command("repair", drive.path).out


@pytest.mark.portable
def test_cp_of_one_checkpoint_that_never_finished_fails(tmp_path, command):
    torn, _ = train(tmp_path / "run", [1, 2])
    flip(index_of(torn), -1)
    open(f"{torn.path}.pending", "w").close()
    assert "is damaged" in command("cp", torn.path, tmp_path / "copy", status=1).out


@pytest.mark.portable
def test_a_state_file_is_passed_over_only_if_its_names_came_out_garbled(tmp_path, command):
    for name in ("模型.01-0.52", "模型.02-0.41"):
        write_stock(tmp_path / name, {"w": np.ones(1)})
    line = 'model_checkpoint_path: "模型.0{}"\n'
    (tmp_path / "checkpoint").write_bytes(line.format("2-0.41").encode("gbk"))
    command("verify", tmp_path)
    (tmp_path / "checkpoint").write_bytes(line.format("3-0.30").encode())
    assert "index is missing" in command("verify", tmp_path, status=1).out
