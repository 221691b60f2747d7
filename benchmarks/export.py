"""Times `surefoot export` of a sharded checkpoint beside PyTorch's own way. Linux and macOS.

PYTHONPATH=src python benchmarks/export.py [--gigabytes 0.4 4] [--rounds 3] [--dtype bfloat16]
                                           [--cold] [--folder SCRATCH]

Two ranks save a float32 Llama under FSDP2 with `torch.distributed.checkpoint`. The peer is
`dcp_to_torch_save`, a mapped `torch.load`, `save_pretrained` and a flush of what that wrote. Its
imports are not timed, while Surefoot's time is the whole command's, whose start-up is also given
apart. It needs free space for four times the size, and deletes what it writes.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MAKE = """
import os, sys, torch, torch.distributed.checkpoint as dcp, transformers as hf
from torch.distributed.fsdp import fully_shard
folder, gigabytes, rank = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
torch.distributed.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=2)
config = hf.LlamaConfig(
    hidden_size=1536, intermediate_size=4096, num_attention_heads=12,
    num_hidden_layers=max(1, round(7.5 * gigabytes)), vocab_size=round(12_000 * gigabytes),
)
with torch.device("meta"):
    model = hf.LlamaForCausalLM(config)
fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
for weight in model.to_empty(device="cpu").parameters():
    weight.detach().to_local().uniform_(-0.1, 0.1)
dcp.save({"model": model.state_dict()}, checkpoint_id=f"{folder}/step-1")
config.save_pretrained(f"{folder}/base-{rank}")
torch.distributed.destroy_process_group()
"""
PEER = """
import os, sys, time, torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import LlamaConfig, LlamaForCausalLM
source, out, base, dtype = sys.argv[1:]
start = time.perf_counter()
os.mkdir(out)
dcp_to_torch_save(source, f"{out}.pt")
with torch.device("meta"):
    model = LlamaForCausalLM(LlamaConfig.from_pretrained(base))
model.load_state_dict(torch.load(f"{out}.pt", mmap=True)["model"], assign=True)
model.to(getattr(torch, dtype)).save_pretrained(out, max_shard_size="5GB")
for path in [*os.scandir(out), out]:
    os.fsync(os.open(path, os.O_RDONLY))
print(time.perf_counter() - start)
os.remove(f"{out}.pt")
"""
QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONWARNINGS": "ignore"}


def measure(*arguments):
    """Seconds on the clock, peak megabytes, and the output."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE)
    output = process.stdout.read()
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise SystemExit(f"{arguments} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, peak / 1e6, output


def settle(source, is_cold):
    """Both start with nothing left to write, and with the checkpoint all in the cache or not."""
    os.sync()
    for path in source.iterdir():
        with open(path, "rb", buffering=0) as file:
            if is_cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not is_cold and file.read(8 << 20):
                pass


def compare(folder, gigabytes, options):
    make = [sys.executable, "-c", MAKE, folder, str(gigabytes)]
    ranks = [subprocess.Popen([*make, rank]) for rank in "01"]
    if any([rank.wait() for rank in ranks]):  # noqa: C419 (Both are waited for.)
        raise SystemExit("The checkpoint could not be made.")
    source, out, base = (folder / name for name in ("step-1", "out", "base-0"))
    ours, theirs = [], []
    for _ in range(options.rounds):  # In turns, so that a busy machine slows both.
        settle(source, options.cold)
        flags = ["--config", base, "--dtype", options.dtype]
        ours.append(measure("-m", "surefoot", "export", source, out, *flags)[:2])
        shutil.rmtree(out)
        settle(source, options.cold)
        _, peak, seconds = measure("-c", PEER, source, out, base, options.dtype)
        theirs.append((float(seconds), peak))
        shutil.rmtree(out)
    size = sum(path.stat().st_size for path in source.iterdir())
    medians = [[statistics.median(each) for each in zip(*rows)] for rows in (ours, theirs)]
    cells = " | ".join(f"{seconds:.2f} s | {peak:,.0f} MB" for seconds, peak in medians)
    ratio = medians[1][0] / medians[0][0]
    print(f"| {size / 1e9:.2f} GB | {options.dtype} | {cells} | {ratio:.1f} x |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.4, 4])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--cold", action="store_true", help="read from the disk (Linux)")
    parser.add_argument("--folder")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package is compiled.
    os.environ.update(QUIET, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    print("| Checkpoint | To | `export` | Its memory | PyTorch | Its memory | Speed-up |")
    print("|---" * 7 + "|")
    for gigabytes in options.gigabytes:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            if shutil.disk_usage(scratch).free < 4e9 * gigabytes:
                raise SystemExit("There is too little free space. Pass --folder or --gigabytes.")
            compare(Path(scratch).resolve(), gigabytes, options)
    imports = "import surefoot.cli.app, surefoot.commands.export"
    start_up = statistics.median(measure("-c", imports)[0] for _ in range(5))
    print(f"\nStarting Python and importing Surefoot take {start_up:.2f} s of each export.")


if __name__ == "__main__":
    main()
