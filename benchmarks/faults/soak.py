"""A trainer, two evaluators and a scanner in one folder: python -m benchmarks.faults.soak

Runs on Windows too. Exits non-zero if a save fails, a value is wrong, a checkpoint is missed,
files are left over, or a process's handles, threads or memory grow.

One evaluator reads and scores every checkpoint, the other is five times slower than the trainer,
and the scanner holds every file that it sees, at times for 3 s. Growth compares the medians of the
first and last quarters.
"""

import argparse
import contextlib
import ctypes
import gc
import json
import logging
import math
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

import surefoot

from .values import SMALL, is_state_at, state_at

PAUSE = 0.25
SETTLING_SECONDS = 10
KEEP = surefoot.Keep(last=2, best=1, metric="score")
# A sample may catch a lease being renewed, or a thread on its way out. A leak gives hundreds.
ALLOWED_GROWTH = {"handles": 2, "threads": 2, "megabytes": 4}


def handle_count():
    if sys.platform != "win32":
        return psutil.Process().num_fds()
    # Wine reports no count, so ask about each handle that there could be.
    is_open, flags = ctypes.windll.kernel32.GetHandleInformation, ctypes.c_ulong()
    count = handle = highest = 0
    while (handle := handle + 4) < highest + 1024:  # Free numbers are reused, so gaps are short.
        if is_open(handle, ctypes.byref(flags)):
            count, highest = count + 1, handle
    return count


def megabytes():
    """Without mapped files, which the system may evict and so hide a leak."""
    memory = psutil.Process().memory_info()
    own = memory.vms if sys.platform == "win32" else memory.rss - getattr(memory, "shared", 0)
    return round(own / 1e6, 1)


class Gauge:
    """Samples this process, forty times in a run."""

    def __init__(self, seconds):
        self._interval, self._next, self._samples = seconds / 40, 0, []

    def sample(self):
        if time.monotonic() >= self._next:
            self._let_threads_end()
            self._next = time.monotonic() + self._interval
            gc.collect()
            self._samples.append((handle_count(), threading.active_count(), megabytes()))

    def _let_threads_end(self):
        """A released lease keeps its thread while the scanner holds its file.

        On Windows that is seven handles, since each lock is one. A leaked thread outstays the wait.
        """
        fewest = min((threads for _, threads, _ in self._samples), default=math.inf)
        deadline = time.monotonic() + SETTLING_SECONDS
        while threading.active_count() > fewest and time.monotonic() < deadline:
            time.sleep(0.05)

    def summary(self):
        """Medians of the first quarter and the last."""
        quarter = max(1, len(self._samples) // 4)
        return {
            name: [statistics.median_low(part) for part in (values[:quarter], values[-quarter:])]
            for name, values in zip(ALLOWED_GROWTH, zip(*self._samples))
        }


def score(step):
    return random.Random(step).random()


def trainer(folder, seconds):
    gauge, step, end = Gauge(seconds), 0, time.monotonic() + seconds
    with surefoot.Run(folder, keep=KEEP) as run:
        while not step or time.monotonic() < end:
            step += 1
            run.save(step, state_at(step, SMALL)).result()
            time.sleep(PAUSE)
            gauge.sample()
        step += 1
        run.save(step, state_at(step, SMALL), metrics={"last": 1}).result()
        print(json.dumps({"steps": step, **gauge.summary()}), flush=True)
        sys.stdin.read()  # Closing prunes once more, after the others have let go.


def evaluator(folder, seconds, every):
    gauge, steps = Gauge(seconds), []
    watcher = surefoot.watch(folder, every=every, name=f"every={every}")
    print("ready", flush=True)
    with contextlib.closing(watcher):
        for checkpoint in watcher:
            if not every:  # Slower than the trainer, so that only its lease saves the checkpoint.
                time.sleep(5 * PAUSE)
                newest = surefoot.load(folder)
                assert is_state_at(newest, int(newest["w0"][0]), SMALL)
            assert is_state_at(checkpoint.load(), checkpoint.step, SMALL)
            if every:
                checkpoint.report({"score": score(checkpoint.step)})
            steps.append(checkpoint.step)
            gauge.sample()
            if "last" in checkpoint.metrics:
                break
    assert steps == (list(range(1, steps[-1] + 1)) if every else sorted(set(steps))), steps
    print(json.dumps({"steps": len(steps), **gauge.summary()}))


def scanner(folder, _seconds):
    """Holds files as Python does, which on Windows forbids renaming and deleting them."""
    listener = threading.Thread(target=sys.stdin.read)
    listener.start()
    print("ready", flush=True)
    draws, opened = random.Random(0), 0
    while listener.is_alive():
        with contextlib.ExitStack() as held:
            for path in [*folder.glob("*"), *folder.glob(".surefoot/*")]:
                with contextlib.suppress(OSError):
                    held.enter_context(path.open("rb")).read(4096)
                    opened += 1
            time.sleep(3 if draws.random() < 0.02 else 0.1)  # Some holds outlast any retry.
        time.sleep(0.1)
    print(json.dumps({"files held": opened}))


ROLES = {
    "scanner": scanner,
    "evaluator of all": lambda *arguments: evaluator(*arguments, every=True),
    "evaluator of the newest": lambda *arguments: evaluator(*arguments, every=False),
    "trainer": trainer,
}


def soak(folder, seconds):
    """Each role's figures, and what went wrong."""
    with contextlib.ExitStack() as stack:
        processes = {}
        for role in ROLES:
            command = [sys.executable, "-m", __spec__.name, f"--seconds={seconds}"]
            process = processes[role] = subprocess.Popen(
                [*command, f"--role={role}", f"--folder={folder}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            assert role == "trainer" or process.stdout.readline().strip() == b"ready"
        figures = {"trainer": processes["trainer"].stdout.readline()}
        for role, process in processes.items():
            if figures["trainer"]:
                figures[role] = process.communicate(timeout=120)[0] or figures.get(role)
            if process.poll() or not figures["trainer"]:
                return {}, [f"the {role if figures['trainer'] else 'trainer'} failed"]
    figures = {role: json.loads(text) for role, text in figures.items()}
    problems = [
        f"the {name} of the {role} grew"
        for role, found in figures.items()
        for name, allowed in ALLOWED_GROWTH.items()
        if name in found and found[name][1] - found[name][0] > allowed
    ]
    last = figures["trainer"]["steps"]
    wanted = sorted({min(range(1, last + 1), key=score), last - 1, last})
    if (kept := [checkpoint.step for checkpoint in surefoot.checkpoints(folder)]) != wanted:
        problems.append(f"steps {kept} were kept, not {wanted}")
    for every in (True, False):  # An evaluator clears its held cursors away when it next moves on.
        list(surefoot.watch(folder, every=every, name=f"every={every}", timeout=0))
    # Two files and a report for each checkpoint, the state file, and the evaluators' cursors.
    files = [path.name for path in folder.rglob("*") if path.is_file()]
    if len(files) > 3 * len(wanted) + 3:
        problems.append(f"files are left over: {files}")
    return figures, problems


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--seconds", type=float, default=600)
    options.add_argument("--role", choices=ROLES, help=argparse.SUPPRESS)
    options.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = options.parse_args()
    logging.getLogger("surefoot").addFilter(lambda r: "temporary folder" not in r.getMessage())
    if arguments.role:
        return ROLES[arguments.role](arguments.folder, arguments.seconds)
    with tempfile.TemporaryDirectory() as scratch:
        figures, problems = soak(Path(scratch, "run"), arguments.seconds)
    for role, found in figures.items():
        print(f"{role}: {found}")
    print("problems:", "; ".join(problems) or "none")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
