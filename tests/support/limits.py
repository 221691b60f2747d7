"""A real memory limit, as a container has, for the processes that a test starts."""

import contextlib
import os
import pathlib

import pytest


@contextlib.contextmanager
def memory_limit(size):
    """Yields a `preexec_fn`. The new group is inside the present one, whose limits hold too."""
    lines = [line.split(":", 2) for line in pathlib.Path("/proc/self/cgroup").read_text().split()]
    paths = {controller: path for _, controller, path in lines}
    if "memory" not in paths:  # Under v2, a group that has processes cannot limit its children.
        pytest.skip("it needs the memory controller of cgroup v1")
    group = pathlib.Path(f"/sys/fs/cgroup/memory{paths['memory']}/surefoot-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a control group: {error}")
    try:
        (group / "memory.limit_in_bytes").write_text(str(size))
        yield lambda: (group / "cgroup.procs").write_text(str(os.getpid()))
    finally:
        group.rmdir()


def imitate_control_groups(monkeypatch, membership, groups):
    """Surefoot reads these in place of /proc/self/cgroup and /sys/fs/cgroup."""
    monkeypatch.setattr("surefoot.runtime.resources._MEMBERSHIP", membership)
    monkeypatch.setattr("surefoot.runtime.resources._GROUPS", groups)
