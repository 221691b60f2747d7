"""Decides which tests run on which Python, and prepares the environment for their children.

The markers are declared in pyproject.toml.

- Spell a marker out in the test's own file, as `pytest.mark.portable`. Windows Python imports a
  file only if its text names a marker for Windows, and its `pytestmark` does not rule it out.
- PyTorch and JAX are not installed on Windows, so a file with such a marker must not import them
  at the top. Linux imports every file, so the same goes for `msvcrt` and its like.
- `scripts/test` runs most tests that need no TensorFlow in only one of the two Windows
  environments. `scripts/test windows` leaves nothing out.
- `tests/` is on the path, in child processes too, so never name a folder or module there after a
  real package, such as `keras`.
- Tests run with `patience=0`, so that a failure shows at once. A call counts as hung only after two
  minutes, so that a busy machine does not look like an outage. The marker `patient` restores both.
"""

from __future__ import annotations

import ast
import os
import re
import shutil
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import hypothesis
import pytest

ROOT = Path(__file__).resolve().parent.parent
SLOW_FILES = [
    "protection/test_scenarios",
    "workers/test_engines",
    "faults/test_campaign",
    "catalog/test_crashes",
    "protection/test_outages",
    "hooks/test_unsteady_storage",
    "state/test_keras",
    "tests/test_manual",
    "frameworks/test_examples",
    "tests/test_packaging",
]


def _beside_tensorflow_2_10() -> bool:
    try:
        return metadata.version("tensorflow").startswith("2.10.")
    except metadata.PackageNotFoundError:
        return False


ON_WINDOWS = sys.platform == "win32"
ON_TF210 = _beside_tensorflow_2_10()


def pytest_configure(config: pytest.Config) -> None:
    # A child process must import this checkout, whichever Surefoot may be installed.
    paths = [str(ROOT / "src"), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # This is for fixtures that outlive a test. Each test has a folder of its own, in `rescue_root`.
    rescued = os.environ["SUREFOOT_RESCUE"] = tempfile.mkdtemp(prefix="surefoot-rescued-")
    config.add_cleanup(lambda: shutil.rmtree(rescued, ignore_errors=True))
    os.environ["SUREFOOT_PATIENCE"] = "0"  # See `no_patience`.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # announces itself at any log level
    # Several suites share the cores: idle OpenMP threads would spin, and timings mean little.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # Compiling outlasts running.
    hypothesis.settings.register_profile(
        "surefoot",
        deadline=None,
        print_blob=True,
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )
    hypothesis.settings.load_profile("surefoot")


def _meant_for_windows(markers: set[str]) -> bool:
    return not markers.isdisjoint({"portable", "windows", "tf210"})


def _why_not_here(markers: set[str]) -> str | None:
    if "windows" in markers and not ON_WINDOWS:
        return "needs Windows Python"
    if "tf210" in markers and not ON_TF210:
        return "needs TensorFlow 2.10"
    if "current" in markers and ON_TF210:
        return "needs a current TensorFlow"
    return None


def _markers_in(source: str) -> set[str]:
    return set(re.findall(r"\bmark\.(\w+)", source))


def _module_markers_in(source: str) -> set[str]:
    for node in ast.parse(source).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "pytestmark":
            return _markers_in(ast.unparse(node.value))
    return set()


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """On Windows, leave a file unimported if its text shows that none of its tests would run.

    Importing a framework is slow under Wine, and PyTorch and JAX are not installed there.
    """
    if not ON_WINDOWS or not collection_path.match("test_*.py"):
        return None
    source = collection_path.read_text(encoding="utf-8")
    if not _meant_for_windows(_markers_in(source)) or _why_not_here(_module_markers_in(source)):
        return True
    return None  # False would overrule --ignore


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    selected, deselected = [], []
    for item in items:
        markers = {marker.name for marker in item.iter_markers()}
        if ON_WINDOWS and not _meant_for_windows(markers):
            deselected.append(item)
            continue
        if reason := _why_not_here(markers):
            item.add_marker(pytest.mark.skip(reason=reason))
        selected.append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = sorted(selected, key=_slow_files_first)


def _slow_files_first(item: pytest.Item) -> int:
    """A slow file that began last would leave the other workers idle."""
    name = "/".join(item.path.with_suffix("").parts[-2:])
    return SLOW_FILES.index(name) if name in SLOW_FILES else len(SLOW_FILES)


def _shared(name: str) -> Path:
    folder = Path(os.environ.get("SUREFOOT_SHARED") or ROOT.parent / "shared", name).absolute()
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent; SUREFOOT_SHARED names the folder that holds it")
    return folder


@pytest.fixture(scope="session")
def corpus() -> Path:
    """Files written by real TensorFlow releases, and what they hold. Copy before changing."""
    return _shared("corpus")


@pytest.fixture(scope="session")
def scenarios() -> Path:
    """Unchanged training scripts, each of which fails over a file."""
    return _shared("scenarios")


@pytest.fixture(autouse=True)
def rescue_root(tmp_path_factory):
    """Where this test's saves are rescued to, its children's too. It is made only if one is."""
    folder = tmp_path_factory.getbasetemp() / "rescued" / os.urandom(4).hex()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SUREFOOT_RESCUE", str(folder))
        yield folder


@pytest.fixture(autouse=True)
def no_patience(request):
    """A test of what follows a failure would otherwise wait ten minutes for it."""
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("patient"):
            patch.delenv("SUREFOOT_PATIENCE")
        else:
            from support.clock import set_waits

            from surefoot import Run
            from surefoot.keras import CheckpointCallback

            # With no patience, a busy machine's stall would fail a test of something else.
            set_waits(patch, SILENCE=120.0)
            patch.setenv("SUREFOOT_PATIENCE", "0")  # `protect(patience=...)` changes it.
            for each in (Run, CheckpointCallback):
                patch.setitem(each.__init__.__kwdefaults__, "patience", 0)
        yield


@pytest.fixture(autouse=True)
def no_lost_work():
    """Lost work makes the process exit 120, long after the test that lost it. Name that test."""
    yield
    owed = getattr(sys.modules.get("surefoot.runtime.exit_status"), "_unsettled", set())
    count = len(owed)
    owed.clear()
    assert not count, "a save failed or never ended, and no call raised that"


@pytest.fixture(autouse=True, scope="session")
def _steady_process_starts():
    """Wine can fail to start a process, with "Internal error", before any of its code runs."""
    with pytest.MonkeyPatch.context() as patch:
        if ON_WINDOWS:
            import _winapi

            create = _winapi.CreateProcess

            def create_again(*arguments):
                try:
                    return create(*arguments)
                except OSError as error:
                    if error.winerror != 1359:
                        raise
                return create(*arguments)

            patch.setattr(_winapi, "CreateProcess", create_again)
        yield
