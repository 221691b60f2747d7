"""The batch script of docs/guide/spot-machines.md, as it is shown, with real signals."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="signals a process group")

PAGE = (Path(__file__).parents[1] / "docs/guide/spot-machines.md").read_text("utf-8")
STAND_INS = {
    "srun": 'JOB=$$ exec setsid "$@"',
    "scontrol": 'echo scontrol "$@"',
    "surefoot": f'exec {shlex.quote(sys.executable)} -m surefoot "$@"',
}
WARN = f"""
import os, signal, sys, time
def warn():
    os.killpg(int(os.environ["JOB"]), signal.SIG{re.search(r"--signal=([A-Z0-9]+)", PAGE)[1]})
"""
TRAINER = """
import torch, transformers as hf
class Steps(hf.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        print("step", state.global_step + 1, flush=True)
        if state.global_step == 2:
            warn()
model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(8, (64, 4))]
options = dict(max_steps=5, dataloader_num_workers=1, report_to=[], disable_tqdm=True, use_cpu=True)
arguments = hf.TrainingArguments(sys.argv[2], **options)
hf.Trainer(model, arguments, train_dataset=rows, callbacks=[Steps()]).train()
"""


@pytest.fixture
def submit(tmp_path):
    """Runs the batch script on a node with an empty disk, and returns its steps and requeues."""
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    def run(code, launcher=""):
        (tmp_path / "train.py").write_text(WARN + code)
        node = tempfile.mkdtemp(dir=nodes)
        (batch,) = re.findall(r"(?ms)^```bash\n(.*?)^```", PAGE)
        variables = {"TMPDIR": node, "SCRATCH": str(tmp_path / "scratch")}
        variables |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
        words = ["bash", "-c", batch.replace("train.py", f"{launcher} train.py")]
        options = {"cwd": tmp_path, "env": os.environ | variables, "stdout": subprocess.PIPE}
        said = subprocess.run(words, text=True, check=False, **options).stdout
        return re.findall(r"(?m)^(?:step|scontrol) (.*)", said)

    # A loader's workers make sockets in TMPDIR, and a socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as nodes:
        yield run


def test_a_trainer_at_its_time_limit_is_requeued_and_goes_on_from_that_step(submit):
    assert submit(TRAINER) == ["1", "2", "3", "requeue 7"]
    assert submit(TRAINER) == ["4", "5"]


def test_a_job_that_fails_is_not_requeued(submit):
    assert submit("print('step 1'); sys.exit(1)") == ["1"]


def test_a_job_under_torchrun_is_requeued_once_its_rank_has_ended(submit):
    code = """
def save(*_):
    time.sleep(0.5)
    sys.exit(print("step 1"))
signal.signal(signal.SIGUSR1, save)
time.sleep(0.5)  # torchrun is waiting for its ranks by then.
warn()
time.sleep(60)
"""
    launcher = "-m torch.distributed.run --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    assert submit(code, f"{launcher} --local-addr=127.0.0.1") == ["1", "requeue 7"]
