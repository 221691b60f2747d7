"""Times a 200 MB `tf.train.Checkpoint.write` over an earlier one, with and without protection.

    python benchmarks/protected_save.py [FOLDER]

The two take turns in one process. Stock is followed by a flush, which protection includes.
"""

import os
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import tensorflow as tf
from tensorflow.python.checkpoint.checkpoint import TrackableSaver

import surefoot

ROUNDS = 9


def measure(save):
    """Seconds, and the most memory that the save added, in MB."""
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch():
        while not done.wait(0.01):
            seen.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.perf_counter()
    save()
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    return seconds, (max(seen) - seen[0]) / 1e6


def main(folder):
    checkpoint = tf.train.Checkpoint(
        w=[tf.Variable(tf.random.normal([5_000_000])) for _ in range(10)]
    )
    stock_save = TrackableSaver.save
    surefoot.protect()
    protected_save = TrackableSaver.save

    def stock():
        TrackableSaver.save = stock_save
        checkpoint.write(str(folder / "stock"))
        for path in folder.glob("stock.*"):
            with open(path, "r+b") as file:
                os.fsync(file.fileno())

    def protected():
        TrackableSaver.save = protected_save
        checkpoint.write(str(folder / "protected"))

    rounds = [(measure(stock), measure(protected)) for _ in range(ROUNDS + 1)][1:]
    for name, results in zip(("stock + flush", "protected"), zip(*rounds)):
        seconds, memory = zip(*results)
        print(f"{name:14} {statistics.median(seconds):.3f} s, at most {max(memory):.0f} MB more")
    ratios = sorted(ours[0] / theirs[0] for theirs, ours in rounds)
    print(f"ratio          {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else ".") as scratch:
        main(Path(scratch))
