"""Real file systems to fill and to cut the power to. Mounting takes root on Linux."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

from support import flakyfs


def cannot_mount(reason):
    """Skips the test, except in CI on Linux, which is meant to have all that mounting takes."""
    required = os.environ.get("CI") == "true" and sys.platform == "linux"
    (pytest.fail if required else pytest.skip)(f"cannot mount here: {reason}")


def require_root():
    if sys.platform != "linux" or os.geteuid():
        pytest.skip("mounting takes root on Linux")


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        cannot_mount(done.stderr.strip())


@contextlib.contextmanager
def flaky(folder):
    """A FUSE mount that fails on request. See `flakyfs.Mount`."""
    require_root()
    if not (shutil.which("fusermount") and os.access("/dev/fuse", os.W_OK)):
        cannot_mount("it needs Linux and FUSE (on Debian: sudo scripts/install-system-packages)")
    with flakyfs.mounted(folder) as mount:
        yield mount


@contextlib.contextmanager
def mounted(folder, *, image=None, options="size=8M"):
    """A tmpfs with `options`, or the ext4 `image`, which is made if it is absent."""
    require_root()
    folder.mkdir()
    if image is None:
        _run("mount", "-t", "tmpfs", "-o", options, "tmpfs", folder)
    else:
        if not image.exists():
            _run("mkfs.ext4", "-q", image, "64M")
        _run("mount", "-o", "loop", image, folder)
    try:
        yield folder
    finally:
        subprocess.run(["umount", str(folder)], check=True)
