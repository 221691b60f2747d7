"""The PyTorch example and its evaluator, run as a person would run them."""

import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import surefoot

EXAMPLE = Path(__file__).parent.parent / "examples" / "digits.py"
STEPS = 2500


def command(folder: Path) -> list[str]:
    return [sys.executable, str(EXAMPLE), "--folder", str(folder), "--steps", str(STEPS)]


def train(folder: Path) -> str:
    return subprocess.run(command(folder), stdout=subprocess.PIPE, text=True, check=True).stdout


def train_until_killed(folder: Path) -> None:
    with subprocess.Popen(command(folder)) as process:
        try:
            # A second index means that the first is whole, whatever the kill then interrupts.
            while process.poll() is None and len(list(folder.glob("*.index"))) < 2:
                time.sleep(0.005)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL


def final_weights(folder: Path) -> dict[str, bytes]:
    newest = surefoot.checkpoints(folder)[-1]
    assert newest.step == STEPS
    return {name: array.tobytes() for name, array in newest.load()["model"].items()}


def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    unbroken = train(tmp_path / "unbroken")
    train_until_killed(tmp_path / "killed")
    resumed = train(tmp_path / "killed")

    assert "Starting from scratch" in unbroken
    assert 0 < int(re.search(r"Resumed from step (\d+)", resumed)[1]) < STEPS
    assert "100%" in resumed  # the progress bar counts the steps done before
    assert float(re.search(r"Accuracy .*: ([\d.]+)%", resumed)[1]) > 95

    weights = final_weights(tmp_path / "killed")
    assert len(weights) == 9
    assert weights == final_weights(tmp_path / "unbroken")

    evaluator = [sys.executable, EXAMPLE.with_name("evaluator.py"), tmp_path / "killed", "0"]
    printed = subprocess.run(evaluator, stdout=subprocess.PIPE, text=True, check=True).stdout
    scored = surefoot.checkpoints(tmp_path / "killed")
    assert len(scored) == 3 and all(c.metrics["accuracy"] > 0.95 for c in scored)
    assert re.findall(r"Step (\d+)", printed) == [str(c.step) for c in scored]
