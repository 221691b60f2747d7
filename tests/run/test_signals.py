"""Saving stays right, and ends, under signals, forks and states that are too large to walk."""

import concurrent.futures
import sys

import pytest
from support.runs import python

import surefoot

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs timers, fork and rlimits")


def output_of(code, folder):
    """What a script prints. It must exit 0, which it does not if it deadlocks or loses work."""
    done = python(code, cwd=folder)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.strip()


def test_a_handler_that_saves_inside_a_save_never_mixes_two_steps(tmp_path):
    """The handler fires while the loop's save waits for the one before. No array ever changes."""
    code = """
        import signal, numpy as np, surefoot

        def state(step):
            return {f"w{i}": np.full(16384, step, "f4") for i in range(300)}

        mixed = []
        for attempt in range(8):
            first, best, current = state(1), state(2), state(3)
            with surefoot.Run(f"run{attempt}", keep=None) as run:
                signal.signal(signal.SIGALRM, lambda *_: run.save(3, current))
                run.save(1, first)
                signal.setitimer(signal.ITIMER_REAL, 0.005)
                run.save(2, best)
                signal.setitimer(signal.ITIMER_REAL, 0)
            for checkpoint in surefoot.checkpoints(f"run{attempt}"):
                try:
                    values = np.unique(list(checkpoint.load().values())).tolist()
                except surefoot.DamagedError:
                    values = "bytes that fail their checksum"
                if values != [checkpoint.step]:
                    mixed.append(f"step {checkpoint.step} holds {values}")
        print(mixed)
    """
    assert output_of(code, tmp_path) == "[]"


def test_a_handler_that_saves_at_any_instant_of_a_save_never_deadlocks(tmp_path):
    code = """
        import faulthandler, random, signal, numpy as np, surefoot

        signal.signal(signal.SIGALRM, lambda *_: run.save(step, state))
        with surefoot.Run("run", keep=2) as run:
            for step in range(1, 401):
                faulthandler.dump_traceback_later(15, exit=True)
                state = {"w": np.full(8, step)}
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 2e-4))
                run.save(step, state)
                signal.setitimer(signal.ITIMER_REAL, 0)
        print(surefoot.load("run")["w"][0])
    """
    assert output_of(code, tmp_path) == "400"


def test_ctrl_c_at_any_instant_of_waiting_for_a_save_never_deadlocks(tmp_path):
    code = """
        import contextlib, faulthandler, random, signal, numpy as np, surefoot

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with surefoot.Run("run", keep=2) as run:
            for step in range(1, 300):
                faulthandler.dump_traceback_later(15, exit=True)
                run.save(step, {"w": np.full(8, step)})
                for _ in range(10):
                    with contextlib.suppress(KeyboardInterrupt):
                        try:
                            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 5e-5))
                            run.wait()
                        finally:
                            signal.setitimer(signal.ITIMER_REAL, 0)
            run.save(300, {"w": np.full(8, 300)})
        print(surefoot.load("run")["w"][0])
    """
    assert output_of(code, tmp_path) == "300"


def test_a_script_that_catches_ctrl_c_and_saves_again_exits_zero(tmp_path):
    """Status 120 is for a last save that failed unnoticed."""
    code = """
        import contextlib, random, signal, numpy as np, surefoot

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with surefoot.Run("run", keep=2, background=False) as run:
            for step in range(1, 1000):
                with contextlib.suppress(KeyboardInterrupt):
                    try:
                        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 2e-4))
                        run.save(step, {"w": np.full(8, step)})
                    finally:
                        signal.setitimer(signal.ITIMER_REAL, 0)
            run.save(1000, {"w": np.full(8, 1000)})
        print(surefoot.load("run")["w"][0])
    """
    assert output_of(code, tmp_path) == "1000"


@pytest.mark.parametrize(
    "lock",
    [
        "saving._condition",
        "logging.root.handlers[0].lock",
        "logging._lock",
        "threading._active_limbo_lock",
    ],
)
def test_a_handler_saves_while_the_script_holds_a_lock_of_the_standard_library(tmp_path, lock):
    """The save that it waits for logs a warning, and the handler's own starts threads."""
    code = f"""
        import faulthandler, logging, signal, threading, numpy as np, surefoot
        from support.clock import set_waits
        from support import failpoints

        faulthandler.dump_traceback_later(30, exit=True)
        set_waits(THREAD_START=0.2, LOG_LOCK=0.1)
        logging.basicConfig()
        locked = threading.Event()
        state = {{"w": np.ones(1 << 20, "f4"), "v": np.ones(1 << 20, "f4")}}
        signal.signal(signal.SIGALRM, lambda *_: print(run.save(3, state).result().step))
        with surefoot.Run("run") as run:
            run.save(1, state).result()
            failpoints.before("list folder", lambda *_: locked.wait())
            logging.root.setLevel(logging.DEBUG)  # Loggers must now look their levels up again.
            saving = run.save(2, state)
            with {lock}:
                locked.set()
                signal.raise_signal(signal.SIGALRM)
    """
    assert output_of(code, tmp_path) == "3"


def test_ctrl_c_during_a_snapshot_leaves_no_thread_writing_into_the_next(tmp_path):
    code = """
        import signal, threading, numpy as np, surefoot
        from support import failpoints

        def state(step):
            return {f"w{i}": np.full(1 << 16, step, "f4") for i in range(4)}

        copying, copied, writing = (threading.Event() for _ in range(3))

        def slow_copy(copy, *arguments):
            if threading.current_thread() is threading.main_thread():
                copying.wait()
            elif not copying.is_set():
                copying.set()
                signal.setitimer(signal.ITIMER_REAL, 0.3)
                writing.wait()
                copy(*arguments)
                return copied.set()
            copy(*arguments)

        def slow_open(*arguments):
            writing.set()
            copied.wait()

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with surefoot.Run("run") as run:
            failpoints.intercept("snapshot an array", slow_copy)
            failpoints.before("open to write", slow_open)
            try:
                run.save(1, state(1))
            except KeyboardInterrupt:
                run.save(2, state(2))
        print(np.unique(list(surefoot.load("run").values())))
    """
    assert output_of(code, tmp_path) == "[2.]"


def test_the_future_works_with_the_standard_library(tmp_path):
    with surefoot.Run(tmp_path) as run:
        saving = run.save(1, {"seen": 1})
        assert isinstance(saving, concurrent.futures.Future) and not saving.cancel()
        assert list(concurrent.futures.as_completed([saving], timeout=60)) == [saving]
        assert saving.done() and not saving.running() and saving.exception(0) is None


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_process_forked_at_any_instant_holds_no_file_that_is_read_or_written(tmp_path):
    code = """
        import os, threading, numpy as np, surefoot

        def work():
            with surefoot.Run("run", keep=1, background=False) as run:
                while not enough:
                    run.save(1, {"w": np.ones(8)}).result().load()

        enough, holders, folder = False, 0, os.path.realpath("run")
        with surefoot.RecordWriter("run/data.tfrecord") as writer:
            writer.write(bytes(1 << 20))
            thread = threading.Thread(target=work)
            thread.start()
            for _ in range(100):
                if not (pid := os.fork()):
                    links = [f"/proc/self/fd/{n}" for n in os.listdir("/proc/self/fd")]
                    os._exit(any(os.path.realpath(link).startswith(folder) for link in links))
                holders += bool(os.waitpid(pid, 0)[1])
            enough = True
            thread.join()
        print(holders, len(list(surefoot.read_records("run/data.tfrecord"))))
    """
    assert output_of(code, tmp_path) == "0 1"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_process_forked_during_a_save_holds_no_file_of_the_run(tmp_path):
    """Held by a data loader's worker, a pruned checkpoint's space would never be freed."""
    code = """
        import contextlib, multiprocessing, os, numpy as np, surefoot

        def held():
            links = []
            for number in os.listdir("/proc/self/fd"):
                with contextlib.suppress(FileNotFoundError):  # It has been closed since.
                    links.append(os.readlink(f"/proc/self/fd/{number}"))
            return [link for link in links if link.startswith(os.path.realpath("run") + "/")]

        forking, found = multiprocessing.get_context("fork"), []
        answers = forking.SimpleQueue()
        with surefoot.Run("run", keep=1) as run:
            for step in range(1, 6):
                saving = run.save(step, {"w": np.full(16 << 20, step, "f4")})
                while not (saving.done() or any(".data" in path for path in held())):
                    pass
                worker = forking.Process(target=lambda: answers.put(held()))
                worker.start()
                found += map(os.path.basename, answers.get())
                worker.join()
                saving.result().verify()
        print(found)
    """
    assert output_of(code, tmp_path) == "[]"


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_shared_lists_nested_forty_deep_are_refused_quickly(tmp_path):
    """They are 41 objects in memory, and a trillion as a tree."""
    code = """
        import faulthandler, resource, psutil, surefoot

        nested = [0]
        for _ in range(40):
            nested = [nested, nested]
        with surefoot.Run("run") as run:
            cap = psutil.Process().memory_info().vms + (1 << 30)
            resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
            faulthandler.dump_traceback_later(20, exit=True)
            try:
                run.save(1, {"nested": nested})
            except surefoot.SurefootError as error:
                print("refused:", error)
    """
    line = output_of(code, tmp_path)
    assert line.startswith("refused:") and "nested" in line


def test_shared_lists_nested_forty_deep_are_refused_as_a_target_too(tmp_path):
    code = """
        import faulthandler, surefoot

        nested = [0]
        for _ in range(40):
            nested = [nested, nested]
        with surefoot.Run("run") as run:
            run.save(1, {"nested": []})
            faulthandler.dump_traceback_later(20, exit=True)
            try:
                run.resume({"nested": nested})
            except surefoot.SurefootError as error:
                print(error.reason)
    """
    assert output_of(code, tmp_path).startswith("Cannot checkpoint 'nested/")


def test_many_shared_values_that_fit_are_still_saved(tmp_path):
    state = {"grid": [[[0] * 50] * 50] * 50}
    with surefoot.Run(tmp_path) as run:
        assert run.save(1, state).result().load() == state
