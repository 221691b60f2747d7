"""Times `open` with and without protection, in children that take turns.

    python benchmarks/protected_open.py [FOLDER]

Times are of the processor, user and system together, and the best of several rounds.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

ROUNDS, FILES, OPENS = 3, 10_000, 2_000


def best_open(path, mode):
    """Microseconds for opening and closing a file."""
    times = []
    for _ in range(10):
        start = time.process_time()
        for _ in range(OPENS):
            open(path, mode).close()
        times.append((time.process_time() - start) / OPENS * 1e6)
    return min(times)


def measure(folder):
    import numpy as np

    sample, results = np.zeros(256, "f4"), {}
    start, wall = time.process_time(), time.perf_counter()
    for number in range(FILES):
        np.save(os.path.join(folder, f"{number}.npy"), sample)
    results[f"{FILES:,} new .npy files, s"] = time.process_time() - start
    results["The same by the clock, s"] = time.perf_counter() - wall
    # These come second, so that they pay for the hooks that the first checkpoint installs.
    for name, mode in (("a.txt", "a"), ("a.txt", "r"), ("a.png", "ab"), ("0.npy", "rb")):
        results[f"open({name!r}, {mode!r}), µs"] = best_open(os.path.join(folder, name), mode)
    print(json.dumps(results))


def main(place=None):
    launchers = {"plain": [], "protected": ["-m", "surefoot", "run"]}
    seen = {name: [] for name in launchers}
    for _ in range(ROUNDS):
        for name, launcher in launchers.items():
            with tempfile.TemporaryDirectory(dir=place) as folder:
                command = [sys.executable, *launcher, __file__, "--child", folder]
                output = subprocess.run(command, capture_output=True, check=True).stdout
                seen[name].append(json.loads(output))
    print(f"{'':32}{'plain':>10}{'protected':>10}{'more':>8}{'ratio':>8}")
    for row in seen["plain"][0]:
        plain, ours = (min(each[row] for each in seen[name]) for name in launchers)
        print(f"{row:32}{plain:10.2f}{ours:10.2f}{ours - plain:8.2f}{ours / plain:8.2f}")


if __name__ == "__main__":
    measure(sys.argv[2]) if sys.argv[1:2] == ["--child"] else main(*sys.argv[1:])
