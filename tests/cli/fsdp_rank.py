"""One of two ranks, which trains MODEL for a step under FSDP2: `fsdp_rank.py MODEL FOLDER`."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

base, folder = sys.argv[1:]
dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (2,))
model = transformers.AutoModelForCausalLM.from_pretrained(base)
for number, block in enumerate(layers := model.transformer.h):
    layers[number] = fully_shard(checkpoint_wrapper(block), mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
batch = torch.arange(8)[None] + dist.get_rank()
model(batch, labels=batch, use_cache=False).loss.backward()
optimizer.step()
weights, moments = get_state_dict(model, optimizer)
dcp.save({"app": {"model": weights, "optim": moments}}, checkpoint_id=f"{folder}/step-1")
with torch.no_grad():
    torch.save(model.eval()(batch).logits, f"{folder}/logits-{dist.get_rank()}.pt")
dist.destroy_process_group()
