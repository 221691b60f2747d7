"""Real file systems to fill and to cut the power to. Mounting takes root on Linux."""

import contextlib
import os
import subprocess
import sys

import pytest


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"cannot mount here: {done.stderr.strip()}")


@contextlib.contextmanager
def mounted(folder, *, image=None, options="size=8M"):
    """A tmpfs with `options`, or the ext4 `image`, which is made if it is absent."""
    if sys.platform != "linux" or os.geteuid():
        pytest.skip("mounting takes root on Linux")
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
