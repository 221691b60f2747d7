import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_keras_on(backend):
    # Looked for rather than imported, which would settle this process's backend.
    if not all(map(importlib.util.find_spec, ("keras", backend))):
        pytest.skip(f"needs keras and {backend}")
    if importlib.metadata.version("keras").startswith("2."):
        pytest.skip("needs Keras 3")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/state/keras_cases.py"],
        cwd=ROOT,
        env={**os.environ, "KERAS_BACKEND": backend, "PYTHONPATH": str(ROOT / "src")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
