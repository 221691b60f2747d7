"""The waiter that carries work through outages, and the folders that saves are rescued to."""

import errno
import math
import os
import threading
import time

import pytest
from support.clock import Clock, set_waits

from surefoot.errors import PathError
from surefoot.storage import open_store, outages, progress, rescue, write_bytes

pytestmark = pytest.mark.portable


def failing(*numbers):
    left = list(numbers)

    def work():
        if left:
            raise PathError("Cannot read it.") from OSError(left.pop(0), "It failed")
        return "done"

    return work


@pytest.fixture
def pauses_take_no_time(monkeypatch):
    clock = Clock(monkeypatch, on_sleep=lambda seconds: clock.advance(seconds))


def test_an_outage_is_waited_out_and_reported_at_its_start_now_and_then_and_at_its_end(
    caplog, pauses_take_no_time
):
    for_over_a_minute = failing(*[errno.ENOTCONN, errno.EIO, errno.ESTALE] * 13)
    assert outages.Waiter("/mnt", 600).run(for_over_a_minute) == "done"
    first, *reminders, last = caplog.messages
    assert "'/mnt' is unreachable: It failed" in first and "is back" in last
    assert reminders and all("still" in each for each in reminders)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EACCES, errno.ENOENT, errno.EROFS])
def test_other_errors_are_not_waited_for(number):
    with pytest.raises(PathError):
        outages.Waiter("/mnt", 60).run(failing(number))


@pytest.mark.parametrize("patience, preempted", [(0, False), (0.2, False), (math.inf, True)])
def test_waiting_ends_with_the_patience_or_a_preemption(patience, preempted, pauses_take_no_time):
    with pytest.raises(PathError):
        outages.Waiter("/mnt", patience, lambda: preempted).run(failing(*[errno.EIO] * 6))


def test_work_that_hangs_is_abandoned_and_writes_nothing_when_it_wakes(tmp_path, monkeypatch):
    set_waits(monkeypatch, SILENCE=0.2)
    wake, ended = threading.Event(), threading.Event()

    def work():
        wake.wait()
        try:
            write_bytes(open_store(tmp_path), "late", b"old")
        finally:
            ended.set()

    with pytest.raises(TimeoutError, match="not answered"):
        outages.Waiter("/mnt", 0).run(work)
    wake.set()
    assert ended.wait(30) and not os.listdir(tmp_path)


def test_slow_work_that_makes_progress_is_no_hang(tmp_path, monkeypatch, caplog):
    set_waits(monkeypatch, SILENCE=0.5)

    def work():
        for _ in range(20):
            open_store(tmp_path).list()
            time.sleep(0.05)
        with progress.transferring(1 << 30):
            time.sleep(1)

    outages.Waiter("/mnt", 0).run(work)
    assert not caplog.messages


@pytest.mark.parametrize("value", [-1, math.nan, "600", None, True])
def test_a_patience_that_is_no_length_of_time_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="patience must be"):
        outages.check_patience(value)


def test_each_destination_has_a_rescue_folder_that_is_listed_while_it_holds_anything(rescue_root):
    assert rescue.find("s3://b/run") is None and not rescue_root.exists()
    folder = rescue.make("s3://b/run")
    assert folder != rescue.make("s3://c/run") and rescue.find_all() == []
    write_bytes(open_store(folder), "last.pt", b"state")
    assert rescue.find_all() == [("s3://b/run", folder)]
    os.remove(os.path.join(folder, "last.pt"))
    for destination in ("s3://b/run", "s3://c/run"):
        rescue.remove_if_empty(destination)
    assert not os.listdir(rescue_root)


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX permissions")
def test_a_rescue_folder_is_private_and_one_that_others_can_write_to_is_not_used(rescue_root):
    write_bytes(open_store(folder := rescue.make("/mnt/run")), "last.pt", b"state")
    assert {os.stat(path).st_mode & 0o777 for path in (folder, rescue_root)} == {0o700}
    rescue_root.chmod(0o777)
    assert rescue.find("/mnt/run") is None
    with pytest.raises(PermissionError, match="only this user"):
        rescue.make("/mnt/run")
