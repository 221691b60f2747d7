"""Whole scripts, each in a process of its own."""

import pytest
from support.protected import run

pytestmark = [pytest.mark.portable, pytest.mark.current]
PASSING = ["a", "b", "c", "d", "e", "f1", "f2", "g1", "g2", "g3", "h1", "h2", "i", "j"]


@pytest.mark.parametrize("name", PASSING)
def test_the_script_passes_unchanged(scenarios, tmp_path, name):
    [script] = scenarios.glob(f"{name}_*.py")
    done = run(script, tmp_path / "work")
    assert (done.returncode, done.stdout.split()[-1:]) == (0, ["OK"]), done.stderr


def test_the_misspelt_flag_stops_it(scenarios, tmp_path):
    [script] = scenarios.glob("k_*.py")
    done = run(script, tmp_path, f"--train_dir={tmp_path / 'wanted'}")
    assert done.returncode and "is not set. Did you mean --model_dir?" in done.stderr
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
