"""A process can have only one backend, so each has two: one saves, and a new one resumes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BACKENDS = ["tensorflow", "jax", "torch"]


def run(backend, *arguments, **environment):
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=ROOT,
        env={**os.environ, "KERAS_BACKEND": backend, **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"On {backend}:\n{done.stdout}{done.stderr}"


@pytest.mark.timeout(900)
def test_every_backend_resumes_exactly_and_loads_what_the_others_saved(tmp_path):
    for backend in BACKENDS:
        cases = ["pytest", "-q", "-p", "no:cacheprovider", "tests/state/keras_cases.py"]
        run(backend, *cases, FIT_FOLDER=str(tmp_path / backend))
    for backend in BACKENDS:
        others = [tmp_path / other for other in BACKENDS if other != backend]
        run(backend, "frameworks.fitting", "keras", tmp_path / backend, *others)
