"""A full disk is made to fit by deleting early what the commit would delete, and nothing else."""

import errno
import os

import numpy as np
import pytest
from support.runs import data_of, flip, steps_in, warnings_in

import surefoot


def state(step, megabytes=4):
    return {"w": np.full(int(megabytes * 250_000), step, np.float32)}


def save_all(path, steps, metrics=lambda step: None, **options):
    """Returns the steps that failed."""
    run = surefoot.Run(path, background=False, max_failures=99, **options)
    run.resume(state(0))
    failed = [s for s in steps if run.save(s, state(s), metrics=metrics(s)).exception()]
    close(run)
    return failed


def close(run):
    try:
        run.close()
    except surefoot.SaveError as error:
        return str(error)


def test_a_disk_with_room_for_three_and_a_half_keeps_three(small_disk, caplog):
    with surefoot.Run(small_disk, keep=3, background=False) as run:
        for step in range(1, 8):
            run.save(step, state(step)).result()
    assert steps_in(small_disk) == [5, 6, 7]
    assert not any("has room for" in warning for warning in warnings_in(caplog))


def test_a_restart_that_keeps_fewer_frees_a_full_disk(small_disk):
    with surefoot.Run(small_disk, keep=5, background=False) as run:
        for step in (1, 2, 3):
            run.save(step, state(step))
    with surefoot.Run(small_disk, keep=1, background=False) as run:
        run.resume(state(0))
        run.save(4, state(4)).result()
    assert steps_in(small_disk) == [4]


@pytest.mark.parametrize(
    ("keep", "advice"),
    [
        (5, "keep=3,"),
        (None, "keep=3,"),
        (surefoot.Keep(last=3, best=2, metric="loss"), "keep=Keep(last=2, best=1, metric='loss'"),
    ],
)
def test_the_first_save_says_which_keep_would_fit_and_so_does_the_failure(
    small_disk, caplog, keep, advice
):
    run = surefoot.Run(small_disk, keep=keep, background=False)
    run.save(1, state(1), metrics={"loss": 1})
    assert any("room for 3" in each and advice in each for each in warnings_in(caplog))
    for step in (2, 3, 4):
        run.save(step, state(step), metrics={"loss": step})
    assert advice in close(run)
    assert steps_in(small_disk) == [1, 2, 3]


def test_the_advice_for_a_rule_with_a_best_does_fit(small_disk):
    keep = surefoot.Keep(last=2, best=1, metric="loss")
    assert save_all(small_disk, range(1, 7), lambda step: {"loss": step}, keep=keep) == []
    assert steps_in(small_disk) == [1, 5, 6]


def test_the_only_checkpoint_never_makes_way(small_disk):
    run = surefoot.Run(small_disk, keep=1, background=False)
    for step in (1, 2):
        run.save(step, state(step, 8))
    assert "room for two" in close(run)
    assert steps_in(small_disk) == [1]


def test_nothing_goes_for_a_save_that_would_still_not_fit(small_disk):
    save_all(small_disk, [1, 2, 3])
    run = surefoot.Run(small_disk, keep=1, background=False)
    run.resume(state(0))
    assert run.save(4, state(4, 11)).exception()
    close(run)
    assert steps_in(small_disk) == [1, 2, 3]


def test_the_best_so_far_stays_though_the_new_save_would_beat_it(small_disk):
    keep = surefoot.Keep(last=1, best=1, metric="loss")
    run = surefoot.Run(small_disk, keep=keep, background=False)
    for step, loss in [(1, 0.5), (2, 0.9), (3, 0.1)]:
        run.save(step, state(step, 5), metrics={"loss": loss})
    assert close(run)
    assert steps_in(small_disk) == [1, 2]


def test_the_newest_that_verifies_stays(small_disk):
    run = surefoot.Run(small_disk, keep=2, background=False)
    run.save(1, state(1, 5))
    flip(data_of(run.save(2, state(2, 5)).result()), 1000)
    run.save(3, state(3, 5))
    assert close(run)
    assert surefoot.load(small_disk)["w"][0] == 1


def test_the_checkpoint_that_the_run_went_back_to_stays(small_disk):
    save_all(small_disk, [1, 5, 6])
    run = surefoot.Run(small_disk, keep=1, background=False)
    run.resume(state(0), surefoot.checkpoints(small_disk)[0])
    run.save(2, state(2))
    assert close(run)
    assert steps_in(small_disk) == [1, 5, 6]


def test_another_history_is_left_alone(small_disk):
    save_all(small_disk, [1, 2, 3])
    run = surefoot.Run(small_disk, keep=1, background=False)
    run.save(1, state(1))
    assert os.strerror(errno.ENOSPC) in close(run)
    assert steps_in(small_disk) == [1, 2, 3]
