"""Surefoot as a user gets it: installed outside the checkout, with nothing but its dependencies."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FRAMEWORKS = ["jax", "keras", "tensorflow", "tf_keras", "torch"]

TRAIN_THREE_STEPS = """
import numpy as np
import surefoot

state = {"weights": np.zeros(2)}
with surefoot.Run("run") as run:
    state, done = run.resume(state)
    for step in range(done + 1, done + 4):
        state["weights"] += 1
        run.save(step, state)
print(done, state["weights"].tolist())
"""

CHECK_INSTALLATION = """
import sys
from importlib.util import find_spec
from pathlib import Path

package = Path(find_spec("surefoot").origin).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").is_file()
assert not [name for name in sys.argv[1:] if find_spec(name)]
"""


def run(*command: str | Path, cwd: Path) -> str:
    # PYTHONPATH leads to the checkout, and so does GIT_DIR when the tests run from a git hook.
    leaks = {"PYTHONPATH", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE"}
    environment = {name: value for name, value in os.environ.items() if name not in leaks}
    return subprocess.run(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


@pytest.fixture
def source(tmp_path) -> Path:
    """A copy of the project as it is now, committed or not."""
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "src", copy / "src")
    for name in [".gitignore", "LICENSE", "README.md", "pyproject.toml"]:
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture
def wheel(source) -> str:
    run(sys.executable, "-m", "build", cwd=source)  # from the sdist, which is so tested too
    [built] = source.glob("dist/surefoot-*-py3-none-any.whl")
    return str(built)


@pytest.fixture
def git_url(source) -> str:
    run("git", "init", "--quiet", cwd=source)
    run("git", "add", ".", cwd=source)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run("git", *author, "commit", "--no-gpg-sign", "--message", "Test", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_an_installation_saves_and_resumes_without_a_framework(origin, request, tmp_path):
    python = tmp_path / "venv" / "bin" / "python"
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-compile", request.getfixturevalue(origin), cwd=tmp_path)

    run(python, "-c", CHECK_INSTALLATION, *FRAMEWORKS, cwd=tmp_path)
    assert run(python, "-c", TRAIN_THREE_STEPS, cwd=tmp_path) == "0 [3.0, 3.0]\n"
    assert run(python, "-c", TRAIN_THREE_STEPS, cwd=tmp_path) == "3 [6.0, 6.0]\n"


@pytest.mark.portable
def test_importing_surefoot_imports_no_framework():
    code = "import sys; from surefoot import *; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "surefoot" in modules
    assert set(FRAMEWORKS).isdisjoint(modules)
