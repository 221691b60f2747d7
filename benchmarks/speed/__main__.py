"""Saves and loads the same states with Surefoot and its peers, in turns. Linux only.

python benchmarks/speed [--rounds 5] [--folder DIR] [--chart FILE.svg]

Each measurement is made in a new process. `--folder /dev/shm` times a tmpfs.

A flushed save adds an fsync of every file, and a later save is a second one of the same structure.
A cold load starts with the files out of the page cache. A live load fills arrays that exist, from
cached files, and its memory counts a mapped file's pages, which the system can take back. The pause
is how long the second background save keeps the caller.

A load into new arrays varies most, since it depends on how fast the machine hands out huge pages.
"""

import argparse
import collections
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import contenders
import workloads

JOBS = ["save", "cold", "warm", "live", "pause"]
TIMES = ["flushed save", "later save", "save", "cold load", "warm load", "live load", "pause"]
MEMORY = ["save memory", "load memory", "live memory"]


def measure(options):
    """Samples by workload, then contender, then figure."""
    samples = {
        w: {n: collections.defaultdict(list) for n in options.only} for w in options.workloads
    }
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "JAX_PLATFORMS": "cpu"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
    script = Path(__file__).with_name("measuring.py")
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(subprocess.Popen([sys.executable, script, name], **pipes))
            for name in options.only
        }
        for worker in workers.values():
            worker.stdout.readline()
        for number in range(options.rounds):
            turn = number % len(options.only)  # Nobody always follows the same neighbour.
            for workload in options.workloads:
                for name in options.only[turn:] + options.only[:turn]:
                    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
                        for job in options.jobs:
                            request = [job, workload, os.path.abspath(scratch) + "/run"]
                            print(json.dumps(request), file=workers[name].stdin, flush=True)
                            for figure, value in json.loads(
                                workers[name].stdout.readline()
                            ).items():
                                samples[workload][name][figure].append(value)
                    os.sync()  # So that the next turn does not pay for this one's deletions.
            print(f"Round {number + 1} of {options.rounds}", file=sys.stderr)
    return samples


def print_table(workload, samples):
    print(f"\n### {workload}\n\nMilliseconds, as median (lowest-highest); extra memory in MB.\n")
    print("| |", " | ".join(TIMES + MEMORY), "|\n" + "|---" * (1 + len(TIMES + MEMORY)) + "|")
    for name, figures in samples.items():
        cells = []
        for values in (figures[figure] for figure in TIMES):
            spread = [f"{f(values) * 1e3:.0f}" for f in (statistics.median, min, max) if values]
            cells.append("{} ({}-{})".format(*spread) if values else "")
        cells += [
            f"{statistics.median(figures[m]) / 1e6:.0f}" if figures[m] else "" for m in MEMORY
        ]
        print("|", name, "|", " | ".join(cells), "|")
    print("\nEach median as a multiple of Surefoot's:\n")
    ours = samples.get("Surefoot", {})
    for figure in (figure for figure in TIMES if ours.get(figure)):
        ratios = [
            f"{name} {statistics.median(theirs[figure]) / statistics.median(ours[figure]):.2f}"
            for name, theirs in samples.items()
            if theirs[figure] and theirs is not ours
        ]
        print(f"- {figure}: {', '.join(ratios)}")


def draw(samples, path):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    shown = ["flushed save", "cold load", "warm load"]
    chart, rows = plt.subplots(
        len(samples), 3, figsize=(10, 2.1 * len(samples)), sharey=True, squeeze=False
    )
    for row, (workload, by_name) in zip(rows, samples.items()):
        for axes, figure in zip(row, shown):
            medians = {
                n: statistics.median(f[figure]) * 1e3
                for n, f in reversed(by_name.items())
                if f["cold load"]
            }
            colours = ["#1a7f5a" if name == "Surefoot" else "#aab" for name in medians]
            bars = axes.barh(list(medians), list(medians.values()), color=colours)
            axes.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
            axes.set_title(f"{workload}: {figure}, ms", fontsize=9, loc="left")
            axes.set(xticks=[], xlim=(0, 1.2 * max(medians.values())))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    chart.tight_layout()
    chart.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--chart", help="a file to draw the medians in")
    for flag, choices in [
        ("only", contenders.ALL),
        ("workloads", workloads.SHAPES),
        ("jobs", JOBS),
    ]:
        parser.add_argument(f"--{flag}", nargs="+", choices=list(choices), default=list(choices))
    options = parser.parse_args()
    results = measure(options)
    for workload, by_contender in results.items():
        print_table(workload, by_contender)
    if options.chart:
        draw(results, options.chart)
