"""Once installed, bitsandbytes and torchao change what other libraries import. They stay apart."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_models_that_bitsandbytes_and_torchao_quantized_resume():
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("SUREFOOT_CACHE") or Path(caches, "surefoot"), "quantizers")
    if not (folder / ".ready").exists():
        reason = f"needs bitsandbytes and torchao in {folder}, where scripts/test puts them"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    cases = Path(__file__).with_name("quantized_cases.py")
    paths = os.pathsep.join([os.environ["PYTHONPATH"], str(folder)])
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": paths}, check=True)
