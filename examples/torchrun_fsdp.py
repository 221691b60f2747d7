"""Trains a network that FSDP2 shards over several workers, on the CPU.

    torchrun --nproc-per-node 4 examples/torchrun_fsdp.py

Stop it at any moment and run it again, with any number of workers. After SIGTERM to any one of
them, all save the same step and leave.
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import surefoot

BATCH_SIZE = 64
SAVE_EVERY = 100


def train(folder: str, steps: int) -> None:
    rank, workers = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (workers,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    data = torch.Generator().manual_seed(rank)

    # Each worker writes its own shards, and its own generator.
    state = {"model": model, "optimizer": optimizer, "data": data}

    with surefoot.Run(folder, keep=3, distributed=True) as run:
        _, done = run.resume(state)
        if rank == 0:
            print(f"{workers} workers start after step {done}", flush=True)

        for step in range(done + 1, steps + 1):
            inputs = torch.randn(BATCH_SIZE, 8, generator=data)
            loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            stop = run.stop_requested  # The same on every worker.
            if stop or step % SAVE_EVERY == 0 or step == steps:
                run.save(step, state, metrics={"loss": loss})
                if rank == 0:
                    print(f"Step {step}: loss {loss.item():.4f}", flush=True)
            if stop:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="runs/fsdp", help="for checkpoints (%(default)s)")
    parser.add_argument("--steps", type=int, default=2000, help="in all (%(default)s)")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(arguments.folder, arguments.steps)
    dist.destroy_process_group()
