"""A signal to every process of a job leaves a `DataLoader`'s workers to finish the step."""

import contextlib
import os
import signal
import sys
import textwrap
import time

import psutil
import pytest
from support.forking import having_imported
from support.runs import steps_in

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="signals a process group")

PRELUDE = """
import multiprocessing, os, signal, subprocess, sys, time, torch, surefoot

def signal_job(name="TERM"):
    # From another process, since PyTorch's workers leave quietly if their parent sends it.
    subprocess.run(["sh", "-c", f"kill -{name} -{os.getpgrp()}"], start_new_session=True)

class Items(torch.utils.data.Dataset):
    def __init__(self, at=None, act=None, *arguments):
        self.at, self.act, self.arguments = at, act, arguments

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == self.at:
            self.act(*self.arguments)
        return index

def loader(*arguments, **options):
    return torch.utils.data.DataLoader(Items(*arguments), **{"num_workers": 2, **options})

def hang():
    open("hanging", "w").close()
    sum(range(10**13))  # Native code that keeps the interpreter's lock.

def start_program():
    subprocess.run(["cp", "/proc/self/status", "status"])

def until_hanging():
    while not os.path.exists("hanging"):
        time.sleep(0.01)
    time.sleep(0.1)

if __name__ == "__main__":
    os.setsid()
    os.chdir(os.path.dirname(__file__))
    print(file=open(f"session-{os.getpid()}", "w"))
"""


@pytest.fixture(scope="module")
def launch():
    with having_imported("torch", "support.runs") as launch:
        yield launch


def living(folder):
    """The processes of the script's session."""
    (marker,) = folder.glob("session-*")
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            is_ours = f"session-{os.getsid(process.pid)}" == marker.name
            if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@pytest.fixture
def job(launch, tmp_path):
    """Runs a script in a session of its own, and requires that no process outlives it."""

    def run(code):
        script = tmp_path / "script.py"
        script.write_text(PRELUDE + textwrap.indent(textwrap.dedent(code), "    "))
        try:
            lines = launch([[script]]).splitlines(keepends=True)
            return "".join(line for line in lines if "in a temporary folder" not in line)
        finally:
            deadline = time.monotonic() + 30
            while (left := living(tmp_path)) and time.monotonic() < deadline:
                time.sleep(0.05)
            for process in left:
                process.kill()
            assert not left

    return run


@pytest.mark.parametrize(
    ("name", "method", "is_persistent"),
    [
        ("TERM", "fork", False),
        ("USR1", "fork", True),
        ("TERM", "spawn", True),
        ("USR1", "forkserver", False),
    ],
)
def test_the_step_is_saved_when_the_signal_comes_while_it_waits_for_a_batch(
    job, tmp_path, name, method, is_persistent
):
    output = job(f"""
        options = dict(multiprocessing_context="{method}", persistent_workers={is_persistent})
        batches = loader(4, signal_job, "{name}", num_workers=1, prefetch_factor=1, **options)
        with surefoot.Run("run") as run:
            for step, batch in enumerate(batches, 1):
                stop = run.stop_requested
            assert stop
            run.save(step, {{"seen": batch}})
    """)
    assert (steps_in(tmp_path / "run"), output) == ([12], "")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_that_is_still_starting_is_spared(job, method):
    code = f"""
        with surefoot.Run("run") as run:
            run.stop_requested
            batches = iter(loader(num_workers=1, multiprocessing_context="{method}"))
            signal_job()
            print(len(list(batches)), run.stop_requested)
    """
    assert job(code) == "12 True\n"


def test_a_worker_that_is_in_native_code_until_the_run_has_closed_is_spared(job):
    code = """
        wait = "trap '' TERM; touch hanging; until [ -e closed ]; do sleep 0.05; done"
        with surefoot.Run("run") as run:
            run.stop_requested
            batches = iter(loader(0, os.system, wait, num_workers=1))
            until_hanging()
            signal_job()
        open("closed", "w").close()
        print(len(list(batches)))
    """
    assert job(code) == "12\n"


def test_batches_that_are_shared_through_files_still_arrive(job):
    """PyTorch starts a program of its own to look after those files."""
    code = """
        torch.multiprocessing.set_sharing_strategy("file_system")
        with surefoot.Run("run") as run:
            run.stop_requested
            print(len(list(loader(6, signal_job))), run.stop_requested)
    """
    assert job(code) == "12 True\n"


def test_workers_from_before_the_run_do_not_abort_its_save(job, tmp_path):
    job("""
        batches = iter(loader())
        next(batches), next(batches)
        with surefoot.Run("run") as run:
            run.stop_requested
            signal_job()
            while multiprocessing.active_children():
                time.sleep(0.2)
            run.save(2, {"lr": 0.1})
    """)
    assert steps_in(tmp_path / "run") == [2]


@pytest.mark.parametrize(
    ("name", "listen", "cause"),
    [
        ("TERM", "pass", "Terminated"),
        ("USR1", "run.stop_requested, run.close()", "User defined signal 1"),
        ("KILL", "run.stop_requested", "Killed"),
    ],
)
def test_a_signal_that_nobody_listens_for_still_ends_a_worker(job, name, listen, cause):
    code = f"""
        with surefoot.Run("run") as run:
            batches = iter(loader(num_workers=1))
            next(batches)
            {listen}
            try:
                os.system(f"kill -{name} {{multiprocessing.active_children()[0].pid}}")
                time.sleep(30)
            except RuntimeError as error:
                print(error)
    """
    assert f"killed by signal: {cause}" in job(code)


@pytest.mark.parametrize("end", ["pass", "batches._workers[0].terminate()"], ids=["exit", "asked"])
def test_the_parent_can_end_a_worker_that_hangs_in_native_code(job, end):
    code = f"""
        run = surefoot.Run("run")
        run.stop_requested
        sys.batches = batches = iter(loader(0, hang, persistent_workers=True))
        until_hanging()
        {end}
    """
    assert job(code) == ""


@pytest.mark.parametrize("hang", ["hang", "time.sleep, 600"], ids=["tied", "from a thread"])
def test_spared_workers_end_with_their_parent(job, hang):
    job(f"""
        import concurrent.futures
        run = surefoot.Run("run")
        run.stop_requested
        batches = loader(1, {hang})
        if "{hang}" == "hang":
            batches = iter(batches)
            until_hanging()
        else:
            batches = concurrent.futures.ThreadPoolExecutor().submit(iter, batches).result()
        next(batches)
        signal_job()
        os._exit(0)
    """)


def test_other_processes_get_their_signals_as_ever(job, tmp_path):
    code = """
        with surefoot.Run("run") as run:
            run.stop_requested
            list(loader(0, start_program, num_workers=1, multiprocessing_context="forkserver"))
            sys.modules["__main__"].__file__ = None  # This spares it the import of PyTorch.
            other = multiprocessing.get_context("forkserver").Process(target=time.sleep, args=[30])
            other.start()
            other.terminate()
            other.join()
            print(other.exitcode)
    """
    assert job(code) == f"{-signal.SIGTERM}\n"
    status = dict(line.split(":", 1) for line in (tmp_path / "status").read_text().splitlines())
    deaf = int(status["SigBlk"], 16) | int(status["SigIgn"], 16)
    assert not [number for number in (signal.SIGTERM, signal.SIGUSR1) if deaf >> number - 1 & 1]
