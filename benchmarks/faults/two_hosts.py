"""Kills either of two workers that share a folder over sshfs: python -m benchmarks.faults.two_hosts

Needs Linux, root and sshfs. Each worker has a mount and a host name of its own. Exits non-zero
unless no acknowledged save is lost, and the run ends with the weights of an unbroken one.

The workers train on NumPy and save every step, each with an unmarked position and momentum of its
own. Local files stand for the engine's collectives. The workers are killed in turn at random
moments, and half of the kills take the worker's mount too. The other worker is ended a moment
later, and both start again.
"""

import argparse
import contextlib
import os
import random
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
_ENDLESS = 1 << 30

# Files on the local disk stand for the engine's collectives. Each worker's position and momentum
# are its own and unmarked, and the weights depend on both.
WORKER = """
    import hashlib, os, sys
    import numpy as np
    import surefoot
    from support.workers import join_through_files
    from surefoot.runtime import distributed_engines

    def say(*words):
        os.write(1, " ".join(map(str, words)).encode() + b"\\n")

    rank, folder, steps = join_through_files(), sys.argv[4], int(sys.argv[5])
    weights, momentum = np.zeros((2, 100_000), np.float32)
    state = {"weights": weights, "momentum": momentum, "position": rank}
    with surefoot.Run(folder, distributed=True, keep=2) as run:
        state, done = run.resume(state)
        say("resumed", done)
        for step in range(done + 1, steps + 1):
            batch = np.random.default_rng(state["position"]).random(len(weights), np.float32)
            state["position"] += 2
            momentum[:] = 0.9 * momentum + weights - batch
            both = distributed_engines.find().gather(momentum.view(np.int32)).view(np.float32)
            weights -= 0.1 * both.mean(axis=0)
            say("saved", run.save(step, state).result().step)
    say("weights", hashlib.sha256(weights).hexdigest())
"""


@contextlib.contextmanager
def _job(scratch, folders, steps):
    """Both workers. As a launcher would, it ends whichever is left."""
    from support.real_mounts import start_on

    with tempfile.TemporaryDirectory(dir=scratch) as meeting, contextlib.ExitStack() as stack:
        workers = []
        for rank, folder in enumerate(folders):
            workers.append(
                start_on(f"host{rank}", WORKER, scratch, meeting, rank, 2, folder, steps)
            )
            stack.callback(workers[-1].communicate)
            stack.callback(workers[-1].kill)
        yield workers


def _hear(worker, word):
    said = worker.stdout.readline().split()
    if said[:1] != [word]:
        sys.exit(f"A worker DIED: {said} {worker.stderr.read()}")
    return int(said[1])


def _resumed(workers, acknowledged):
    steps = {_hear(worker, "resumed") for worker in workers}
    if len(steps) > 1 or min(steps) < acknowledged:
        sys.exit(f"The workers WENT BACK to {steps}, though step {acknowledged} was saved.")
    return min(steps)


def _finish(scratch, folders, acknowledged, steps):
    with _job(scratch, folders, steps) as workers:
        _resumed(workers, acknowledged)
        outputs = [(worker.stdout.read(), worker.stderr.read()) for worker in workers]
    if not all("weights" in output for output, _ in outputs):
        sys.exit(f"A worker DIED: {outputs}")
    return [output.split()[-1] for output, _ in outputs]


def trial(scratch, server, kills, draws):
    mounts, acknowledged, seconds = [server.mount(), server.mount()], 0, []
    for number in range(kills):
        victim, loses_mount = number % 2, number % 4 in (1, 2)
        with _job(scratch, [mount.path / "run" for mount in mounts], _ENDLESS) as workers:
            acknowledged = _resumed(workers, acknowledged)
            for _ in range(draws.randint(1, 2)):
                began = time.monotonic()
                acknowledged = _hear(workers[victim], "saved")
                seconds.append(time.monotonic() - began)
            time.sleep(draws.uniform(0, seconds[-1]))  # Nearly all of a step is its save.
            workers[victim].kill()
            if loses_mount:
                mounts[victim].kill()
                mounts[victim] = server.mount()
            time.sleep(draws.uniform(0, seconds[-1]))  # The other goes on for a while.
            workers[1 - victim].kill()
            said = " ".join(worker.stdout.read() for worker in workers).split()
            acknowledged = max([acknowledged, *map(int, said[1::2])])
    steps = acknowledged + 3
    weights = _finish(scratch, [mount.path / "run" for mount in mounts], acknowledged, steps)
    if weights != _finish(scratch, [scratch / "unbroken"] * 2, 0, steps):
        sys.exit("The run ended with WRONG WEIGHTS.")
    print(
        f"{kills} kills in {steps} steps, and the weights of an unbroken run. "
        f"The median step took {sorted(seconds)[len(seconds) // 2]:.2f} s."
    )


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--kills", type=int, default=20, metavar="N")
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()
    if os.geteuid() or arguments.kills < 1:
        options.error("it takes root, and one kill or more")
    sys.path.insert(0, str(ROOT / "tests"))  # Its modules import each other as `support`.
    os.environ["PYTHONPATH"] = os.pathsep.join(str(ROOT / part) for part in ("src", "tests"))
    from support.real_mounts import served

    with tempfile.TemporaryDirectory() as scratch, served("sshfs", scratch) as server:
        trial(Path(scratch), server, arguments.kills, random.Random(arguments.seed))


if __name__ == "__main__":
    main()
