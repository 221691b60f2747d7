"""Running code under `surefoot run`, and holding files against it."""

import contextlib
import errno
import io
import os
import subprocess
import sys
import textwrap
import time

from surefoot.storage import local
from surefoot.storage.system import System

RUN = [sys.executable, "-m", "surefoot", "run"]


def run(*arguments, command=RUN, **options):
    return subprocess.run(
        [*command, *map(str, arguments)],
        capture_output=True,
        text=True,
        errors="replace",
        stdin=subprocess.DEVNULL,
        **options,
    )


def as_script(code, folder):
    path = folder / f"script_{os.urandom(4).hex()}.py"
    path.write_text(textwrap.dedent(code))
    return path


class SharedMount(System):
    """The real disk, with an SMB mount's refusal to rename or delete what is open."""

    def __init__(self):
        self.held = set()

    def _refuse(self, *paths):
        if self.held.intersection(paths):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES), paths[0])

    def rename(self, source, target):
        self._refuse(source, target)
        super().rename(source, target)

    def remove(self, path):
        self._refuse(path)
        super().remove(path)

    def holders(self, path):
        return ("viewer (pid 77)",) if path in self.held else ()


@contextlib.contextmanager
def held(*paths):
    """On Windows the files are really open. Elsewhere that would hinder nothing."""
    assert paths
    with contextlib.ExitStack() as stack:
        if sys.platform == "win32":
            for path in paths:
                stack.enter_context(open(path, "rb"))
        else:
            if not isinstance(local.SYSTEM, SharedMount):
                local.SYSTEM = SharedMount()
            names = set(map(os.path.abspath, paths))
            local.SYSTEM.held |= names
            stack.callback(local.SYSTEM.held.difference_update, names)
        yield


def undo_holding_afterwards(monkeypatch):
    """`held` puts the process on a `SharedMount`, and leaves it there."""
    monkeypatch.setattr(local, "SYSTEM", local.SYSTEM)


def seen_by_others(path):
    """A file's bytes. In this process, `open` would give those of a save that is waiting."""
    with io.FileIO(path) as file:
        return file.readall()


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def names_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_until_tidy(folder):
    """Protection catches up in the background, unasked."""
    wait_until(lambda: not any(".surefoot" in n for _, a, b in os.walk(folder) for n in a + b))
