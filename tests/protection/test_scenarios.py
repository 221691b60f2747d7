"""Whole scripts, each in a process of its own. Slow under Wine, so SUREFOOT_SCENARIOS opts in."""

import importlib.util
import os

import pytest
from support.protected import run

pytestmark = [
    pytest.mark.portable,
    pytest.mark.current,
    pytest.mark.skipif(not os.environ.get("SUREFOOT_SCENARIOS"), reason="set SUREFOOT_SCENARIOS=1"),
]
PASSING = ["a", "b", "c", "d", "e", "f1", "f2", "g1", "g2", "g3", "h1", "h2", "i", "j"]


@pytest.mark.parametrize("name", PASSING)
def test_the_script_passes_unchanged(scenarios, tmp_path, name):
    if name.startswith("h") and not importlib.util.find_spec("pkg_resources"):
        pytest.skip("tensorflow-hub needs setuptools<81")
    [script] = scenarios.glob(f"{name}_*.py")
    done = run(script, tmp_path / "work")
    assert (done.returncode, done.stdout.split()[-1:]) == (0, ["OK"]), done.stderr


def test_the_misspelt_flag_stops_it(scenarios, tmp_path):
    [script] = scenarios.glob("k_*.py")
    done = run(script, tmp_path, f"--train_dir={tmp_path / 'wanted'}")
    assert done.returncode and "Did you mean --model_dir?" in done.stderr
    assert not list(tmp_path.iterdir())
