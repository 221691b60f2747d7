"""`Run(mirror=...)`: a second folder that is filled in the background, and outlives the machine."""

import errno
import os
import shutil
import sys
import threading
import time
from pathlib import Path

import pytest
from support import failpoints
from support.clock import set_waits
from support.commands import command  # noqa: F401
from support.runs import (
    assert_state_at,
    data_of,
    flip,
    index_of,
    litter,
    python,
    state_at,
    steps_in,
    train,
    warnings_in,
)
from support.workers import Cut, on_threads, wait_until

import surefoot

pytestmark = pytest.mark.patient
portable = pytest.mark.portable
MB4 = 1_000_000  # float32s
BEST = surefoot.Keep(last=1, best=1, metric="loss")


@pytest.fixture
def local(tmp_path):
    return tmp_path / "local"


@pytest.fixture
def mirror(tmp_path):
    return tmp_path / "mirror"


class Gate:
    """Holds each copy of a checkpoint until it is let through, as a slow link would."""

    def __init__(self, monkeypatch):
        self.steps, self._permits = [], threading.Semaphore(0)

        def hold(entry):
            self.steps.append(entry.about.step)
            assert self._permits.acquire(timeout=60)

        failpoints.before("copy a checkpoint", hold, monkeypatch)

    def wait_for_copy(self, number):
        wait_until(lambda: len(self.steps) >= number)

    def let(self, count=1000):
        self._permits.release(count)


@pytest.fixture
def gate(monkeypatch):
    yield (gate := Gate(monkeypatch))
    gate.let()


def names_in(path):
    return [os.path.basename(checkpoint.path) for checkpoint in surefoot.checkpoints(path)]


def resume(path, mirror, **options):
    with surefoot.Run(path, mirror=mirror, **options) as run:
        state, step = run.resume(state_at(0))
    assert_state_at(state, step)
    return step


def later(seconds, action):
    (timer := threading.Timer(seconds, action)).start()
    return timer


def test_saves_do_not_wait_for_the_mirror_and_close_does(drive, local):
    with surefoot.Run(local, keep=2, mirror=drive.path / "run") as run:
        drive.set(fail=errno.ENOTCONN)
        for step in range(1, 21):
            run.save(step, state_at(step)).result(timeout=5)
        assert len(steps_in(local)) <= 4
        later(3, drive.heal)
    assert steps_in(drive.backing / "run") == [19, 20]


@portable
def test_a_new_machine_resumes_from_the_mirror_and_goes_on_pruning_it(tmp_path, mirror, caplog):
    train(tmp_path / "first", [1, 2], keep=2, mirror=mirror)
    with surefoot.Run(tmp_path / "second", keep=2, mirror=mirror) as run:
        assert run.resume(state_at(0))[1] == 2
        run.save(3, state_at(3))
    assert steps_in(mirror) == [2, 3]
    assert names_in(tmp_path / "second") == names_in(mirror)[1:]
    assert names_in(mirror)[1].startswith("ckpt.0003.")
    assert names_in(mirror)[1] in (mirror / "checkpoint").read_text()
    assert litter(mirror) == warnings_in(caplog) == []


def test_a_mirror_that_cannot_be_reached_is_not_an_empty_one(drive, tmp_path):
    train(tmp_path / "first", [1], mirror=drive.path / "run")
    drive.set(fail=errno.ENOTCONN)
    with pytest.raises(surefoot.PathError, match="Cannot reach the mirror"):
        surefoot.Run(tmp_path / "second", mirror=drive.path / "run", patience=1).resume(state_at(0))


@portable
@pytest.mark.parametrize("file_of", [data_of, index_of])
def test_damage_in_one_place_costs_no_step(local, mirror, file_of):
    flip(file_of(train(local, [1, 2], mirror=mirror)[-1]), -9)
    assert resume(local, mirror) == 2
    train(local, [3], keep=1, mirror=mirror)
    assert steps_in(mirror) == [3], "the history goes on"


def test_a_full_local_disk_sends_the_save_straight_to_the_mirror(small_disk, mirror, caplog):
    with surefoot.Run(small_disk, keep=2, mirror=mirror) as run:
        run.save(1, state_at(1, 5 * MB4)).result()
        assert steps_in(mirror) == [1]
        run.save(2, state_at(2, 5 * MB4))
        run.save(3, state_at(3))
    assert (steps_in(small_disk), steps_in(mirror)) == ([3], [2, 3])
    assert sum("straight to the mirror" in each for each in warnings_in(caplog)) == 1


def test_a_lost_local_disk_sends_the_save_straight_to_the_mirror(drive, mirror, no_pauses):
    with surefoot.Run(drive.path / "run", keep=2, mirror=mirror) as run:
        run.save(1, state_at(1)).result()
        wait_until(lambda: steps_in(mirror) == [1])
        drive.set(fail=errno.ENOTCONN)
        for step in (2, 3):
            assert run.save(step, state_at(step)).result(timeout=30).path.startswith(str(mirror))
    drive.heal()
    assert steps_in(mirror) == [2, 3]
    assert resume(drive.path / "run", mirror) == 3


def test_a_full_mirror_is_pruned_early_or_else_fails_only_close(small_disk, local):
    with surefoot.Run(local, keep=3, mirror=small_disk) as run:
        for step in range(1, 6):
            run.save(step, state_at(step, MB4)).result()
            wait_until(lambda step=step: step in steps_in(small_disk))
    assert steps_in(small_disk) == [3, 4, 5]
    run = surefoot.Run(local, keep=3, mirror=small_disk)
    run.resume(state_at(0, MB4))
    run.save(6, state_at(6, 5 * MB4)).result()
    with pytest.raises(surefoot.SaveError, match=r"behind step 6: No space.*Free some"):
        run.close()
    assert steps_in(small_disk) == [3, 4, 5]


@portable
def test_damage_in_both_places_falls_back_and_never_starts_over(local, mirror, tmp_path, caplog):
    train(local, [1, 2], mirror=mirror)
    for place in (local, mirror):
        flip(data_of(surefoot.checkpoints(place)[-1]), -9)
    assert resume(local, mirror) == 1
    assert sum("Falling back to step 1" in each for each in warnings_in(caplog)) == 2
    flip(data_of(surefoot.checkpoints(mirror)[0]), -9)
    with pytest.raises(surefoot.DamagedError):
        resume(tmp_path / "new", mirror)


@portable
def test_a_checkpoint_that_rots_before_its_copy_does_not_reach_the_mirror(local, mirror, gate):
    run = surefoot.Run(local, keep=1, mirror=mirror)
    gate.let(1)
    run.save(1, state_at(1))
    wait_until(lambda: steps_in(mirror) == [1])
    flip(data_of(run.save(2, state_at(2)).result()), -9)
    gate.let()
    with pytest.raises(surefoot.SaveError, match="behind step 2"):
        run.close()
    assert steps_in(mirror) == [1]
    assert_state_at(surefoot.load(mirror), 1)


@portable
def test_a_slow_mirror_gets_the_newest_first_and_never_what_is_superseded(local, mirror, gate):
    with surefoot.Run(local, keep=3, mirror=mirror) as run:
        run.save(1, state_at(1))
        gate.wait_for_copy(1)
        for step in range(2, 11):
            run.save(step, state_at(step)).result()
        assert steps_in(local) == [1, 8, 9, 10]
        gate.let()
    assert gate.steps == [1, 10, 9, 8]
    assert names_in(local) == names_in(mirror) and steps_in(mirror) == [8, 9, 10]


@portable
def test_the_best_arrives_though_saves_always_outrun_copies(local, mirror, gate):
    with surefoot.Run(local, keep=BEST, mirror=mirror) as run:
        run.save(1, state_at(1), metrics={"loss": 5})
        gate.wait_for_copy(1)
        run.save(2, state_at(2), metrics={"loss": 0})
        for copies, step in enumerate(range(3, 7), 2):
            run.save(step, state_at(step), metrics={"loss": 5}).result()
            gate.let(1)
            gate.wait_for_copy(copies)
        assert 2 in steps_in(mirror)
        gate.let()
    assert steps_in(mirror) == [2, 6]


@portable
@pytest.mark.parametrize("place", ["local", "mirror"])
def test_a_score_reported_in_either_place_counts_in_both(tmp_path, local, mirror, place):
    with surefoot.Run(local, keep=BEST, mirror=mirror) as run:
        for step, loss in [(1, 0.5), (2, 0.1), (3, 0.9), (4, 0.7), (5, 0.8)]:
            run.save(step, state_at(step)).result()
            wait_until(lambda step=step: step in steps_in(mirror))
            surefoot.checkpoints(tmp_path / place)[-1].report({"loss": loss})
    for folder in (local, mirror):
        found = [(each.step, each.metrics["loss"]) for each in surefoot.checkpoints(folder)]
        assert found == [(2, 0.1), (5, 0.8)]


@portable
def test_resuming_copies_what_the_last_run_left_uncopied(local, mirror, caplog):
    train(local, [1], keep=2, mirror=mirror)
    train(local, [2, 3], keep=2)
    assert resume(local, mirror, keep=2) == 3
    assert names_in(mirror) == names_in(local)
    assert litter(mirror) == warnings_in(caplog) == []


@portable
def test_a_job_that_returns_to_an_old_machine_goes_on_from_the_later_work(tmp_path, mirror):
    old, other = tmp_path / "old", tmp_path / "other"
    train(old, [10], keep=2, mirror=mirror)
    train(old, [11, 12, 13], keep=2)  # These never reached the mirror.
    time.sleep(0.05)
    train(other, [500], keep=2, mirror=mirror)
    assert resume(old, mirror, keep=2) == 500
    assert resume(tmp_path / "third", mirror, keep=2) == 500
    train(old, [600], keep=2, mirror=mirror)
    assert resume(tmp_path / "fourth", mirror, keep=2) == 600


@portable
def test_a_run_that_does_not_resume_leaves_the_mirrors_history_alone(tmp_path, mirror, caplog):
    train(tmp_path / "first", [7, 8], keep=2, mirror=mirror)
    train(tmp_path / "second", [1], keep=1, mirror=mirror, resume=False)
    assert steps_in(mirror) == [7, 8, 1]
    [warning] = warnings_in(caplog)
    assert "did not resume" in warning


@portable
def test_a_checkpoint_in_the_mirror_can_be_named_to_go_back_to(tmp_path, mirror):
    train(tmp_path / "first", [1, 2], mirror=mirror)
    with surefoot.Run(tmp_path / "second", keep=1, mirror=mirror) as run:
        assert run.resume(state_at(0), surefoot.checkpoints(mirror)[0].path)[1] == 1
        run.save(3, state_at(3))
    assert steps_in(mirror) == [3]


def test_resume_waits_for_the_mirror(drive, tmp_path, no_pauses):
    train(tmp_path / "first", [1], mirror=drive.path / "run")
    drive.set(fail=errno.ENOTCONN)
    later(1, drive.heal)
    assert resume(tmp_path / "second", drive.path / "run") == 1


def test_the_error_says_how_to_go_on_without_the_mirror(drive, local, no_pauses):
    (first,) = train(local, [1], keep=1, mirror=drive.path / "run")
    drive.set(fail=errno.ENOTCONN)
    with surefoot.Run(local, keep=1, mirror=drive.path / "run", patience=0.3) as run:
        with pytest.raises(surefoot.PathError) as caught:
            run.resume(state_at(0))
        assert f"run.resume(state, {first.path!r})" in str(caught.value)
        assert run.resume(state_at(0), first.path)[1] == 1
        run.save(2, state_at(2)).result()
        drive.heal()
    assert steps_in(drive.backing / "run") == [2]


def test_a_bare_mount_point_is_not_an_empty_mirror(drive, local, no_pauses):
    train(local, [1], mirror=drive.path / "run")
    with surefoot.Run(local, mirror=drive.path / "run") as opened_before:
        opened_before.resume(state_at(0))
        drive.unmount()
        opened_before.save(2, state_at(2)).result()
        with pytest.raises(surefoot.PathError, match="no longer there"):
            resume(local, drive.path / "run", patience=0.2)
        assert os.listdir(drive.path) == []
        drive.mount()
    assert steps_in(drive.backing / "run") == [1, 2]


def test_close_raises_if_the_mirror_stays_behind(drive, local, no_pauses):
    run = surefoot.Run(local, mirror=drive.path / "run", patience=0.3)
    drive.set(fail=errno.ENOTCONN)
    run.save(1, state_at(1))
    with pytest.raises(surefoot.SaveError, match="behind step 1") as caught:
        run.close()
    assert (caught.value.path, caught.value.rescued) == (str(drive.path / "run"), None)
    assert steps_in(local) == [1]
    run.close()


def test_close_outwaits_a_copy_that_is_slow_but_moving(drive, local, monkeypatch):
    set_waits(monkeypatch, SILENCE=1)
    with surefoot.Run(local, mirror=drive.path / "run", patience=0) as run:
        drive.set(rate=12e6)
        run.save(1, state_at(1, 3 * MB4))
    assert steps_in(drive.backing / "run") == [1]


UNCLOSED = """
    import multiprocessing, sys, numpy as np, surefoot
    from support.clock import set_waits
    set_waits(SILENCE=1, PREEMPTED=0.2)

    def train():
        run = surefoot.Run(sys.argv[1], mirror=sys.argv[2])
        for step in (1, 2, 3):
            run.save(step, {"w": np.ones(9)})

    if sys.argv[3:]:
        (child := multiprocessing.get_context("fork").Process(target=train)).start()
        child.join()
        sys.exit(child.exitcode)
    train()
"""


@portable
@pytest.mark.parametrize("forked", [False, True] if sys.platform == "linux" else [False])
def test_a_script_that_never_closes_still_gets_its_last_copy(local, mirror, forked):
    done = python(UNCLOSED, local, mirror, *["forked"] * forked)
    assert done.returncode == 0, done.stderr
    assert steps_in(mirror) == [1, 2, 3]


@pytest.mark.parametrize("fault", [{"fail": errno.ENOTCONN}, {"hang": True}], ids=["out", "hung"])
def test_a_mirror_that_is_out_holds_neither_saves_nor_exit_and_is_reported(drive, local, fault):
    drive.set(**fault, only=["rename"])
    # The kernel keeps a process that has exited until its last request to FUSE is answered.
    code = UNCLOSED + "    import atexit; atexit.register(open, sys.argv[1] + '.ended', 'w')"

    def heal_once_ended():
        wait_until(Path(f"{local}.ended").exists)
        time.sleep(0.5)
        drive.heal()

    healer = later(0, heal_once_ended)
    done = python(code, local, drive.path / "run")
    healer.join()
    assert done.returncode == 120
    assert f"The mirror '{drive.path / 'run'}' is behind step 3" in done.stderr
    assert steps_in(local) == [1, 2, 3]


def test_what_a_killed_copy_left_in_the_mirror_is_cleared_away(local, mirror):
    code = """
        import sys, numpy as np, surefoot
        from support import failpoints
        failpoints.die_at("store: rename", lambda old, new: ".data-" in new)
        with surefoot.Run(sys.argv[1], mirror=sys.argv[2]) as run:
            run.save(1, {"w": np.ones(9)})
    """
    assert python(code, local, mirror).returncode == 9
    assert any(name.endswith(".surefoot-new") for name in litter(mirror))
    shutil.rmtree(local)
    train(local, [1], mirror=mirror)
    assert litter(mirror) == []


@portable
@pytest.mark.parametrize("below", ["", "copy", "a/../b"])
def test_a_mirror_in_the_folder_itself_is_refused_at_once(local, below):
    with pytest.raises(surefoot.PathError, match="the run's own folder"):
        surefoot.Run(local, mirror=local / below)
    assert os.listdir(local) == []


def test_a_link_back_to_the_folder_is_refused_too(local, mirror):
    local.mkdir()
    mirror.symlink_to(local)
    with pytest.raises(surefoot.PathError, match="the run's own folder"):
        surefoot.Run(local, mirror=mirror)


@portable
def test_a_mirror_that_can_never_be_written_is_refused_at_once(local, mirror):
    mirror.write_text("")
    with pytest.raises(surefoot.PathError, match="is a file"):
        surefoot.Run(local, mirror=mirror)
    with pytest.raises(surefoot.PathError):
        surefoot.Run(local, mirror="")


@portable
def test_workers_copy_once_and_resume_from_the_mirror(tmp_path, mirror, gate):
    whole = state_at(0)["w"] + range(64)
    gate.let()

    def work(rank, folder, step):
        with surefoot.Run(tmp_path / folder, keep=1, mirror=mirror, distributed=True) as run:
            state, done = run.resume({"w": Cut(0 * whole, rank, 3)})
            assert (state["w"].value == Cut(done * whole, rank, 3).value).all()
            run.save(step, {"w": Cut(step * whole, rank, 3)})
        return done

    assert on_threads(3, lambda rank: work(rank, "first", 1)) == [0, 0, 0]
    assert on_threads(3, lambda rank: work(rank, "second", 2)) == [1, 1, 1]
    assert gate.steps == [1, 2] and steps_in(mirror) == [2]
    assert (surefoot.load(mirror)["w"] == 2 * whole).all()


@portable
def test_all_workers_refuse_a_bad_mirror(local):
    def work(_):
        surefoot.Run(local, mirror=local / "copy", distributed=True)

    assert [type(e) for e in on_threads(2, work, raising=True)] == [surefoot.PathError] * 2


@portable
def test_ls_shows_what_has_reached_the_mirror(local, mirror, command):  # noqa: F811
    train(local, [1])
    listed = command("ls", local, "--json").json
    assert (listed["mirror"], listed["checkpoints"][0]["mirrored"]) == (None, None)
    assert "mirrored" not in command("ls", local).out
    train(local, [2], mirror=mirror)
    (last,) = train(local, [3])
    listed = command("ls", local, "--json").json
    assert listed["mirror"] == str(mirror)
    assert [row["mirrored"] for row in listed["checkpoints"]] == [True, True, False]
    assert command("ls", last.path, "--json").json["checkpoints"][0]["mirrored"] is False
    heading, *rows = command("ls", local).out.splitlines()
    assert [row[heading.index("mirrored") :].split()[0] for row in rows[:3]] == ["yes", "yes", "no"]
    assert str(mirror) in rows[-1]


@portable
def test_the_released_record_of_a_mirror_is_read(command):  # noqa: F811
    listed = command("ls", Path(__file__).parents[1] / "fixtures/format-1-mirrored", "--json").json
    assert listed["mirror"] == "/tmp/drive/run"
    assert [row["mirrored"] for row in listed["checkpoints"]] == [True, False]
