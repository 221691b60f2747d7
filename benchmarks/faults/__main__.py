"""Runs the fault campaign on Surefoot and its peers: python -m benchmarks.faults

Needs Linux, and root for power cuts and full disks. Exits non-zero unless Surefoot comes through.
"""

import argparse
import collections
import logging
import multiprocessing
import os
import random
import sys
import tempfile
import warnings
from pathlib import Path

from . import trials
from .savers import SAVERS

COUNTS = {"kills": 1000, "cuts": 100, "full_disks": 100, "damage": 1000}


def campaign(name, arguments):
    saver, sound = SAVERS[name], True
    saver.warm_up()
    for fault in COUNTS:
        if count := getattr(arguments, fault):
            draws = random.Random(arguments.seed)
            with tempfile.TemporaryDirectory() as scratch:
                found = collections.Counter(
                    getattr(trials, fault)(saver, Path(scratch), count, draws)
                )
            outcomes = ", ".join(f"{n} {outcome}" for outcome, n in found.most_common())
            print(f"{name}, {count} {fault.replace('_', ' ')}: {outcomes}", flush=True)
            sound &= found.keys() <= {"resumed", "fell back"}
    sys.exit(name == "surefoot" and not sound)


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--savers", nargs="+", choices=SAVERS, default=list(SAVERS))
    for fault, count in COUNTS.items():
        options.add_argument(f"--{fault.replace('_', '-')}", type=int, default=count, metavar="N")
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()
    if (arguments.cuts or arguments.full_disks) and os.geteuid():
        options.error("mounting takes root; to do without, pass --cuts 0 --full-disks 0")
    os.environ.update(JAX_PLATFORMS="cpu", TF_CPP_MIN_LOG_LEVEL="3", OMP_NUM_THREADS="1")
    logging.disable()
    warnings.simplefilter("ignore")
    failed = False
    for name in arguments.savers:  # Each in a process that has imported no other.
        process = multiprocessing.get_context("fork").Process(
            target=campaign, args=(name, arguments)
        )
        process.start()
        process.join()
        failed |= bool(process.exitcode)
    return failed


if __name__ == "__main__":
    sys.exit(main())
