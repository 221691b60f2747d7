"""A signal handler or Ctrl-C can cut in between any two lines of the calling thread."""

import _thread
import contextlib
import itertools
import sys

import pytest
from support.compatibility import zip_exactly
from support.runs import assert_state_at, python, resumed_step, state_at
from support.simulated_disk import SimulatedDisk

import surefoot

pytestmark = pytest.mark.portable


@contextlib.contextmanager
def cutting_in(number, action):
    """Calls `action` as this thread enters its `number`th Surefoot function, as a signal would.

    Counting begins as the state is captured: any earlier is the same as before the call.
    """
    calls, happened = [], []

    def trace(frame, event, argument):
        name = frame.f_code.co_name
        if frame.f_globals["__name__"].startswith("surefoot") and (calls or name == "capture"):
            calls.append(name)
            if len(calls) == number:
                happened.append(name)
                action()

    sys.settrace(trace)
    try:
        yield happened
    finally:
        sys.settrace(None)


@pytest.mark.parametrize("background", [True, False])
def test_a_handler_that_saves_in_the_middle_of_a_save(mount, background):
    for number in itertools.count(1):
        disk = mount(SimulatedDisk(windows=True))
        with surefoot.Run(disk.folder, keep=1, background=background) as run:
            run.save(1, state_at(1)).result()
            with cutting_in(number, lambda run=run: run.save(3, state_at(3)).result()) as happened:
                run.save(2, state_at(2))
        if not happened:
            break
        for checkpoint in surefoot.checkpoints(disk.folder):
            assert_state_at(checkpoint.load(), checkpoint.step)
        assert resumed_step(disk.folder) == 3, happened
    assert number > 30


@pytest.mark.parametrize("started", [True, False])
def test_ctrl_c_as_the_saving_thread_starts(tmp_path, monkeypatch, started):
    start = _thread.start_new_thread

    def interrupted(*arguments):
        if started:
            start(*arguments)
        raise KeyboardInterrupt

    with surefoot.Run(tmp_path) as run:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(_thread, "start_new_thread", interrupted)
            run.save(1, state_at(1))
        run.save(2, state_at(2))
    for step, checkpoint in zip_exactly([1, 2], surefoot.checkpoints(tmp_path)):
        assert_state_at(checkpoint.load(), step)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux writes on several threads")
def test_ctrl_c_as_the_disk_threads_start_leaves_none_behind(tmp_path):
    code = """
        import _thread, sys, threading, time, surefoot
        from support.runs import state_at
        start = _thread.start_new_thread

        def interrupted(*arguments):
            start(*arguments)
            raise KeyboardInterrupt

        _thread.start_new_thread = interrupted
        with surefoot.Run(sys.argv[1], background=False) as run:
            try:
                run.save(1, state_at(1, 5_000_000))
            except KeyboardInterrupt:
                print("stopped")
        time.sleep(0.1)  # The thread may not have begun yet.
        for thread in set(threading.enumerate()) - {threading.main_thread()}:
            thread.join()
    """
    done = python(code, tmp_path)
    assert (done.returncode, done.stdout) == (0, "stopped\n")
    assert list(tmp_path.glob("ckpt*")) == []
