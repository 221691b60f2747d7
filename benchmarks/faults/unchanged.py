"""Harms unchanged scripts as they save, plain and protected: python -m benchmarks.faults.unchanged

Needs Linux, and root for power cuts. Exits non-zero unless every protected run resumes, and ends
with the weights of an unbroken one.

Each script trains a tiny model for three steps in an empty folder, and saves after each. A kill
comes at a random instant of a random save, which may be the first. Half the power cuts do too, and
half come right after a save returns. The script is then run again. With no save acknowledged,
starting at step 0 counts as resuming. The faults race with the script, so the plain counts vary.
"""

import argparse
import collections
import contextlib
import gc
import hashlib
import importlib
import io
import logging
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch

import surefoot

from .disks import Disk
from .scripts import SCRIPTS, STEPS

_FORK = multiprocessing.get_context("fork")
_PATIENCE_SECONDS = 120


def _train(script, folder, tell):
    """Returns a digest of the final weights."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        weights = torch.nn.utils.parameters_to_vector(script(str(folder), tell).parameters())
    return hashlib.sha256(weights.detach().numpy()).hexdigest()


class Process:
    """A script's run, forked from this process, which has the imports done."""

    def __init__(self, script, folder):
        self._pipe, pipe = _FORK.Pipe(duplex=False)
        self._process = _FORK.Process(target=self._run, args=(script, folder, pipe), daemon=True)
        self._process.start()
        pipe.close()
        self.said = {"resumed": 0, "saving": 0, "saved": 0}

    @staticmethod
    def _run(script, folder, pipe):
        def tell(event, value):
            pipe.send((event, value, time.monotonic()))

        try:
            tell("weights", _train(script, folder, tell))
        except BaseException:
            tell("error", traceback.format_exc())

    def events(self, patience=_PATIENCE_SECONDS):
        """Each with its time, until the process ends or is silent for too long."""
        with contextlib.suppress(EOFError):
            while self._pipe.poll(patience):
                event, self.said[event], when = self._pipe.recv()
                yield event, when

    def has_news(self):
        return self._pipe.poll()

    def catch_up(self, patience=0):
        collections.deque(self.events(patience), 0)

    def kill(self):
        self._process.kill()
        self._process.join()


class Trials:
    def __init__(self, script, scratch, draws):
        self._script, self._draws = script, draws
        self._seconds_per_save = 0.01
        self._weights = _train(script, scratch / "unbroken", lambda *_: None)
        _train(script, scratch / "unbroken", lambda *_: None)  # Resuming has imports of its own.
        gc.freeze()  # Or each fork's collector would copy all that it has inherited.

    def _run_until(self, folder, *, inside):
        """A new run, at a random instant inside one of its saves, or else right after one."""
        for _ in range(100):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            _flush(folder.parent)  # Or a power cut could bring back the last trial's files.
            process, step = Process(self._script, folder), self._draws.randint(1, STEPS)
            for event, when in process.events():
                if event == "saving":
                    began = when
                    if inside and process.said["saving"] >= step:
                        instant = when + self._draws.uniform(0, 1.2 * self._seconds_per_save)
                        time.sleep(max(0, instant - time.monotonic()))
                        if not process.has_news():
                            return process
                elif event == "saved":
                    self._seconds_per_save += (when - began - self._seconds_per_save) / 4
                    if not inside and process.said["saved"] >= step:
                        return process
            process.kill()
            if "error" in process.said:
                raise RuntimeError(f"The script fails without a fault:\n{process.said['error']}")
        raise RuntimeError("The saves are too quick to interrupt")

    def _resume(self, folder, acknowledged):
        process = Process(self._script, folder)
        process.catch_up(_PATIENCE_SECONDS)
        process.kill()
        self.last_error = process.said.get("error", "")
        if "weights" not in process.said:
            return "needed help"
        if process.said["weights"] != self._weights:
            return "WRONG VALUES"
        if process.said["resumed"] < acknowledged:
            return "went back" if process.said["resumed"] else "STARTED OVER"
        return "resumed"

    def kills(self, scratch, count):
        for _ in range(count):
            process = self._run_until(scratch / "run", inside=True)
            process.kill()
            process.catch_up()
            yield self._resume(scratch / "run", process.said["saved"])

    def cuts(self, scratch, count):
        with Disk(scratch) as disk:
            for number in range(count):
                process = self._run_until(disk.folder / "run", inside=number % 2)
                process.catch_up()  # First, since nobody hears what is said after the cut.
                disk.cut_power()
                process.kill()
                disk.restart()
                yield self._resume(disk.folder / "run", process.said["saved"])


def _flush(folder):
    descriptor = os.open(folder, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def campaign(name, mode, arguments):
    if mode == "protected":
        surefoot.protect()
    sound = True
    with tempfile.TemporaryDirectory() as scratch:
        trials = Trials(SCRIPTS[name][0], Path(scratch), random.Random(arguments.seed))
        for fault in ("kills", "cuts"):
            if count := getattr(arguments, fault):
                found = collections.Counter()
                for outcome in getattr(trials, fault)(Path(scratch), count):
                    found[outcome] += 1
                    if mode == "protected" and outcome != "resumed":
                        print(trials.last_error or outcome, file=sys.stderr)
                        sound = False
                outcomes = ", ".join(f"{n} {outcome}" for outcome, n in found.most_common())
                print(f"{name}, {mode}, {count} {fault}: {outcomes}", flush=True)
    sys.exit(not sound)


def main():
    modes = ["plain", "protected"]
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--scripts", nargs="+", choices=SCRIPTS, default=list(SCRIPTS))
    options.add_argument("--modes", nargs="+", choices=modes, default=modes)
    options.add_argument("--kills", type=int, default=50, metavar="N")
    options.add_argument("--cuts", type=int, default=20, metavar="N")
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()
    if arguments.cuts and os.geteuid():
        options.error("mounting takes root; to do without, pass --cuts 0")
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    logging.disable()
    warnings.simplefilter("ignore")
    failed = False
    for name in arguments.scripts:
        importlib.import_module(SCRIPTS[name][1])
        for mode in arguments.modes:
            process = _FORK.Process(target=campaign, args=(name, mode, arguments))
            process.start()
            process.join()
            failed |= bool(process.exitcode)
    return failed


if __name__ == "__main__":
    sys.exit(main())
