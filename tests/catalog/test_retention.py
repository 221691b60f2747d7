import os
import shutil
import time

import pytest
from support.runs import (
    child,
    data_of,
    flip,
    index_of,
    litter,
    python,
    resumed_step,
    state_at,
    steps_in,
    train,
    warnings_in,
)

import surefoot

pytestmark = pytest.mark.portable


@pytest.mark.parametrize(("keep", "left"), [(1, [4]), (3, [2, 3, 4]), (None, [1, 2, 3, 4])])
def test_keeps_the_newest(tmp_path, keep, left):
    train(tmp_path, [1, 2, 3, 4], keep=keep)
    assert (steps_in(tmp_path), litter(tmp_path)) == (left, [])


def test_a_step_saved_again_counts_once(tmp_path):
    saved = train(tmp_path, [1, 2, 3, 3, 3], keep=3)
    assert surefoot.checkpoints(tmp_path) == [saved[0], saved[1], saved[4]]


def test_retention_survives_restarts(tmp_path):
    code = """
        import sys, surefoot
        from support.runs import state_at
        run = surefoot.Run(sys.argv[1], keep=2)
        _, done = run.resume(state_at(0))
        for step in range(done + 1, done + 6):
            run.save(step, state_at(step))
    """
    for _ in range(3):
        assert python(code, tmp_path).returncode == 0
    assert (steps_in(tmp_path), litter(tmp_path)) == ([14, 15], [])


def test_a_rerun_by_mistake_cannot_erase_the_finished_run(tmp_path, caplog):
    train(tmp_path, [500, 600, 700], keep=3)
    train(tmp_path, [100, 200, 300, 400], keep=3, resume=False)
    (warning,) = warnings_in(caplog)
    assert "new history" in warning
    assert steps_in(tmp_path) == [500, 600, 700, 200, 300, 400]


def test_resuming_an_earlier_history_prunes_within_it(tmp_path):
    (finished,) = train(tmp_path, [700])
    train(tmp_path, [1], resume=False)
    with surefoot.Run(tmp_path, keep=1) as run:
        run.resume(state_at(0), finished)
        run.save(800, state_at(800))
    assert steps_in(tmp_path) == [1, 800]


def test_only_our_files_are_deleted(tmp_path):
    (first,) = train(tmp_path, [1])
    shutil.copy(index_of(first), tmp_path / "best.index")
    shutil.copy(data_of(first), tmp_path / "best.data-00000-of-00001")
    foreign = ["notes.txt", "ckpt.0000.abcdef-1.txt", "ckpt-3.data-00000-of-00001", "faiss.index"]
    foreign += [os.path.basename(first.path) + ".meta", "checkpoint.tmp"]
    for name in foreign:
        (tmp_path / name).write_text("mine")
    (tmp_path / "ckpt.0000.abcdef-1.index").mkdir()
    train(tmp_path, [2, 3], keep=1)
    assert [(tmp_path / name).read_text() for name in foreign] == ["mine"] * len(foreign)
    assert (tmp_path / "ckpt.0000.abcdef-1.index").is_dir()
    assert surefoot.load(tmp_path / "best")["seen"] == 1
    assert steps_in(tmp_path) == [1, 3]


def test_a_damaged_checkpoint_is_kept_and_does_not_count_even_after_a_restart(tmp_path):
    saved = train(tmp_path, [1, 2], keep=2)
    flip(data_of(saved[1]), -1)
    train(tmp_path, [3], keep=2)
    assert steps_in(tmp_path) == [1, 2, 3]
    train(tmp_path, [4, 5], keep=2)
    assert steps_in(tmp_path) == [2, 4, 5]
    for path in (index_of(saved[1]), data_of(saved[1])):
        path.unlink()
    train(tmp_path, [6], keep=2)
    assert litter(tmp_path) == []


def test_a_mended_checkpoint_counts_again(tmp_path):
    saved = train(tmp_path, [1, 2])
    for expected in (1, 2):
        flip(data_of(saved[1]), -1)
        assert resumed_step(tmp_path) == expected
    train(tmp_path, [3], keep=1)
    assert (steps_in(tmp_path), litter(tmp_path)) == ([3], [])


def test_a_checkpoint_cut_short_meanwhile_does_not_count(tmp_path):
    with surefoot.Run(tmp_path, keep=2, background=False) as run:
        run.save(1, state_at(1))
        data_of(run.save(2, state_at(2)).result()).write_bytes(b"")
        run.save(3, state_at(3))
    assert steps_in(tmp_path) == [1, 2, 3]


def test_an_index_that_does_not_parse_is_reported_and_left_alone(tmp_path, caplog):
    saved = train(tmp_path, [1, 2])
    index_of(saved[0]).write_bytes(b"")
    train(tmp_path, [3, 4], keep=1)
    (warning,) = warnings_in(caplog)
    assert str(index_of(saved[0])) in warning
    assert litter(tmp_path) == [data_of(saved[0]).name, index_of(saved[0]).name]


def test_a_second_live_writer_is_warned_of_and_keeps_its_checkpoints(tmp_path, caplog):
    code = """
        import sys, surefoot
        from support.runs import state_at
        with surefoot.Run(sys.argv[1], background=False) as run:
            run.save(1, state_at(1))
            print("ready", flush=True)
            sys.stdin.read()
    """
    with child(code, tmp_path):
        train(tmp_path, [2, 3], keep=1)
    (warning,) = warnings_in(caplog)
    assert "Another Run" in warning
    assert steps_in(tmp_path) == [1, 3]


def test_a_writer_on_another_host_shows_by_saving(disk, mount, caplog):
    with surefoot.Run(disk.folder, keep=1, background=False) as run:
        run.save(1, state_at(1))
        mount(disk)
        train(disk.folder, [50], keep=None)
        run.save(2, state_at(2))
    assert "Another Run" in caplog.text
    assert steps_in(disk.folder) == [2, 50]


def test_a_run_that_a_notebook_dropped_is_no_rival(tmp_path, caplog):
    for step in (1, 2):
        run = surefoot.Run(tmp_path, keep=1, background=False)
        run.resume(state_at(0))
        run.save(step, state_at(step))
    assert (steps_in(tmp_path), warnings_in(caplog)) == ([2], [])


def test_rerunning_a_fine_tuning_script_cannot_erase_the_finished_run(tmp_path, caplog):
    train(tmp_path / "pretrained", [9])
    for steps in ([100, 200], [1, 2, 3]):
        with surefoot.Run(tmp_path / "tuned", keep=2) as run:
            run.resume(state_at(0), tmp_path / "pretrained")
            for step in steps:
                run.save(step, state_at(step))
    assert steps_in(tmp_path / "tuned") == [100, 200, 2, 3]
    (warning,) = warnings_in(caplog)
    assert "new history" in warning


def test_a_folder_that_keeps_everything_is_seldom_listed_yet_a_second_writer_is_seen(
    disk, mount, caplog
):
    with surefoot.Run(disk.folder, keep=None, background=False) as run:
        for step in range(1, 201):
            disk.log[:] = [] if step == 101 else disk.log
            run.save(step, state_at(step))
        assert sum(operation == "scan" for operation, _ in disk.log) < 30
        mount(disk)
        train(disk.folder, [900, 901], keep=None)
        run.save(201, state_at(201))
    assert "Another Run" in caplog.text
    assert steps_in(disk.folder) == [*range(1, 202), 900, 901]
    assert litter(disk.folder) == []


@pytest.mark.parametrize("collector", ["Run", "prune"])
def test_what_another_host_left_half_written_goes_after_an_hour(tmp_path, collector):
    half_written = ["ckpt.0001.remote-1.data-00000-of-00001", "ckpt.0001.remote-1.pending"]
    for name in half_written:
        (tmp_path / name).write_bytes(b"x")
    for step, age, left in [(2, 3500, half_written), (3, 3700, [])]:
        train(tmp_path, [step], keep=1)
        for name in half_written:
            os.utime(tmp_path / name, (time.time() - age,) * 2)
        if collector == "Run":
            train(tmp_path, [step], keep=1)
        else:
            python("from surefoot.cli import main; main()", "prune", tmp_path, "-y", check=True)
        assert litter(tmp_path) == left
