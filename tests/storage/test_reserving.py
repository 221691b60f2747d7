"""Room for a large file is reserved first, and never by filling the disk for everyone."""

import errno
import os
import sys

import numpy as np
import pytest
from support.mounts import mounted

import surefoot

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reserves room")
STATE = {"w": np.ones(17 << 20, np.uint8)}


def test_more_than_is_free_is_never_asked_for(tmp_path, monkeypatch):
    from surefoot.storage import direct

    asked, allocate = [], direct._allocate
    monkeypatch.setattr(direct, "_allocate", lambda fd, n: asked.append(n) or allocate(fd, n))
    with mounted(tmp_path / "small") as folder:
        monkeypatch.setenv("SUREFOOT_RESCUE", str(folder / "rescued"))  # That has no room either.
        run = surefoot.Run(folder)
        run.save(1, STATE)
        with pytest.raises(surefoot.SaveError, match=os.strerror(errno.ENOSPC)):
            run.close()
    assert 0 < max(asked) < 1 << 20


@pytest.mark.parametrize("free_blocks", [None, 0, 100])
def test_a_mount_that_reports_no_or_false_free_space_still_saves(
    tmp_path, monkeypatch, free_blocks
):
    def fstatvfs(descriptor):
        if free_blocks is None:
            raise OSError(errno.ENOSYS, "Function not implemented")
        return os.statvfs_result((4096, 4096, *[free_blocks] * 3, 0, 0, 0, 0, 255))

    monkeypatch.setattr(os, "fstatvfs", fstatvfs)
    with surefoot.Run(tmp_path) as run:
        run.save(1, STATE).result().verify()
