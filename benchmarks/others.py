"""PyTorch's files: `verify` beside `cat`, what `show` reads, and `load` beside `torch.load`.

    python benchmarks/others.py [--folder DIR] [--gigabytes 2] [--rounds 5]

It runs on Linux, and exits with 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import surefoot
from surefoot.catalog.lookup import resolve

# The child reports on itself, since the peak that the system reports starts at its parent's.
COMMAND = """
import atexit, json, re, sys
from surefoot import cli

def figure(file, name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/" + file).read())[1])

def report():
    print(json.dumps([figure("status", "VmHWM") * 1024, figure("io", "rchar")]), file=sys.stderr)

atexit.register(report)
cli.main()
"""


def command(*arguments):
    """Its peak memory and how much it read, Python's own modules included, in bytes."""
    done = subprocess.run(
        [sys.executable, "-c", COMMAND, *arguments], capture_output=True, check=True
    )
    return json.loads(done.stderr.splitlines()[-1])


def cat(path):
    subprocess.run(["cat", path], stdout=subprocess.DEVNULL, check=True)


def evict(path):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def medians(rounds, *calls, before=lambda: None):
    """The calls take turns, after a round that is not counted."""
    seconds = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, times in zip(calls, seconds):
            before()
            start = time.perf_counter()
            result = call()
            times.append(time.perf_counter() - start)
            del result
    return [statistics.median(times[1:]) for times in seconds]


def save(path, count, elements):
    values = torch.rand(elements)
    torch.save({f"layers.{n}.weight": values.clone() for n in range(count)}, path)
    os.sync()
    return path


def rows(folder, gigabytes, rounds):
    """Each is what was measured, the figures, and whether the target holds."""
    large = save(folder / "large.pt", 16, int(gigabytes * 1e9 / 64))
    tiny = save(folder / "tiny.pt", 16, 1)
    calls = lambda: command("verify", large), lambda: cat(large)
    ours, theirs = medians(rounds, *calls, before=lambda: evict(large))
    figures = f"{ours:.2f} s, cat {theirs:.2f} s, {theirs / ours:.2f} of its speed"
    yield "verify, from the disk", figures, theirs / ours >= 0.5
    # From memory, `cat` ends before Python has imported NumPy, so the checking is timed alone too.
    whole, theirs, ours = medians(rounds, *calls, lambda: resolve(large).open().verify())
    figures = f"{ours:.2f} s, cat {theirs:.2f} s, {theirs / ours:.2f} of its speed"
    figures += f" ({whole:.2f} s and {theirs / whole:.2f} with start-up)"
    yield "verify, cached, without start-up", figures, theirs / ours >= 0.5
    peak, _ = command("verify", large)
    yield "verify, memory", f"{peak / 1e6:.0f} MB", peak < 150e6
    extra = command("show", large)[1] - command("show", tiny)[1]
    yield "show", f"reads {extra / 1e3:.0f} kB more than of a tiny file", extra < 1e6
    large.unlink()
    for count, elements in (8, int(gigabytes * 1e9 / 64)), (5000, 1024):
        path = save(folder / "loaded.pt", count, elements)
        ours, theirs = medians(
            rounds, lambda p=path: surefoot.load(p), lambda p=path: torch.load(p)
        )
        figures = f"{ours:.3f} s, torch.load {theirs:.3f} s, {theirs / ours:.2f} of its speed"
        yield f"load, {count} tensors of {4 * elements / 1e6:.3g} MB", figures, ours <= theirs


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--folder", help="where the files are written")
    options.add_argument("--gigabytes", type=float, default=2)
    options.add_argument("--rounds", type=int, default=5)
    arguments, missed = options.parse_args(), False
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for name, figures, holds in rows(Path(folder), arguments.gigabytes, arguments.rounds):
            print(f"{name:36} {'holds ' if holds else 'MISSED'} {figures}", flush=True)
            missed |= not holds
    return missed


if __name__ == "__main__":
    sys.exit(main())
