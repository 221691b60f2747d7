"""Times the commands, each in a process of its own, and gives their peak memory. Linux and macOS.

PYTHONPATH=src python benchmarks/commands.py [--gigabytes 10] [--folder SCRATCH]

It needs free space for twice the size, and deletes what it writes.

`--help` and `ls` are medians of nine. `verify`, `show`, `cp` and `export` are single runs on one
tensor, and their ratios depend on how much of it the page cache holds. `diff` is the median of
three on two cached checkpoints of half the size, in which one tensor in fifty differs: it checksums
every byte, and does arithmetic only where the bytes differ.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SUREFOOT = [sys.executable, "-m", "surefoot"]
# In a child, since a process's peak memory starts from its parent's.
MAKE = """
import logging, sys, numpy as np, surefoot
logging.disable()
folder, count, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
row = np.random.default_rng(0).random(min(size // 4, 250_000), np.float32)
tensor = np.broadcast_to(row, (size // row.nbytes, len(row)))
with surefoot.Run(folder, keep=None, background=False) as run:
    for step in range(count):
        run.save(step, {"w": tensor}, metrics={"loss": 1 / (step + 1)})
"""
# Two checkpoints of 4 MB tensors, of which one in fifty has changed, as in fine-tuning.
MAKE_PAIR = """
import logging, sys, numpy as np, surefoot
logging.disable()
folder, size = sys.argv[1], int(sys.argv[2])
rows = np.random.default_rng(0).random((2, 1_000_000), np.float32)
with surefoot.Run(folder, keep=None, background=False) as run:
    for step in (0, 1):
        run.save(step, [rows[step * (n % 50 == 0)] for n in range(size // rows[0].nbytes)])
"""


def measure(command):
    """Seconds on the clock, seconds of processor time, and peak megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    expected = 1 if "diff" in command else 0  # The two that it is given do differ.
    if os.waitstatus_to_exitcode(status) != expected:
        raise SystemExit(f"{command} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak / 1e6


def compare(label, arguments, peer_label, peer, rounds=1, after=lambda: None):
    """In turns, so that a busy machine slows both."""
    ours, theirs = [], []
    for _ in range(rounds):
        for results, command in ((ours, [*SUREFOOT, *arguments]), (theirs, peer)):
            results.append(measure(command))
            after()
    wall, processor, peak = map(statistics.median, zip(*ours))
    ratio = wall / statistics.median(result[0] for result in theirs)
    figures = f"{wall:.2f} s | {processor:.2f} s | {peak:.0f} MB"
    print(f"| {label} | {figures} | {ratio:.1f} x {peer_label} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10, help="0 leaves the large cases out")
    parser.add_argument("--folder")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package is compiled.
    print(
        "| Case | Time | Processor time | Peak memory | Time against a peer |\n" + "|---" * 5 + "|"
    )
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        many, large, out = (Path(scratch, name) for name in ("many", "large", "out"))
        numpy = "`import numpy`", [sys.executable, "-c", "import numpy"]
        compare("`--help`", ["--help"], *numpy, rounds=9)
        measure([sys.executable, "-c", MAKE, many, 1000, 1000])
        compare("`ls`, 1,000 checkpoints", ["ls", many], *numpy, rounds=9)
        if not (size := int(options.gigabytes * 1e9)):
            return
        if shutil.disk_usage(scratch).free < 2.2 * size:
            raise SystemExit("There is too little free space. Pass --folder or --gigabytes.")
        measure([sys.executable, "-c", MAKE, large, 1, size])
        [data] = large.glob("*.data-*")
        read = "`cat`", ["cat", data]
        copy = (
            "`dd` with a flush",
            ["dd", f"if={data}", f"of={out}", "bs=4M", "conv=fsync", "status=none"],
        )

        def clear():
            shutil.rmtree(out) if out.is_dir() else out.unlink()

        compare("`verify`", ["verify", large], *read)
        compare("`show --stats`", ["show", "--stats", large], *read)
        compare("`cp`", ["cp", large, out], *copy, after=clear)
        for name in ("w.safetensors", "w.npz"):
            compare(f"`export` to `{name[1:]}`", ["export", large, out / name], *copy, after=clear)
        shutil.rmtree(large)
        measure([sys.executable, "-c", MAKE_PAIR, large, size // 2])
        files, read = sorted(large.glob("*.data-*")), "`cat` of both"
        measure(["cat", *files])  # As much as fits is then in the cache, for both alike.
        compare("`diff`, mostly the same", ["diff", *files], read, ["cat", *files], rounds=3)


if __name__ == "__main__":
    main()
