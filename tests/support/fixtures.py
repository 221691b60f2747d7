"""Fixtures for faults. A folder's conftest.py imports those that its tests use."""

import itertools

import pytest

from support import mounts
from support.clock import set_waits
from support.simulated_disk import SimulatedDisk
from surefoot.storage import local, processes


@pytest.fixture
def no_pauses(monkeypatch):
    """Retries happen, but take no time."""
    set_waits(monkeypatch, OPERATION_PAUSES=(0, 0), CALL=0.01)


@pytest.fixture
def mount(monkeypatch, no_pauses):
    """Puts every path on a simulated disk, as a machine that has just started sees it."""
    boots = itertools.count()

    def mount(disk):
        host = f"boot {next(boots)}"
        monkeypatch.setattr(processes, "host", lambda: host)
        monkeypatch.setattr(local, "SYSTEM", disk)
        disk.folder = "C:\\runs\\a" if disk.windows else "/runs/a"
        return disk

    return mount


@pytest.fixture(params=["posix", "windows"])
def disk(request, mount):
    if request.param == "posix" and local.SYSTEM.windows:
        pytest.skip("POSIX paths cannot be resolved on Windows")
    return mount(SimulatedDisk(windows=request.param == "windows"))


@pytest.fixture
def drive(tmp_path):
    """A real mount that stutters, lags or drops on request."""
    with mounts.flaky(tmp_path) as mount:
        yield mount


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 14 MB."""
    with mounts.mounted(tmp_path / "small", options="size=14000000") as folder:
        yield folder
