"""Commands that run while something else changes the folder, or while its storage fails."""

import errno
import itertools
import sys

import pytest
from support.commands import contents, stock_run
from support.runs import flip, index_of, python, resumed_step, state_at, steps_in, train

import surefoot
from surefoot.storage import local, retry


@pytest.fixture
def meanwhile(monkeypatch):
    """Runs `action` just before the first data file is read."""

    def arrange(action):
        open_existing, actions = local.SYSTEM.open_existing, [action]

        def interrupted(path):
            if ".data-" in path and actions:
                actions.pop()()
            return open_existing(path)

        monkeypatch.setattr(local.SYSTEM, "open_existing", interrupted)

    return arrange


@pytest.mark.portable
@pytest.mark.parametrize("make", [train, stock_run])
def test_prune_spares_what_cp_is_reading(tmp_path, command, meanwhile, make):
    make(run := tmp_path / "run", [1, 2, 3])
    before = contents(run)
    prune = ["prune", run, "--last=1", "--tensorflow", "--yes"]
    meanwhile(lambda: python("from surefoot.cli import main; main()", *prune, check=True))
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
def test_a_damaged_first_save_is_damage_beside_a_folder_named_checkpoint(tmp_path):
    (tmp_path / "checkpoint").mkdir()
    flip(index_of(*train(tmp_path, [1])), -1)
    with pytest.raises(surefoot.DamagedError):
        resumed_step(tmp_path)


def test_no_fault_makes_prune_delete_a_checkpoint_that_it_should_keep(
    drive, monkeypatch, no_pauses
):
    from surefoot.cli import main

    monkeypatch.setattr(retry, "PATIENCE_SECONDS", 0)
    for instant in itertools.count(0, 3):
        train(drive.backing / str(instant), [1, 2, 3])
        words = ["surefoot", "prune", str(drive.path / str(instant)), "--last=2", "--yes"]
        monkeypatch.setattr(sys, "argv", words)
        drive.set(fail=errno.EIO, only=["getattr"], after=instant, times=4)
        with pytest.raises(SystemExit):
            main()
        kept = surefoot.checkpoints(drive.backing / str(instant))
        assert [each.load()["seen"] for each in kept[-2:]] == [2, 3], instant
        if not drive.heal():
            break
    assert len(kept) == 2
