"""Trains a network on Ray Train's workers, on the CPU. Needs `pip install "ray[train]"`.

Kill a worker at any moment. Ray starts the workers again, and they go on from the last checkpoint.
On a cluster of several machines, pass a folder that all of them share, or a bucket.
"""

import argparse
import os

import ray.train
import ray.train.torch
import torch
from torch import nn

import surefoot

BATCH_SIZE = 64
SAVE_EVERY = 100


def train(config: dict) -> None:
    rank = ray.train.get_context().get_world_rank()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 1))
    model = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    data = torch.Generator().manual_seed(rank)
    seen = surefoot.PerWorker(0)  # examples that this worker has trained on
    state = {"model": model, "optimizer": optimizer, "data": data, "seen": seen}

    with surefoot.Run(config["folder"], keep=3, distributed=True) as run:
        _, done = run.resume(state)
        print(f"Worker {rank} starts after step {done}", flush=True)

        for step in range(done + 1, config["steps"] + 1):
            inputs = torch.randn(BATCH_SIZE, 8, generator=data)
            loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen.value += len(inputs)

            if step % SAVE_EVERY == 0 or step == config["steps"]:
                run.save(step, state, metrics={"loss": loss, "resumed_at": done})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="runs/ray", help="for checkpoints (%(default)s)")
    parser.add_argument("--steps", type=int, default=5000, help="in all (%(default)s)")
    parser.add_argument("--workers", type=int, default=2, help="(%(default)s)")
    arguments = parser.parse_args()

    # Ray gives each worker a working directory of its own.
    folder = arguments.folder if "://" in arguments.folder else os.path.abspath(arguments.folder)
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"folder": folder, "steps": arguments.steps},
        scaling_config=ray.train.ScalingConfig(num_workers=arguments.workers),
        run_config=ray.train.RunConfig(failure_config=ray.train.FailureConfig(max_failures=3)),
    ).fit()
    last = surefoot.checkpoints(folder)[-1]
    print(f"Step {last.step}: loss {last.metrics['loss']:.4f}")
