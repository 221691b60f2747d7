"""What protection adds to starting Python, and to `torch.load`.

python benchmarks/protected_start.py [--rounds 15]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import surefoot

SCRIPTS = {
    "an empty script": "",
    "argparse and shutil": "import argparse, shutil; argparse.ArgumentParser().parse_args()",
    "import safetensors.numpy": "import safetensors.numpy",
}


def medians(rounds, *calls):
    """The calls take turns, after a round that is not counted."""
    seconds = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, times in zip(calls, seconds):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return [statistics.median(times[1:]) for times in seconds]


def starting(*words):
    return lambda: subprocess.run([sys.executable, *words], check=True)


def main(folder, rounds):
    for name, text in SCRIPTS.items():
        (script := folder / "script.py").write_text(text)
        plain, ours = medians(rounds, starting(script), starting("-m", "surefoot", "run", script))
        print(f"{name:34} plain {plain * 1e3:4.0f} ms, protected {(ours - plain) * 1e3:+4.0f} ms")
    plain_load = torch.load
    surefoot.protect()
    for count, elements in (8, 31_250_000), (5000, 1024), (1, 1024):
        torch.save([torch.rand(elements) for _ in range(count)], path := folder / "x.pt")
        plain, ours = medians(rounds, lambda p=path: plain_load(p), lambda p=path: torch.load(p))
        name = f"torch.load, {count} of {4 * elements / 1e6:.3g} MB"
        print(f"{name:34} plain {plain * 1e3:.1f} ms, checked {ours / plain:.2f} times as long")


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--rounds", type=int, default=15)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), options.parse_args().rounds)
