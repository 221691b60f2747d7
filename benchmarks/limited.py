"""Saves and resumes a state under a memory limit: sudo python -m benchmarks.limited

Each runs in a new process, in a real cgroup. The state is a PyTorch model with Adam's moments.
"""

import argparse
import subprocess
import sys
import tempfile

sys.path.insert(0, "tests")
from support.limits import memory_limit

CHILD = """
import logging, resource, sys, time, torch, surefoot
logging.disable()
folder, job, layers = sys.argv[1], sys.argv[2], int(sys.argv[3])
model = torch.nn.ParameterList(torch.zeros(4096, 4096) for _ in range(layers))
optimizer = torch.optim.Adam(model.parameters())
if job == "save":
    for number, parameter in enumerate(model):
        parameter.grad = torch.full_like(parameter, number + 1)
        optimizer.step()
        parameter.grad = None
began = time.perf_counter()
with surefoot.Run(folder) as run:
    state = {"model": model, "optimizer": optimizer}
    run.save(1, state) if job == "save" else run.resume(state)
seconds = time.perf_counter() - began
tensors = [*model, *(each for found in optimizer.state.values() for each in found.values())]
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
total = sum(float(each.detach().sum()) for each in tensors)
size = sum(each.nbytes for each in tensors) / 2**30
print(f"{job}: {size:.2f} GiB in {seconds:.1f} s, peak {peak:.2f} GiB; sum {total!r}")
"""


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--state", type=float, default=6, help="GiB")
    options.add_argument("--limit", type=float, default=8, help="GiB")
    arguments = options.parse_args()
    layers, sums = round(arguments.state * 1024 / 192), set()
    with tempfile.TemporaryDirectory() as folder:
        for job in ("save", "resume"):
            with memory_limit(int(arguments.limit * 2**30)) as enter:
                words = [sys.executable, "-c", CHILD, folder, job, str(layers)]
                line = subprocess.check_output(words, preexec_fn=enter, text=True).strip()
            print(line)
            sums.add(line.rpartition(" ")[2])
    return len(sums) != 1


if __name__ == "__main__":
    sys.exit(main())
