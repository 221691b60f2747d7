"""A crash at every storage operation of opening, saving and pruning, in turn."""

import contextlib
import itertools
import os
import random
import shutil
import signal

import pytest
from support.mounts import mounted
from support.runs import assert_state_at, litter, python, resumed_step, state_at, steps_in, train
from support.simulated_disk import Crash, SimulatedDisk

import surefoot
from surefoot.codec import table
from surefoot.runtime import exit_status


@pytest.fixture(autouse=True)
def forget_unfinished_saves():
    yield
    exit_status._unsettled.clear()


def crash_at(disk, number, keep):
    """The last step that was acknowledged, and whether the crash came."""
    acknowledged = 0
    disk.fail_at(number, Crash())
    with contextlib.suppress(Crash):
        run = surefoot.Run(disk.folder, keep=keep, background=False)
        acknowledged = run.resume(state_at(0))[1]
        for step in range(acknowledged + 1, acknowledged + 4):
            acknowledged = run.save(step, state_at(step)).result().step
        run.close()
    return acknowledged, disk.crashed


@pytest.mark.portable
@pytest.mark.parametrize("keep", [1, 2])
@pytest.mark.parametrize("unflushed", ["dropped", "kept", "some kept"])
def test_a_crash_at_any_operation_loses_nothing_acknowledged(disk, mount, keep, unflushed):
    for number in itertools.count():
        crashing = mount(SimulatedDisk(windows=disk.windows))
        acknowledged, crashed = crash_at(crashing, number, keep)
        chance = {"dropped": 0, "kept": 1, "some kept": 0.5}[unflushed]
        draws = random.Random(number)
        after = mount(crashing.restarted(lambda: draws.random() < chance))  # noqa: B023

        step = resumed_step(after.folder)
        assert step in (acknowledged, acknowledged + 1), crashing.log[-3:]
        after.clock += 3601  # No writer from before a reboot can be proved dead.
        train(after.folder, [step + 1, step + 2], keep=keep)
        assert steps_in(after.folder) == [step + 1, step + 2][-keep:], crashing.log[-3:]
        assert litter(after.folder) == [], crashing.log[-3:]
        if not crashed:
            break
    assert number > 50


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_sigkill_at_each_file_operation_of_a_real_process(tmp_path):
    code = """
        import itertools, os, signal, sys
        import psutil, surefoot
        from support.runs import state_at, train

        def die_at(number):
            count = itertools.count()
            def counted(call):
                def wrapper(*arguments):
                    if next(count) == number:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return call(*arguments)
                return wrapper
            for name in ("open", "write", "fsync", "close", "replace", "remove"):
                setattr(os, name, counted(getattr(os, name)))

        for number in itertools.count():
            folder = os.path.join(sys.argv[1], f"{number:03d}")
            if not (pid := os.fork()):
                run = surefoot.Run(folder, keep=1)
                run.save(1, state_at(1)).result()
                die_at(number)
                run.save(2, state_at(2)).result()
                os._exit(0)
            if not (status := os.waitpid(pid, 0)[1]):
                break
            print(status)
    """
    statuses = python(code, tmp_path).stdout.split()
    assert len(statuses) > 20 and set(statuses) == {str(int(signal.SIGKILL))}
    steps = []
    for folder in sorted(tmp_path.iterdir()):
        steps.append(resumed_step(folder))
        train(folder, [3], keep=1)
        assert (steps_in(folder), litter(folder)) == ([3], [])
    assert steps == sorted(steps) and set(steps) == {1, 2}


@pytest.mark.portable
def test_a_dead_writers_unfinished_save_goes_before_it_can_fill_the_disk(tmp_path, monkeypatch):
    code = """
        import os, sys, surefoot
        from support.runs import state_at
        from surefoot.codec import table
        table.build = lambda *_: os._exit(9)
        surefoot.Run(sys.argv[1]).save(1, state_at(1))
    """
    assert python(code, tmp_path).returncode == 9
    assert len(list(tmp_path.glob("ckpt.*"))) == 2
    during = []
    build = table.build

    def look(*arguments):
        during.extend(tmp_path.glob("ckpt.*-1.*"))
        return build(*arguments)

    monkeypatch.setattr(table, "build", look)
    train(tmp_path, [2])
    assert during == []


def test_a_real_power_cut_right_after_a_save_returns(tmp_path):
    image, copy = tmp_path / "disk.img", tmp_path / "cut.img"
    with mounted(tmp_path / "live", image=image) as live:
        run = surefoot.Run(live / "deep" / "run", keep=1, background=False)
        for step in (1, 2):
            run.save(step, state_at(step, size=5_000_000 if step == 2 else 64))
        (live / "unflushed").write_text("lost")
        shutil.copy(image, copy)
        run.close()
    with mounted(tmp_path / "after", image=copy) as after:
        assert_state_at(surefoot.load(after / "deep" / "run"), 2, size=5_000_000)
        assert not (after / "unflushed").exists() or not (after / "unflushed").read_text()
