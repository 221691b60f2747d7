"""Resuming, pruning and leases on sshfs and rclone as they come, caches included."""

import time

import numpy as np
import pytest
from support.clock import set_waits
from support.protected import wait_until
from support.real_mounts import KINDS, served
from support.runs import assert_state_at, state_at, steps_in, train, warnings_in

import surefoot
from surefoot.catalog import collect
from surefoot.storage import processes


@pytest.fixture(autouse=True)
def other_hosts(monkeypatch):
    """Nobody can be proved alive or dead, and nothing waits for an error to pass."""
    monkeypatch.setattr(processes, "is_alive", lambda who: None)
    set_waits(monkeypatch, CALL=0)


def job(path, saves):
    """The step that a job resumed from, before it made so many saves."""
    with surefoot.Run(path, patience=0, background=False) as run:
        _, done = run.resume(state_at(0))
        for step in range(done + 1, done + 1 + saves):
            run.save(step, state_at(step))
    return done


@pytest.mark.parametrize(
    ("kind", "earlier"), [("rclone", 0), ("rclone", 2), ("rclone write-back", 2)]
)
def test_a_job_that_returns_to_a_host_refuses_its_old_listing(tmp_path, kind, earlier):
    with served(kind, tmp_path) as server:
        here, there = server.mount().path / "run", server.backing / "run"
        job(here, earlier)
        assert job(here, 0) == earlier
        wait_until(lambda: any(there.glob(".surefoot-stamp.*")) and len(steps_in(there)) == earlier)
        wait_until(lambda: len([*there.glob("*.data-*")]) == earlier)
        assert job(server.mount().path / "run" if kind == "rclone" else there, 2) == earlier
        for _ in range(2):
            with pytest.raises(surefoot.PathError, match="Another host has saved"):
                job(here, 0)
        assert job(server.mount().path / "run", 0) == earlier + 2


def test_pruning_leaves_the_server_a_checkpoint_until_later_ones_are_uploaded(
    tmp_path, monkeypatch
):
    with served("rclone write-back", tmp_path) as server:
        train(server.backing / "run", [1, 2])
        path = server.mount().path / "run"
        train(path, [3, 4, 5, 6], keep=1)
        assert steps_in(path) == [2, 3, 6]
        assert surefoot.load(server.backing / "run")["seen"] >= 2
        set_waits(monkeypatch, MOUNT_UPLOAD=-60)
        train(path, [7, 8], keep=1)
        assert steps_in(path) == [8]


@pytest.mark.parametrize("kind", ["sshfs", "rclone", "rclone write-back"])
def test_an_evaluator_that_joins_from_another_host_gets_every_checkpoint(
    tmp_path, monkeypatch, kind
):
    monkeypatch.setattr(collect, "uploads_late", lambda store: False)  # Only the lease may spare.
    with served(kind, tmp_path) as server:
        path, there = server.mount().path / "run", server.backing / "run"
        with surefoot.Run(path, keep=1, background=False) as run:
            run.save(1, state_at(1))
            files = ["*.index", "*.data-*"] + [".surefoot/readers"] * (kind != "sshfs")
            wait_until(lambda: all(any(there.glob(pattern)) for pattern in files))
            watcher = surefoot.watch(there, every=True, timeout=0)
            assert_state_at(next(watcher).load(), 1)
            for step in (2, 3, 4):
                run.save(step, state_at(step))
            assert steps_in(path) == [1, 2, 3, 4]
            watcher.close()


def test_a_lease_is_seen_after_the_file_that_was_listed_has_run_out(tmp_path, monkeypatch, caplog):
    set_waits(monkeypatch, LEASE=4.0)
    with served("rclone", tmp_path) as server:
        train(server.backing / "run", [1])
        watcher = surefoot.watch(server.mount().path / "run", every=True, timeout=0)
        with surefoot.Run(server.mount().path / "run", keep=1, background=False) as run:
            run.resume(state_at(0))
            for step in range(2, 6):
                time.sleep(5 if step == 3 else 0)
                run.save(step, state_at(step))
        assert steps_in(server.backing / "run") == [1, 2, 3, 4, 5]
        assert not warnings_in(caplog)
        watcher.close()


@pytest.mark.parametrize("kind", KINDS)
def test_200_mb_go_to_each_kind_of_mount_and_come_back(tmp_path, kind):
    """Default rclone refuses a write that does not begin where the last one ended."""
    state = {"large": np.arange(45_000_000, dtype="u4"), "small": list(np.eye(2500, 2000, 0, "f4"))}
    with served(kind, tmp_path) as server:
        path = server.mount().path / "run"
        with surefoot.Run(path, patience=0, background=False) as run:
            run.save(1, state)
        loaded = surefoot.load(path)
    assert np.array_equal(loaded["large"], state["large"])
    assert np.array_equal(loaded["small"], state["small"])
