"""How one call reaches a disk: the mount is checked, and holders and passing errors are retried.

A call raises `FileNotFoundError` only if the storage is mounted and the name is absent.
"""

from __future__ import annotations

import errno
import ntpath
import posixpath
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from surefoot.runtime import clock, waits
from surefoot.storage import paths, progress, retry
from surefoot.storage.mounts import KnownMounts, MountGuard
from surefoot.storage.system import System

T = TypeVar("T")


class Observer(NamedTuple):
    """Hears of each path that a holder blocks, and of each that a deletion had to leave behind."""

    held: Callable[[str], None] = lambda path: None
    leftover: Callable[[str], None] = lambda path: None


class GuardedCalls:
    """The base of `LocalStore`. It turns a name into a path, and makes each call on that path."""

    def __init__(
        self,
        root: str,
        system: System,
        guard: MountGuard | KnownMounts | None = None,
        observer: Observer | None = None,
    ) -> None:
        self._root = root
        self._system = system
        self._guard = guard or (MountGuard(system, root) if root else KnownMounts(system))
        self._observer = observer or Observer()
        self._flavour = ntpath if system.windows else posixpath
        self._impatient_until = 0.0

    def locate(self, name: str = "") -> str:
        return self.join(self._root, name) if self._root else name

    def join(self, folder: str, name: str) -> str:
        return str(self._flavour.join(folder, *name.split("/"))) if name else folder

    def folder_of(self, name: str) -> str:
        return str(self._flavour.dirname(name))

    def _native(self, name: str) -> str:
        return paths.extended(self.locate(name)) if self._system.windows else self.locate(name)

    def require_mount(self, name: str, *, writing: bool = True) -> None:
        """Raises a passing `OSError` unless the storage that `name` belongs on is mounted."""
        if isinstance(self._guard, KnownMounts):
            self._guard.require(self._system, self.locate(name), writing=writing)
        elif not self._guard.require() and not writing:
            # The look that is being confirmed may have met the bare mount point, so it is repeated.
            raise OSError(errno.ESTALE, "The storage has just been mounted again")

    def _once(self, name: str, call: Callable[[str], T]) -> T:
        """Calls the system, and lets `FileNotFoundError` through only where it is the truth."""
        try:
            return progress.call(lambda: call(self._native(name)))
        except OSError as error:
            if retry.is_absent(error):
                self.require_mount(name, writing=False)
            elif isinstance(error, FileNotFoundError):
                raise OSError(errno.ENOTCONN, error.strerror, error.filename) from error
            raise

    def is_held(self, error: OSError, name: str) -> bool:
        """Whether to blame another process. Windows has one error for that and for permissions."""
        return (
            retry.may_be_held(error)
            and not self.is_read_only(self.folder_of(name))
            and not (self._system.windows and self.is_read_only(name))
        )

    def retrying(self, name: str, call: Callable[[], T], *, patient: bool = True) -> T:
        """Repeats `call` through a passing error, and if `patient`, while `name` has a holder."""
        try:
            return call()
        except OSError as error:
            if self.is_held(error, name):
                self._observer.held(self.locate(name))
                if not patient:
                    raise
            elif not retry.is_passing(error):
                raise
        return retry.briefly(call)

    def _look(self, name: str, call: Callable[[str], T]) -> T | None:
        """None if the name is absent. Raises if there is no telling."""
        try:
            return self.retrying(name, lambda: self._once(name, call))
        except OSError as error:
            if not retry.is_absent(error):
                raise
            return None

    def _change(self, name: str, call: Callable[[str], None], *, patient: bool = True) -> None:
        """A holder or a fault that stays, stays on many files, so it is waited for only once."""

        def guarded() -> None:
            self.require_mount(name)
            self._once(name, call)

        has_waited = clock.monotonic() < self._impatient_until
        try:
            guarded() if has_waited else self.retrying(name, guarded, patient=patient)
        except OSError as error:
            if has_waited and self.is_held(error, name):
                self._observer.held(self.locate(name))
            elif (
                patient and not has_waited and (retry.may_be_held(error) or retry.is_passing(error))
            ):
                self._impatient_until = clock.monotonic() + waits.IMPATIENT
            raise

    def answers(self, name: str) -> bool:
        """Whether the storage answers one call at once."""
        try:
            self._once(name, self._system.stat)
        except OSError as error:
            return not retry.is_passing(error)
        return True

    def is_read_only(self, name: str) -> bool:
        try:
            return retry.briefly(lambda: self._once(name, self._system.is_read_only))
        except OSError as error:
            if not retry.is_absent(error):
                raise
            return False
