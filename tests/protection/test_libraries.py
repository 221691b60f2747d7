"""Runs the `*_cases.py` files under `surefoot run`, in one process, since imports are slow."""

import sys
from pathlib import Path

import pytest
from support.protected import run

pytestmark = [pytest.mark.portable, pytest.mark.timeout(900)]


def test_each_seam(tmp_path):
    cases = sorted(Path(__file__).parent.glob("*_cases.py"))
    if sys.platform == "win32":
        cases = [path for path in cases if not path.name.startswith(("torch", "unsteady"))]
    done = run("-m", "pytest", "-q", "-pno:cacheprovider", f"--basetemp={tmp_path / 't'}", *cases)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Unprotected:" not in done.stdout + done.stderr
