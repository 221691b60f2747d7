"""Times a 1 GB save by transformers' Trainer, with and without protection.

    python benchmarks/trainer_save.py [FOLDER]

Two processes take turns. The plain save is followed by a flush, which protection includes. Each
prunes the checkpoint before it.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import surefoot

ROUNDS = 20


def serve(trainer, folder, is_protected, pipe):
    if is_protected:
        surefoot.protect()
    trainer.args.output_dir = str(folder)
    while step := pipe.recv():
        trainer.state.global_step = step
        start = time.perf_counter()
        trainer._save_checkpoint(trainer.model, None)
        files = list((folder / f"checkpoint-{step}").iterdir())
        for path in () if is_protected else files:
            with open(path, "r+b") as file:
                os.fsync(file.fileno())
        pipe.send((time.perf_counter() - start, sum(path.stat().st_size for path in files)))


def main(folder):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_layer=12, n_positions=8))
    options = {"max_steps": 1, "save_total_limit": 1, "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(folder, report_to=[], use_cpu=True, **options)
    row = torch.arange(8)
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row}])
    trainer.train()  # The optimizer has a state only after a step.

    pipes = []
    for name in ("plain", "protected"):
        ours, theirs = multiprocessing.Pipe()
        job = (trainer, folder / name, name == "protected", theirs)
        multiprocessing.get_context("fork").Process(target=serve, args=job, daemon=True).start()
        pipes.append(ours)

    def save(pipe, step):
        pipe.send(step)
        return pipe.recv()

    def both(step):
        """Who goes first alternates, since the second reuses memory that the first has freed."""
        order = 1 if step % 2 else -1
        return [save(pipe, step) for pipe in pipes[::order]][::order]

    rounds = [both(step) for step in range(1, ROUNDS + 2)][1:]
    for name, results in zip(("plain + flush", "protected"), zip(*rounds)):
        seconds, sizes = zip(*results)
        print(f"{name:14} {statistics.median(seconds):.2f} s for {sizes[0] / 1e9:.2f} GB")
    ratios = sorted(ours[0] / theirs[0] for theirs, ours in rounds)
    print(f"ratio          {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else ".") as scratch:
        main(Path(scratch))
