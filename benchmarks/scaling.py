"""What ten times the bytes, the tensors, the checkpoints or the saves cost, as ratios of medians.

python benchmarks/scaling.py [FOLDER]
"""

import itertools
import logging
import statistics
import sys
import tempfile
import time

import numpy as np

import surefoot

ROUNDS = 9


def compare(what, small, large):
    samples = {small: [], large: []}
    for _, call in itertools.product(range(ROUNDS), samples):
        start = time.perf_counter()
        call()
        samples[call].append(time.perf_counter() - start)
    low, high = map(statistics.median, samples.values())
    print(f"| {what} | {low * 1e3:.1f} | {high * 1e3:.1f} | {high / low:.1f} |", flush=True)


def saver(folder, count, size, keep=1, already=0):
    run = surefoot.Run(folder, keep=keep, background=False)
    state = {f"t{n}": np.ones(size // 4, np.float32) for n in range(count)}
    steps = itertools.count(1)

    def save():
        run.save(next(steps), state).result()

    for _ in range(already):
        save()
    return save


def main(root):
    def both(call, name):
        return (lambda: call(f"{root}/{name}1")), (lambda: call(f"{root}/{name}10"))

    print("| | ms | ms for ten times as many | ratio |\n|---|---|---|---|")
    for what, small, large in [
        ("100 MB", (25, 4_000_000), (250, 4_000_000)),
        ("5,000 tensors", (5_000, 4096), (50_000, 4096)),
    ]:
        compare(f"Save {what}", saver(f"{root}/{what}1", *small), saver(f"{root}/{what}10", *large))
        compare(f"Load {what}", *both(surefoot.load, what))
    for keep in (5, None):
        tenth, thousandth = (saver(f"{root}/{keep}{n}", 4, 4096, keep, n) for n in (5, 995))
        compare(f"10th save, against about the 1,000th, `keep={keep}`", tenth, thousandth)
    saver(f"{root}/many1", 4, 4096, None, 100)
    saver(f"{root}/many10", 4, 4096, None, 1000)
    compare("List 100 checkpoints", *both(surefoot.checkpoints, "many"))
    compare("Load the newest of 100", *both(surefoot.load, "many"))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else ".") as scratch:
        main(scratch)
