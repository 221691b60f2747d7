"""One of several ranks, which saves with DCP, and saves the whole values with `torch.save`."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._pytree import tree_map_only

out = sys.argv[1]
dist.init_process_group("gloo")
torch.manual_seed(0)
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def save(name, state, **options):
    dcp.save(state, checkpoint_id=f"{out}/{name}", **options)
    whole = tree_map_only(DTensor, DTensor.full_tensor, state)
    if not dist.get_rank():
        torch.save(whole, f"{out}/{name}.whole")


model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Linear(8, 3))
parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
fully_shard(model, mesh=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters())
model(torch.rand(2, 5)).sum().backward()
optimizer.step()
weights, moments = get_state_dict(model, optimizer)
save("trained", {"model": weights, "optimizer": moments, "step": 7})

layouts = {
    "grid": (torch.rand(5, 7), [Shard(0), Shard(1)]),
    "some empty": (torch.rand(1, 3).bfloat16(), [Shard(0), Shard(0)]),
    "replicated": (torch.arange(24).reshape(2, 3, 4), [Replicate(), Shard(2)]),
    "several blocks": (torch.rand(2101, 2100).half(), [Shard(1), Shard(0)]),
    "no elements": (torch.rand(0, 4), [Shard(1), Replicate()]),
}
state = {name: distribute_tensor(whole, mesh, how) for name, (whole, how) in layouts.items()}
state["plain"] = [torch.tensor(1.5), torch.rand(3, 4).T, {"pair": (torch.ones(2), "a"), "no": None}]
save("layouts", state)
save("uncoordinated", state, use_collectives=False)
dcp.save({"own": torch.tensor(dist.get_rank())}, checkpoint_id=f"{out}/own", use_collectives=False)
dist.destroy_process_group()
