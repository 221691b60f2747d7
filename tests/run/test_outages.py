"""A run outlasts storage that drops or hangs, on a real mount."""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest
from support.clock import set_waits
from support.commands import command  # noqa: F401
from support.forgeries import rescue_folder_of
from support.runs import (
    assert_state_at,
    data_of,
    flip,
    litter,
    resumed_step,
    state_at,
    steps_in,
    train,
    warnings_in,
)
from support.workers import on_threads, wait_until

import surefoot

pytestmark = [pytest.mark.patient, pytest.mark.usefixtures("no_pauses")]
portable = pytest.mark.portable


def later(seconds, action):
    (timer := threading.Timer(seconds, action)).start()
    return timer


@contextlib.contextmanager
def started(code, *arguments):
    words = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(words, text=True, bufsize=1, **pipes) as process:
        try:
            assert process.stdout.readline() == "open\n"
            yield process
        finally:
            process.kill()


def rescue(drive, step):
    """Loses one save to an outage, and returns where it went."""
    run = surefoot.Run(drive.path / "run", patience=0)
    run.resume(state_at(0))
    drive.set(fail=errno.ENOTCONN)
    with pytest.raises(surefoot.SaveError) as caught, run:
        run.save(step, state_at(step))
    drive.heal()
    assert caught.value.rescued in str(caught.value)
    return caught.value.rescued


@pytest.mark.parametrize("fault", [errno.ENOTCONN, errno.ESTALE, errno.EIO, "unmounted"])
def test_training_goes_on_through_an_outage_and_the_last_save_lands(drive, fault, caplog):
    with surefoot.Run(drive.path / "run") as run:
        run.save(1, state_at(1)).result()
        drive.unmount() if fault == "unmounted" else drive.set(fail=fault)
        futures = [run.save(step, state_at(step)) for step in range(2, 10)]
        assert not futures[-1].done()
        later(0.5, drive.mount if fault == "unmounted" else drive.heal)
    assert steps_in(drive.backing / "run") == [1, 9]
    assert_state_at(surefoot.load(drive.backing / "run"), 9)
    assert all("a later save replaced it" in str(each.exception()) for each in futures[:-1])
    began, ended = warnings_in(caplog)
    assert "is unreachable" in began and "up to 600 s" in began and "is back after" in ended
    assert litter(drive.backing / "run") == []


def test_an_outage_is_warned_of_again_while_it_lasts(drive, caplog, monkeypatch):
    set_waits(monkeypatch, REMINDER=0.2)
    with surefoot.Run(drive.path / "run", background=False) as run:
        drive.set(fail=errno.ENOTCONN)
        later(1.5, drive.heal)
        assert run.save(1, state_at(1)).done(), "a foreground save has no snapshot, so it waits"
    assert sum("is still out after" in each for each in warnings_in(caplog)) >= 2


def test_opening_and_resuming_wait(drive):
    train(drive.path / "run", [4])
    drive.set(fail=errno.ENOTCONN)
    later(0.5, drive.heal)
    with surefoot.Run(drive.path / "run") as run:
        drive.set(fail=errno.EIO, only=["read"])
        later(0.5, drive.heal)
        state, step = run.resume(state_at(0))
    assert step == 4
    assert_state_at(state, 4)


def test_a_mount_that_hangs_is_reported_and_does_not_hold_the_process(drive):
    code = """
        import atexit, sys, numpy as np, surefoot
        from support.clock import set_waits
        set_waits(SILENCE=1)
        atexit.register(print, "ending", flush=True)
        run = surefoot.Run(sys.argv[1] + "/run", patience=2)
        print("open", flush=True)
        input()
        try:
            with run:
                run.save(1, {"w": np.ones(9)})
        except surefoot.SaveError as error:
            print(error.rescued, error, flush=True)
    """
    with started(code, drive.path) as process:
        drive.set(hang=True, only=["fsync"])
        print(file=process.stdin)
        rescued, message = process.stdout.readline().split(" ", 1)
        assert str(drive.path) in message and "has not answered" in message
        assert process.stdout.readline() == "ending\n"
        drive.heal()
        assert process.wait() == 0
    assert surefoot.load(rescued)["w"].sum() == 9


def test_a_hang_that_ends_costs_nothing(drive, monkeypatch, caplog):
    set_waits(monkeypatch, SILENCE=0.5)
    with surefoot.Run(drive.path / "run") as run:
        drive.set(hang=True, only=["fsync"])
        for step in (1, 2, 3):
            run.save(step, state_at(step))
        drive.heal()
    assert steps_in(drive.backing / "run")[-1] == resumed_step(drive.backing / "run") == 3
    assert "has not answered" in warnings_in(caplog)[0]


def test_a_preemption_signal_cuts_the_waiting_short(drive):
    code = """
        import sys, numpy as np, surefoot
        with surefoot.Run(sys.argv[1] + "/run") as run:
            run.stop_requested
            print("open", flush=True)
            input()
            run.save(5, {"w": np.ones(9)})
    """
    with started(code, drive.path) as process:
        drive.set(fail=errno.ENOTCONN)
        print(file=process.stdin)
        assert any("is unreachable" in line for line in process.stderr)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 1 and "was rescued" in process.stderr.read()
    drive.heal()
    surefoot.Run(drive.path / "run").close()
    assert steps_in(drive.path / "run") == [5]


def test_the_next_run_takes_a_rescued_save_back_in(drive, rescue_root, caplog):
    train(drive.path / "run", [1])
    assert_state_at(surefoot.load(rescue(drive, 7)), 7)
    assert rescue_root.stat().st_mode & 0o077 == 0
    assert resumed_step(drive.path / "run") == 7
    assert "has been moved into" in warnings_in(caplog)[-1]
    assert os.listdir(rescue_root) == litter(drive.path / "run") == []
    train(drive.path / "run", [8], keep=1)
    assert steps_in(drive.path / "run") == [8], "the history goes on"


def test_a_first_save_is_taken_back_in_too(drive):
    rescue(drive, 7)
    assert resumed_step(drive.path / "run") == 7


def test_a_rescued_save_does_not_rewind_a_run_that_has_moved_on(drive, caplog):
    train(drive.path / "run", [1])
    rescued = rescue(drive, 2)
    train(drive.backing / "run", [50])  # under another path, as another machine would
    assert resumed_step(drive.path / "run") == 50
    assert rescued in warnings_in(caplog)[-1]
    assert_state_at(surefoot.load(rescued), 2)


@pytest.mark.parametrize("earlier", [[], [1]])
def test_a_rescued_save_does_not_refill_a_folder_that_was_cleared(drive, earlier):
    train(drive.path / "run", earlier)
    rescue(drive, 2)
    shutil.rmtree(drive.path / "run")
    assert [resumed_step(drive.path / "run") for _ in range(2)] == [0, 0]


def test_a_rescued_save_that_has_rotted_is_not_taken_in(drive):
    train(drive.path / "run", [1])
    flip(data_of(surefoot.checkpoints(rescue(drive, 2))[0]), -9)
    assert resumed_step(drive.path / "run") == 1


def test_a_rescue_folder_that_others_can_write_to_is_not_used(drive, rescue_root):
    train(drive.path / "run", [1])
    rescue(drive, 2)
    rescue_root.chmod(0o777)
    assert resumed_step(drive.path / "run") == 1


def test_doctor_lists_rescued_saves(drive, tmp_path, command):  # noqa: F811
    rescued = rescue(drive, 7)
    for folder, level in [(drive.path / "run", "warning"), (tmp_path / "other", "note")]:
        findings = command("doctor", folder, "--json").json["findings"]
        [found] = [each for each in findings if each["topic"] == "rescued"]
        assert found["level"] == level and rescued in found["message"]


def test_a_full_disk_is_no_outage_and_its_state_is_rescued(small_disk):
    with surefoot.Run(small_disk, max_failures=2, background=False) as run:
        for step in (1, 2):
            assert run.save(step, state_at(step, 5_000_000)).exception()
        with pytest.raises(surefoot.SaveError, match="The last 2 saves failed") as caught:
            run.save(3, state_at(3, 5_000_000))
        assert steps_in(caught.value.rescued) == [3]
        run.save(4, state_at(4))
    assert not os.path.exists(caught.value.rescued), "a later commit makes it needless"


def test_without_max_failures_only_wait_and_close_raise(small_disk):
    run = surefoot.Run(small_disk, max_failures=None)
    for step in range(1, 6):
        run.save(step, state_at(step, 5_000_000))
    with pytest.raises(surefoot.SaveError, match="step 5"):
        run.close()


def test_workers_wait_out_an_outage_together(drive):
    everyone = threading.Barrier(2)

    def work(rank):
        with surefoot.Run(drive.path / "run", distributed=True) as run:
            if everyone.wait() == 0:
                drive.set(fail=errno.ENOTCONN)
                later(1, drive.heal)
            everyone.wait()
            return run.save(1, state_at(1)).result().step

    assert on_threads(2, work) == [1, 1]
    assert_state_at(surefoot.load(drive.backing / "run"), 1)


@portable
@pytest.mark.parametrize("value", [-1, float("nan"), "600", None, True])
def test_a_patience_that_is_no_number_of_seconds_is_refused(tmp_path, value):
    with pytest.raises((TypeError, ValueError), match="patience"):
        surefoot.Run(tmp_path, patience=value)


@portable
def test_due_counts_from_the_last_save(tmp_path):
    with surefoot.Run(tmp_path) as run:
        assert not run.due(3600)
        wait_until(lambda: run.due(1))
        run.save(1, state_at(1))
        assert not run.due(1)


def test_due_is_true_after_a_preemption_signal(tmp_path):
    with surefoot.Run(tmp_path) as run:
        assert not run.due(3600)
        signal.raise_signal(signal.SIGTERM)
        assert run.due(3600) and run.stop_requested


@portable
def test_workers_agree_on_what_is_due(tmp_path):
    def work(rank):
        with surefoot.Run(tmp_path, distributed=True) as run:
            return run.due(3600), run.due(3600 * rank)

    assert on_threads(2, work) == [(False, True)] * 2


@portable
def test_timings_are_those_of_the_last_save(tmp_path):
    with surefoot.Run(tmp_path) as run:
        assert run.timings is None
        began = time.perf_counter()
        checkpoint = run.save(1, state_at(1, 1000)).result()
        whole = time.perf_counter() - began
    assert 0 < run.timings.paused < whole and 0 < run.timings.writing < whole
    assert run.timings.bytes == data_of(checkpoint).stat().st_size


@portable
def test_a_save_that_the_released_format_rescued_is_taken_in(tmp_path):
    (folder := tmp_path / "run").mkdir()
    released = Path(__file__).parents[1] / "fixtures/rescued-1/run"
    shutil.copytree(released, rescue_folder_of(folder) / "run-abcdef")
    assert resumed_step(folder) == 7


@pytest.mark.parametrize("number", [signal.SIGTERM, getattr(signal, "SIGKILL", None)])
def test_a_job_that_is_ended_while_it_waits_loses_nothing(drive, rescue_root, number):
    code = """
        import signal, sys, numpy as np, surefoot
        from support.clock import set_waits
        set_waits(OPERATION_PAUSES=(), CALL=0)
        signal.signal(signal.SIGTERM, lambda *_: None)
        with surefoot.Run(sys.argv[1] + "/run") as run:
            print("open", flush=True)
            input()
            run.save(5, {"w": np.ones(9)})
    """

    def is_rescued():
        return any(rescue_root.glob("*/*/*.index")) and not any(rescue_root.glob("*/*/*.pending"))

    with started(code, drive.path) as process:
        drive.set(fail=errno.ENOTCONN)
        print(file=process.stdin)
        wait_until(is_rescued)
        process.send_signal(number)
        assert process.wait(30)
    drive.heal()
    surefoot.Run(drive.path / "run").close()
    assert steps_in(drive.path / "run") == [5]
