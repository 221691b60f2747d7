"""What a slow mirror costs training: python -m benchmarks.mirror

Saves a 1 GiB state every few seconds, with no mirror and with one on a FUSE mount that is held to
20 MB/s. The two take turns, each in a new process. Needs Linux and FUSE.
"""

import argparse
import logging
import multiprocessing
import resource
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import surefoot
from tests.support import flakyfs

KEEP = 2


def train(pipe, folder, mirror, arguments):
    logging.disable()
    count, pauses, most, done = arguments.mebibytes << 14, [], 0, threading.Event()
    state = {f"w{n}": np.random.default_rng(n).random(count, np.float32) for n in range(16)}

    def count_checkpoints():
        nonlocal most
        while not done.wait(0.05):
            most = max(most, len(list(folder.glob("*.data-*"))))

    threading.Thread(target=count_checkpoints, daemon=True).start()
    run = surefoot.Run(folder, keep=KEEP, mirror=mirror)
    for step in range(arguments.saves + 1):
        state["w0"][0], began = step, time.perf_counter()
        future = run.save(step, state)
        pauses.append(time.perf_counter() - began)
        future.result()
        time.sleep(max(0, began + arguments.every - time.perf_counter()))
    done.set()
    arrived = len(surefoot.checkpoints(mirror)) if mirror else None
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    pipe.send((pauses[1:], most, peak, arrived))  # The first save also makes the snapshot's buffer.
    run.close()


def measure(is_mirrored, arguments):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as scratch, flakyfs.mounted(scratch) as mount:
        mount.set(rate=arguments.rate * 1e6)
        mirror = mount.path / "run" if is_mirrored else None
        folder = Path(scratch, "local")
        process = context.Process(target=train, args=(theirs, folder, mirror, arguments))
        process.start()
        theirs.close()
        result = ours.recv()
        process.kill()  # `close` would wait for the last copies, which adds nothing to the figures.
        process.join()
    return result


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--mebibytes", type=int, default=1024)
    options.add_argument("--rate", type=float, default=20, help="MB/s")
    options.add_argument("--saves", type=int, default=40)
    options.add_argument("--every", type=float, default=4, help="seconds between saves")
    options.add_argument("--rounds", type=int, default=1)
    arguments = options.parse_args()
    results = {False: [], True: []}
    for _ in range(arguments.rounds):
        for is_mirrored, found in results.items():
            found.append(measure(is_mirrored, arguments))
    pause, peak = {}, {}
    for is_mirrored, found in results.items():
        pauses = [each for result in found for each in result[0]]
        pause[is_mirrored], peak[is_mirrored] = statistics.median(pauses), max(r[2] for r in found)
        name = "mirror" if is_mirrored else "no mirror"
        print(
            f"{name:9}: pause {pause[is_mirrored] * 1e3:.0f} ms "
            f"({min(pauses) * 1e3:.0f} to {max(pauses) * 1e3:.0f}), at most "
            f"{max(r[1] for r in found)} checkpoints on disk at keep={KEEP}, "
            f"peak memory {peak[is_mirrored] / 1e6:.0f} MB, in the mirror {found[-1][3]}"
        )
    more = (peak[True] - peak[False]) / 1e6
    print(f"pause: {pause[True] / pause[False]:.2f} times as long; memory: {more:.0f} MB more")


if __name__ == "__main__":
    main()
