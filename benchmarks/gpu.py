"""Saves and fills float32 tensors on a CUDA device, beside safetensors and the bus's own speed.

python benchmarks/gpu.py [--folder /dev/shm] [--gigabytes 6.4] [--rounds 3]
"""

import argparse
import itertools
import logging
import os
import statistics
import tempfile
import time

import torch
from safetensors.torch import load_file, save_file

import surefoot

SHAPE = (4096, 4096)


def seconds(work):
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def compare(title, ours, name, theirs, rounds):
    """Each returns its own time, so that it can tidy up afterwards."""
    times = list(zip(*[(ours(), theirs()) for _ in range(rounds)]))
    mine, peer = map(statistics.median, times)
    cells = [f"{statistics.median(each):.3f} ({min(each):.3f}-{max(each):.3f})" for each in times]
    print(f"| {title} | {cells[0]} | {name} | {cells[1]} | {peer / mine:.2f} |", flush=True)


def main(folder, count, rounds):
    state = {f"t{n}": torch.randn(SHAPE, device="cuda") for n in range(count)}
    live = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    steps, file = itertools.count(1), f"{folder}/state.safetensors"

    def save():
        for checkpoint in os.scandir(f"{folder}/run"):
            if checkpoint.name.startswith("ckpt."):
                os.remove(checkpoint)  # Neither side is timed while it frees the last save's room.
        return seconds(lambda: run.save(next(steps), state))

    def save_peer():
        def work():
            save_file(state, file)
            with open(file, "rb") as written:
                os.fsync(written.fileno())

        if os.path.exists(file):
            os.remove(file)
        return seconds(work)

    def fill():
        return seconds(lambda: surefoot.load(f"{folder}/run", live))

    def fill_peer():
        return seconds(lambda: [live[name].copy_(each) for name, each in load_file(file).items()])

    def pause():
        taken = seconds(lambda: run.save(next(steps), state))
        run.wait()
        return taken

    def copy():
        pairs = zip(pinned, state.values())
        return seconds(lambda: [host.copy_(each, non_blocking=True) for host, each in pairs])

    print("| | Surefoot, s | Beside | s | Times as fast |\n|---|---|---|---|---|")
    with surefoot.Run(f"{folder}/run", background=False) as run:
        compare("Blocking save", save, "safetensors, flushed", save_peer, rounds)
    fill()
    assert all(map(torch.equal, state.values(), live.values()))
    compare("Fill live tensors", fill, "safetensors", fill_peer, rounds)
    pinned = [torch.empty(SHAPE, pin_memory=True) for _ in state]
    with surefoot.Run(f"{folder}/background", keep=1) as run:
        pause()  # The first one allocates what the others reuse.
        compare("Pause of a background save", pause, "one copy to pinned memory", copy, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="/dev/shm")
    parser.add_argument("--gigabytes", type=float, default=6.4)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        main(scratch, round(options.gigabytes * 1e9 / 2**26), options.rounds)
