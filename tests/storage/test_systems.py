"""Where the systems differ from what their usual calls suggest."""

import errno
import os
import sys

import psutil
import pytest

from surefoot.storage import descriptors, processes


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC, errno.ENOTSUP, errno.ENOTTY])
def test_a_simulated_mac_falls_back_to_fsync_only_where_it_has_nothing_better(monkeypatch, code):
    import fcntl

    def fail(*_):
        raise OSError(code, "")

    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", fail)
        patch.setattr(os, "fsync", lambda _: calls.append("fsync"))
        try:
            descriptors.flush_descriptor(0)
        except OSError:
            calls.append("raised")
    assert calls == ["raised" if code in (errno.EIO, errno.ENOSPC) else "fsync"]


@pytest.mark.windows
@pytest.mark.parametrize(
    ("code", "number"), [(112, errno.ENOSPC), (64, errno.EIO), (23, errno.EIO), (1, None)]
)
def test_a_failed_flush_on_windows_says_why(tmp_path, monkeypatch, code, number):
    import ctypes

    def fail(_):
        ctypes.set_last_error(code)
        return 0

    with open(tmp_path / "file", "wb") as file:
        descriptors.flush_descriptor(file.fileno())
        monkeypatch.setattr(descriptors._kernel(), "FlushFileBuffers", fail)
        try:
            found = descriptors.flush_descriptor(file.fileno())
        except OSError as error:
            found = error.errno
    assert found == number


def test_a_live_process_does_not_look_dead_once_the_clock_is_set(monkeypatch):
    own, boot = processes.identity(), psutil.boot_time()
    # Before 7.1, psutil keeps the first boot time for some calls, and not for others.
    monkeypatch.setattr(psutil, "boot_time", lambda: boot + 3600)
    assert processes.is_alive(own)
