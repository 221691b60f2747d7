"""Large saves and loads use the cores that the process may use, and no more."""

import os
import sys
import threading
import time

import numpy as np
import pytest
from support.mounts import flaky, mounted

import surefoot

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets the process's cores")
ROWS = 250  # of a million bytes


@pytest.fixture
def two_cores():
    before = os.sched_getaffinity(0)
    if len(before) < 2:
        pytest.skip("needs two cores")
    os.sched_setaffinity(0, sorted(before)[:2])
    yield
    os.sched_setaffinity(0, before)


def gigabyte(rows=ROWS):
    """It takes no memory, since each tensor repeats one row."""
    row = np.arange(250_000, dtype=np.float32)
    state = {f"w{n}": np.broadcast_to(row + n, (rows, len(row))) for n in range(4)}
    return state | {"tied": state["w1"], "names": np.array(["a", "b"]), "nan": np.full(2, np.nan)}


def save(folder, state):
    with surefoot.Run(folder, background=False) as run:
        return run.save(1, state).result()


def test_a_gigabyte_is_spread_over_files_that_each_open_with_safetensors(tmp_path, two_cores):
    safetensors = pytest.importorskip("safetensors")
    state = gigabyte()
    with mounted(tmp_path / "memory", options="size=1100M") as folder:
        checkpoint, names = save(folder, state), []
        first, second = files = sorted(folder.glob("*.data-*"))
        assert abs(first.stat().st_size - second.stat().st_size) < 1000
        for file in files:
            with safetensors.safe_open(file, "np") as opened:
                names += opened.keys()
        assert sorted(names) == sorted(state.keys() - {"tied"})

        target = {name: np.zeros((ROWS, 250_000), np.float32) for name in ("w0", "tied")}
        checkpoint.load(target)
        assert all(np.array_equal(target[name], state[name]) for name in target)
        assert checkpoint.read("names").tolist() == [b"a", b"b"]

        with open(second, "r+b") as file:
            file.seek(100_000_001)
            file.write(b"damaged")
        target["w0"][:] = target["tied"][:] = -1
        with pytest.raises(surefoot.DamagedError, match="00001-of-00002"):
            checkpoint.load(target)
        assert target["w0"].max() == target["tied"].max() == -1


@pytest.mark.parametrize(("rows", "workers"), [(ROWS - 1, "1"), (ROWS, "2")])
def test_less_data_or_one_core_for_each_worker_keeps_to_one_file(
    tmp_path, two_cores, monkeypatch, rows, workers
):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", workers)
    with mounted(tmp_path / "memory", options="size=1100M") as folder:
        save(folder, gigabyte(rows))
        assert len([*folder.glob("*.data-*")]) == 1


def test_room_for_only_one_of_the_files_leaves_neither(tmp_path, two_cores, monkeypatch):
    with mounted(tmp_path / "memory", options="size=600M") as folder:
        monkeypatch.setenv("SUREFOOT_RESCUE", str(folder / "rescued"))
        with pytest.raises(surefoot.SaveError, match="No space"):
            save(folder, gigabyte())
        assert not [*folder.rglob("ckpt.*")]


def test_more_reads_are_under_way_where_each_has_to_wait(tmp_path, two_cores):
    with flaky(tmp_path) as mount:
        save(mount.backing, {"w": np.ones(80 << 20, np.uint8)})
        mount.set(latency=0.005)
        load, most = threading.Thread(target=surefoot.load, args=[mount.path]), 0
        load.start()
        while load.is_alive():
            most = max(most, sum(t.name == "surefoot-worker" for t in threading.enumerate()))
            time.sleep(0.01)
    assert 4 <= most < 16


def test_a_large_load_needs_no_clock_for_each_thread(tmp_path, monkeypatch):
    """Many builds of Python 3.9 for macOS have none."""
    monkeypatch.delattr("time.thread_time", raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1000")  # There must be more reads than cores.
    weights = np.arange(3 << 20)
    save(tmp_path, {"w": weights})
    assert np.array_equal(surefoot.load(tmp_path)["w"], weights)
