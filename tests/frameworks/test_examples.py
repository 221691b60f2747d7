"""Each example has dropout, batch statistics, Adam and a schedule."""

import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import surefoot

EXAMPLES = Path(__file__).parents[2] / "examples"


def newest(folder):
    checkpoint = surefoot.checkpoints(folder)[-1]
    # An iterator's state holds names that count up in a process. Its position shows in the rest.
    names = [name for name, info in checkpoint.tensors.items() if info.dtype != "variant"]
    arrays = {name: checkpoint.read(name) for name in names}
    return checkpoint.step, {
        n: a.tolist() if a.dtype == object else a.tobytes() for n, a in arrays.items()
    }


@pytest.mark.parametrize(
    ("framework", "length", "stopped_at"),
    [("tensorflow", "250", 101), ("jax", "250", 101), ("keras", "3", 45)],
)
def test_stopped_and_resumed_in_a_new_process_it_ends_the_same(
    framework, length, stopped_at, tmp_path, monkeypatch
):
    script = EXAMPLES / f"digits_{framework}.py"
    train, save = runpy.run_path(str(script))["train"], surefoot.Run.save
    train(str(tmp_path / "unbroken"), length)

    def save_and_get_preempted(*args, **kwargs):
        save(*args, **kwargs)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(surefoot.Run, "save", save_and_get_preempted)
    train(str(tmp_path / "stopped"), length)
    assert newest(tmp_path / "stopped")[0] == stopped_at

    command = [sys.executable, script, tmp_path / "stopped", length]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert f"after step {stopped_at}" in printed or printed.startswith("Epoch 2/3")
    assert float(re.search(r"Accuracy: ([\d.]+)%", printed)[1]) > 85
    assert newest(tmp_path / "stopped") == newest(tmp_path / "unbroken")
