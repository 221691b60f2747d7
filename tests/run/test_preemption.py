import os
import random
import signal
import threading
import time

import pytest
from support.runs import child, python, resumed_step, warnings_in

import surefoot

pytestmark = pytest.mark.portable
posix_only = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")

TRAINER = """
    import itertools, signal, sys, surefoot
    from support.runs import state_at

    def earlier(number, frame):
        print("earlier", flush=True)
        if sys.argv[2] == "exits":
            sys.exit(143)

    signal.signal(signal.SIGTERM, earlier)
    with surefoot.Run(sys.argv[1], keep=1, background=sys.argv[2] == "exits") as run:
        run.stop_requested
        print("ready", flush=True)
        for step in itertools.count(1):
            stop = run.stop_requested
            if stop or step % 1000 == 0:
                run.save(step, state_at(step))
            if stop:
                print(step, flush=True)
                break
"""


@posix_only
@pytest.mark.parametrize("seed", range(6))
def test_sigterm_at_a_random_moment_commits_the_step(tmp_path, seed):
    handler, status = [("returns", 0), ("exits", 143)][seed % 2]
    with child(TRAINER, tmp_path, handler) as process:
        time.sleep(random.Random(seed).uniform(0, 0.2))
        process.terminate()
        called, step = process.stdout.read().split()
    assert (called, process.returncode, resumed_step(tmp_path)) == (b"earlier", status, int(step))


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1" if os.name == "posix" else "SIGBREAK"])
def test_handlers_come_with_the_first_read_and_go_on_close(tmp_path, name):
    number = getattr(signal, name)
    before = signal.getsignal(number)
    with surefoot.Run(tmp_path) as run:
        assert signal.getsignal(number) == before
        assert run.stop_requested is False
        signal.raise_signal(number)
        assert run.stop_requested is True
    assert run.stop_requested is True
    assert signal.getsignal(number) == before


def test_another_thread_is_told_that_it_cannot_listen(tmp_path, caplog):
    with surefoot.Run(tmp_path) as run:
        thread = threading.Thread(target=lambda: run.stop_requested or run.stop_requested)
        thread.start()
        thread.join()
    (warning,) = warnings_in(caplog)
    assert "main thread" in warning


@posix_only
def test_a_forked_worker_still_ends_on_sigterm(tmp_path):
    code = """
        import os, signal, sys, surefoot
        with surefoot.Run(sys.argv[1] + "/best") as other, surefoot.Run(sys.argv[1]) as run:
            other.stop_requested, run.stop_requested
            if not (pid := os.fork()):
                signal.raise_signal(signal.SIGTERM)
                os._exit(0)
            print(os.waitpid(pid, 0)[1], run.stop_requested)
    """
    assert python(code, tmp_path).stdout.split() == [str(int(signal.SIGTERM)), "False"]
