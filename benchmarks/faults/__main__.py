"""Runs the fault campaign on Surefoot and its peers: python -m benchmarks.faults

Needs Linux, root for power cuts and full disks, and FUSE for bursts, lags, drops and outages.
Exits non-zero unless Surefoot comes through.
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

from . import machines, trials, unsteady
from .savers import SAVERS

FAULTS = {  # Each has its function, and its number of trials.
    "kills": (trials.kills, 1000),
    "cuts": (trials.cuts, 100),
    "full_disks": (trials.full_disks, 100),
    "damage": (trials.damage, 1000),
    "bursts": (unsteady.bursts, 60),
    "lags": (unsteady.lags, 20),
    "drops": (unsteady.drops, 20),
    "outages": (unsteady.outages, 100),
    "lost_machines": (machines.lost_machines, 100),
}


def campaign(name, arguments):
    saver, sound = SAVERS[name], True
    saver.warm_up()
    for fault, (run_trials, _) in FAULTS.items():
        if count := getattr(arguments, fault):
            draws = random.Random(arguments.seed)
            with tempfile.TemporaryDirectory() as scratch:
                found = collections.Counter(run_trials(saver, Path(scratch), count, draws))
            outcomes = ", ".join(f"{n} {outcome}" for outcome, n in found.most_common())
            print(f"{name}, {count} {fault.replace('_', ' ')}: {outcomes}", flush=True)
            sound &= found.keys() <= {"resumed", "fell back", "raised"}
    sys.exit(name == "surefoot" and not sound)


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--savers", nargs="+", choices=SAVERS, default=list(SAVERS))
    for fault, (_, count) in FAULTS.items():
        options.add_argument(f"--{fault.replace('_', '-')}", type=int, default=count, metavar="N")
    options.add_argument("--only", nargs="+", choices=FAULTS, default=list(FAULTS))
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()
    for fault in FAULTS.keys() - arguments.only:
        setattr(arguments, fault, 0)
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
