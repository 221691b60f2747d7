"""Compares the pause and the processor time of a 1 GiB save with those of another checkout.

    python benchmarks/save_cost.py OTHER/src [FOLDER]

Each checkout saves from a process of its own, and the two take turns. The first save, which
allocates the snapshot's memory, is not counted.
"""

import contextlib
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 7


def save_on_request(folder):
    import numpy as np

    import surefoot

    logging.disable(logging.WARNING)
    random = np.random.default_rng(0)
    state = {f"w{n}": random.random(1 << 22, np.float32) - 0.5 for n in range(64)}
    with surefoot.Run(folder, keep=1) as run:
        for step, _ in enumerate(sys.stdin):
            start = time.process_time()
            run.save(step, state).result()
            print(json.dumps([run.timings.paused, time.process_time() - start]), flush=True)


def main(other, folder=None):
    sources = {"other": other, "this": Path(__file__).parents[1] / "src"}
    with tempfile.TemporaryDirectory(dir=folder) as root, contextlib.ExitStack() as stack:
        savers = {
            name: stack.enter_context(
                subprocess.Popen(
                    [sys.executable, __file__, "--save", os.path.join(root, name)],
                    env=os.environ | {"PYTHONPATH": str(source)},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for name, source in sources.items()
        }
        results = {name: [] for name in savers}
        for _ in range(1 + ROUNDS):
            for name, saver in savers.items():
                print(file=saver.stdin, flush=True)
                results[name].append(json.loads(saver.stdout.readline()))
    for column, title in enumerate(["pause", "processor time"]):
        theirs, ours = ([row[column] * 1000 for row in results[name][1:]] for name in sources)
        for summary in statistics.median, min:
            a, b = summary(ours), summary(theirs)
            print(f"{title}, {summary.__name__}: {a:.0f} ms against {b:.0f} ms, {a / b:.2f} times")


if __name__ == "__main__":
    save_on_request(sys.argv[2]) if sys.argv[1] == "--save" else main(*sys.argv[1:])
