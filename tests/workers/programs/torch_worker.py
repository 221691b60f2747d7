"""Run by torchrun: with "save" on four workers, then with "resume" on two."""

import os
import runpy
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.thresholds import set_thresholds
from support.workers import timeout_of_the_group_beside
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._pytree import tree_map

import surefoot

folder, saving = Path(sys.argv[1]), sys.argv[2] == "save"
dist.init_process_group("gloo", timeout=timedelta(hours=3))
rank, size = dist.get_rank(), dist.get_world_size()
line = init_device_mesh("cpu", (size,))
grid = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("outer", "inner"))
set_thresholds(worker_slice_bytes=100)


def network(*middle):
    # Uneven shards, and empty ones: the last bias has fewer elements than there are workers.
    return nn.Sequential(nn.Linear(5, 14), *middle, nn.Tanh(), nn.Linear(14, 1))


def tensor_parallel():
    model = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 4))
    parallelize_module(model, grid["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=grid["outer"])


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(8, 5)).square().mean().backward()
    optimizer.step()


def whole(tree):
    def gather(leaf):
        leaf = leaf.full_tensor() if isinstance(leaf, DTensor) else leaf
        return leaf.clone() if torch.is_tensor(leaf) else leaf

    return tree_map(gather, tree)


def values(model, optimizer):
    return whole([dict(model.state_dict()), optimizer.state_dict()["state"]])


MODELS = {
    "fsdp": lambda: fully_shard(network(), mesh=line),
    "hybrid": lambda: fully_shard(network(), mesh=grid),
    "tensor-parallel": tensor_parallel,
    "ddp": lambda: nn.parallel.DistributedDataParallel(network(nn.BatchNorm1d(14))),
}
for name, make in MODELS.items():
    torch.manual_seed(saving)
    model = make()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    inner = getattr(model, "module", model)
    torch.manual_seed(rank + 10 * saving)
    state = {"model": model, "optimizer": optimizer, "random": torch.default_generator}
    with surefoot.Run(folder / name, distributed=True) as run:
        assert run.resume(state)[1] == (0 if saving else 2)
        if saving:
            train(model, optimizer)
            train(model, optimizer)
            expected = values(inner, optimizer)
            with torch.no_grad():  # Validation, which leaves FSDP2's parameters gathered.
                model.eval()(torch.ones(8, 5))
            model.train()
            run.save(2, state)
            torch.save([expected, torch.get_rng_state()], folder / f"{name}.{rank}.pt")
        else:
            expected = torch.load(folder / f"{name}.0.pt")[0]
            assert len(expected[1]) == len(list(model.parameters()))
            torch.testing.assert_close(values(inner, optimizer), expected, rtol=0, atol=0)
            assert torch.get_rng_state().equal(torch.load(folder / f"{name}.{rank}.pt")[1])
        train(model, optimizer)  # While the save is written, or with what was resumed.
        assert not run.stop_requested

table = torch.arange(63.0).reshape(7, 9).to(torch.bfloat16)
layouts = [[Shard(0), Shard(1)], [Shard(1), Replicate()], [Replicate()] * 2, [Shard(0)] * 2]
layouts = layouts if saving else layouts[::-1]
tensors = [distribute_tensor(table * saving, grid, layout) for layout in layouts]
# Each pair of workers has a mesh of its own, as under tensor parallelism with plain replicas.
tensors += [distribute_tensor(table * saving, grid["inner"], [p]) for p in (Shard(1), Replicate())]
with surefoot.Run(folder / "tensors", distributed=True) as run:
    run.resume(tensors)
    assert all(tensor.equal(table) for tensor in whole(tensors))
    with pytest.raises(TypeError, match="yet to be reduced"):
        run.save(1, DTensor.from_local(table, line, [Partial()]))
    run.save(1, tensors)
# A fused projection is cut so that each worker has some rows of each half.
rows, halves = torch.arange(48.0).reshape(16, 3), _StridedShard(0, split_factor=2)
fused = [
    distribute_tensor(rows * saving, line, [p]) for p in (halves, Shard(0) if saving else halves)
]
weight = nn.Parameter(distribute_tensor(rows, line, [halves]))
optimizer = torch.optim.SGD([weight], momentum=0.9)
if saving:
    optimizer.state[weight]["momentum_buffer"] = weight.detach()
with surefoot.Run(folder / "strided", distributed=True) as run:
    run.resume([fused, optimizer])
    run.save(1, [fused, optimizer])
for tensor in () if saving else (*fused, optimizer.state[weight]["momentum_buffer"]):
    assert tensor.to_local().equal(rows.reshape(2, size, -1, 3)[:, rank].flatten(0, 1))
assert rows.equal(torch.from_numpy(surefoot.load(folder / "strided")[0][0]))

# DDP's parameters and their moments are shared out. All else is compared, and goes back unmarked.
model = nn.Sequential(*(nn.Linear(150, 150) for _ in range(size)), nn.BatchNorm1d(150))
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
model(torch.randn(4, 150) + rank).sum().backward()
optimizer.step()
state = {"model": model, "optimizer": optimizer, "local": torch.full((256, 256), rank + 1.0)}
own = whole([model.module[-1].running_mean, state["local"]])
with surefoot.Run(folder / f"unmarked.{size}", distributed=True) as run:
    saved = run.save(1, state).result()
    model.module[-1].running_mean.zero_(), state["local"].zero_()
    run.resume(state)
torch.testing.assert_close([model.module[-1].running_mean, state["local"]], own, rtol=0, atol=0)
file = Path(f"{saved.path}.data-{rank:05}-of-{size:05}")
assert abs(file.stat().st_size - 4 * (2 * 150 * 150 + 256 * 256)) < 40_000


# A frozen base is left out. Its bias has changed in one worker's shard, so all save that.
def adapted(mesh):
    torch.manual_seed(0)
    model = network()
    model[0].requires_grad_(False)
    model = fully_shard(model, mesh=mesh) if mesh else nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    return model, {"model": surefoot.Trainable(model), "optimizer": optimizer}


for name, mesh in (("frozen-fsdp", line), ("frozen-ddp", None)):
    model, state = adapted(mesh)
    if saving:
        with surefoot.Run(folder / name, distributed=True) as run:
            run.resume(state)
            train(model, state["optimizer"])
            if mesh and rank == 1:
                model[0].bias.to_local().add_(1)
            stored = run.save(1, state).result().tensors
        assert "model/0.weight" not in stored
        assert ("model/0.bias" in stored) == bool(mesh)
        expected = values(model, state["optimizer"])
        torch.save(expected, folder / f"{name}.{rank}.pt")
        model, state = adapted(mesh)
    with surefoot.Run(folder / name, distributed=True) as run:
        if mesh and not saving:
            with pytest.raises(surefoot.MismatchError, match="other shards"):
                run.resume(state)
        run.resume(state, strict=saving or not mesh)
    expected = torch.load(folder / f"{name}.{rank}.pt")
    torch.testing.assert_close(values(model, state["optimizer"]), expected, rtol=0, atol=0)

assert timeout_of_the_group_beside(dist.group.WORLD) == timedelta(hours=3)
alone = surefoot.Run(folder / f"alone.{rank}", distributed=False)
with alone, pytest.raises(TypeError, match="sharded across workers"):
    alone.save(1, distribute_tensor(table, line, [Shard(0)]))
with pytest.raises(surefoot.SurefootError, match=f"has {size} ranks"):
    surefoot.Run(folder)

# The first FSDP needs a GPU, so its mark stands in for it.
flat = nn.Parameter(torch.zeros(3))
flat._is_flat_param, flat.grad = True, torch.full((3,), rank + 1.0)
optimizer = torch.optim.SGD([flat], momentum=0.9)
with surefoot.Run(folder / "flat", distributed=True) as run:
    if saving:
        optimizer.step()
        run.save(1, [optimizer])
    else:
        run.resume([optimizer])
assert optimizer.state[flat]["momentum_buffer"].equal(flat.grad)

example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "torchrun_fsdp.py"))
example["train"](folder / "example", 5 if saving else 10)
if saving:
    dist.destroy_process_group()
else:
    with surefoot.Run(folder / "abandoned", distributed=True) as run:
        assert not run.stop_requested
        if rank == 0:
            with pytest.raises(surefoot.SurefootError, match=r"lost touch .* at stop_requested"):
                print(run.stop_requested)
    os._exit(0)
