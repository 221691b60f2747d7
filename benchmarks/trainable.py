"""Times a save of 1 GiB frozen and 8 MB trained, and counts the bytes of distilgpt2 with LoRA.

    python benchmarks/trainable.py [FOLDER]

Surefoot's time is that of a blocking save, with its digests, checksums, flush and pruning. The
peer writes the whole model with safetensors, and flushes it. The two take turns.
"""

import logging
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers

import surefoot

ROUNDS = 7


def timed(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def save_whole(model, file):
    safetensors.torch.save_file(model.state_dict(), file)
    with open(file, "r+b") as opened:
        os.fsync(opened.fileno())


def frozen_base(root):
    base = torch.nn.ParameterList(torch.rand(2048, 2048) for _ in range(64)).requires_grad_(False)
    model = torch.nn.ModuleList([base, head := torch.nn.Linear(1000, 2000, bias=False)])
    file, ours, theirs = root / "whole.safetensors", [], []
    with surefoot.Run(root / "frozen", background=False, keep=1) as run:
        state, _ = run.resume({"model": surefoot.Trainable(model)})
        for step in range(1, ROUNDS + 1):
            head.weight.data += 1
            ours.append(timed(run.save, step, state))
            theirs.append(timed(save_whole, model, file))
            size = file.stat().st_size
            file.unlink()
        share = run.timings.bytes / size
    ratios = sorted(b / a for a, b in zip(ours, theirs))
    print(
        f"1 GiB frozen and 8 MB trained: {statistics.median(ours) * 1000:.0f} ms against "
        f"{statistics.median(theirs) * 1000:.0f} ms, {statistics.median(ratios):.1f} times as fast "
        f"({ratios[0]:.1f} to {ratios[-1]:.1f}), in {share:.2%} of the bytes"
    )


def lora(root):
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    trainable, tokens = surefoot.Trainable(model), torch.arange(16).reshape(1, 16)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    for name, entry in (("whole", model), ("Trainable", trainable)):
        with surefoot.Run(root / name) as run:
            state, _ = run.resume({"model": entry, "optimizer": optimizer})
            run.save(1, state)
        size = sum(file.stat().st_size for file in (root / name).glob("ckpt.*"))
        print(f"distilgpt2 with LoRA and AdamW, {name}: {size / 1e6:.2f} MB")
    torch.save([model.state_dict(), optimizer.state_dict()], file := root / "whole.pt")
    print(f"distilgpt2 with LoRA and AdamW, torch.save: {file.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for measure in (frozen_base, lora):
        with tempfile.TemporaryDirectory(dir=(sys.argv[1:] or [None])[0]) as folder:
            measure(Path(folder))
