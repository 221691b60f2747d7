"""Fills a live PyTorch model from a distant mount: python -m benchmarks.latency

The FUSE mount adds 5 ms to each request, and serves many at once. Needs Linux and root.
"""

import argparse
import logging
import statistics
import tempfile
import time

import torch
from safetensors.torch import load_file, save_file

import surefoot
from tests.support import flakyfs


def main(mount, arguments):
    state = {f"t{n}": torch.randn(1024, 1024) for n in range(arguments.mebibytes // 4)}
    with surefoot.Run(mount.backing / "run", background=False) as run:
        run.save(1, state)
    save_file(state, mount.backing / "state.safetensors")
    mount.set(latency=arguments.milliseconds / 1000)

    def with_safetensors():
        for name, tensor in load_file(mount.path / "state.safetensors").items():
            state[name].copy_(tensor)

    loads = {"Surefoot": lambda: surefoot.load(mount.path / "run", state)}
    loads["safetensors"] = with_safetensors
    times = {name: [] for name in loads}
    for _ in range(arguments.rounds):  # The mount drops a file from the cache when it is opened.
        for name, load in loads.items():
            start = time.perf_counter()
            load()
            times[name].append(time.perf_counter() - start)
    for name, each in times.items():
        print(f"{name}: {statistics.median(each):.2f} s ({min(each):.2f}-{max(each):.2f})")
    ours, theirs = map(statistics.median, times.values())
    print(f"{theirs / ours:.1f} times as fast")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=1024)
    parser.add_argument("--milliseconds", type=float, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch, flakyfs.mounted(scratch) as mounted:
        main(mounted, parser.parse_args())
