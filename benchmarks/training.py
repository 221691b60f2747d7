"""How much saving every 10 s slows a real training loop that keeps every core busy.

Windows of 10 s with a background save at their start alternate with windows without one.

python benchmarks/training.py [--pairs 8] [--layers 21] [--folder DIR]
"""

import argparse
import statistics
import tempfile
import time

import torch

import surefoot

WINDOW_SECONDS = 10
WIDTH = 2048


def main(options, folder):
    layers = [
        (torch.nn.Linear(WIDTH, WIDTH), torch.nn.LayerNorm(WIDTH)) for _ in range(options.layers)
    ]
    model = torch.nn.Sequential(*(layer for pair in layers for layer in pair))
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
    inputs, targets = torch.randn(2, 32, WIDTH)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad(set_to_none=False)
            torch.nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()

    state = {"model": model, "optimizer": optimizer}
    with surefoot.Run(folder, keep=2) as run:
        train(2)
        run.save(0, state).result()
        steps, start = 0, time.perf_counter()
        while time.perf_counter() - start < WINDOW_SECONDS:
            train(1)
            steps += 1
        slowdowns = []
        for pair in range(1, options.pairs + 1):
            seconds = {}
            for saving in (pair % 2 == 0, pair % 2 == 1):
                start = time.perf_counter()
                if saving:
                    run.save(pair, state)
                train(steps)
                run.wait()
                seconds[saving] = time.perf_counter() - start
            slowdowns.append(seconds[True] / seconds[False] - 1)
        start, processor = time.perf_counter(), time.process_time()
        saving = run.save(options.pairs + 1, state)
        pause, copying = time.perf_counter() - start, time.process_time() - processor
        saving.result()
        writing = time.process_time() - processor - copying
    size = 12 * sum(parameter.numel() for parameter in model.parameters())
    print(f"{size / 1e6:.0f} MB of state, {steps} steps a window, {options.pairs} pairs of windows")
    low, middle, high = min(slowdowns), statistics.median(slowdowns), max(slowdowns)
    print(f"Slower by {middle:.1%} ({low:.1%} to {high:.1%})")
    print(f"A save pauses for {pause:.2f} s, then uses {writing:.2f} s of processor time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--layers", type=int, default=21, help="each adds 50 MB of state")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        main(arguments, scratch)
