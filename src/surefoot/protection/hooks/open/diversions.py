"""Keeps a script from noticing that what it writes is going to a hidden file.

A look at the path, by `stat` or by opening it to read, is sent to the hidden file. Before anything
else is done to the path, the hidden file takes its name, and Python carries on as it always does.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

from surefoot.protection import destinations, importing
from surefoot.protection.hooks.open import continuing, diverted
from surefoot.protection.importing import Replacement
from surefoot.storage import drafts


class Diversion(Protocol):
    path: str
    thread: int  # that opened the file

    def stand_in(self) -> str | None:
        """The file that has what the script would now find at `path`, unless `path` does."""

    def reveal(self, *, in_place: bool = False) -> None:
        """Ends the diversion, if no holder prevents that."""

    def has_descriptor(self, descriptor: int) -> bool: ...

    def is_flushed(self) -> bool:
        """Whether the script has flushed the file, and written nothing since."""

    def disown(self) -> None:
        """This is a forked child, and the file is its parent's to publish."""


# Failed saves that were kept from their new names. A script that tidies up expects to find them.
withheld: set[str] = set()


def add(diversion: Diversion, given: str) -> None:
    _install()
    for name in {_key(given), _key(diversion.path)}:
        diverted.setdefault(name, []).append(diversion)


def remove(diversion: Diversion) -> None:
    for name, found in list(diverted.items()):
        if diversion in found:
            found.remove(diversion)
            if not found:
                diverted.pop(name, None)


def _key(path: str) -> str:
    return path.rpartition("/")[2] if os.sep == "/" else os.path.basename(path).lower()


def _everything() -> list[Diversion]:
    return list({id(each): each for found in list(diverted.values()) for each in found}.values())


def _real(path: str) -> str:
    """`realpath` calls `lstat`, which is hooked, and would come back here."""
    _resolving.now = True
    try:
        return os.path.normcase(os.path.realpath(path))
    finally:
        _resolving.now = False


_resolving = threading.local()


def _text(path: object) -> str:
    return os.fsdecode(path) if isinstance(path, (str, bytes, os.PathLike)) else ""


def find(path: object) -> Diversion | None:
    text = _text(path)
    if (found := diverted.get(_key(text))) and not getattr(_resolving, "now", False):
        with contextlib.suppress(OSError, ValueError):
            wanted = _real(text)
            return next((each for each in found[::-1] if _real(each.path) == wanted), None)
    return None


class _Look(Replacement):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if continuing.beginnings and args and (text := _text(args[0])):
            is_own = getattr(_resolving, "now", False)
            if not (is_own or sys._getframe(1).f_globals.get("__name__") in _STORE):
                continuing.forget(text)
        if diverted and args and kwargs.get("dir_fd") is None and (diversion := find(args[0])):
            # The store has to see what is really there, and a link is still a link.
            is_store = sys._getframe(1).f_globals.get("__name__") in _STORE
            follows = self.__name__ != "lstat" and kwargs.get("follow_symlinks", True)
            is_link = not follows and _key(_text(args[0])) != _key(diversion.path)
            if not (is_store or is_link) and (stand_in := diversion.stand_in()):
                with contextlib.suppress(FileNotFoundError):  # It has just been published.
                    return self.__wrapped__(stand_in, *args[1:], **kwargs)
        return self.__wrapped__(*args, **kwargs)


_STORE = ("surefoot.storage.system", "surefoot.storage.drafts")


class _Exit(Replacement):
    def __call__(self, status: int) -> Any:
        _reveal(lambda each: _is_this_threads(each) and each.is_flushed())
        return self.__wrapped__(status)


def _reveal(wanted: Callable[[Diversion], bool], *, in_place: bool = False) -> None:
    for diversion in _everything():
        with contextlib.suppress(OSError, ValueError):
            if wanted(diversion):
                diversion.reveal(in_place=in_place)


def _is_this_threads(diversion: Diversion) -> bool:
    """A save in the background is not given up for what the training loop does meanwhile."""
    return diversion.thread == threading.get_ident()


def reveal_this_threads() -> None:
    _reveal(_is_this_threads)


def _on_file(path: object, *_: object) -> None:
    if diversion := find(path):
        diversion.reveal()


def _on_remove(path: object, *_: object) -> None:
    continuing.forget(_text(path))
    if withheld and (whole := destinations.absolute(_text(path))) in withheld:
        withheld.discard(whole)
        os.close(drafts.create(whole))
    _on_file(path)


def _on_move(source: object, target: object, *_: object) -> None:
    """Either may be a folder above the file."""
    for path in filter(None, map(_text, (source, target))):
        top = os.path.join(_real(path), "")
        _reveal(lambda each: os.path.join(_real(each.path), "").startswith(top))  # noqa: B023


def _on_listing(folder: object, *_: object) -> None:
    if text := "." if folder is None else _text(folder):
        listed = _real(text)
        _reveal(lambda each: _is_this_threads(each) and _real(os.path.dirname(each.path)) == listed)


def _on_command(*command: object) -> None:
    words = str(command[:2]).lower()
    _reveal(lambda each: _is_this_threads(each) and (_key(each.path).lower() in words))


def _on_descriptor(descriptor: Any, *_: object) -> None:
    """A lock or a mapping is shared with other processes only if it is on the real file."""
    number = descriptor if isinstance(descriptor, int) else descriptor.fileno()
    _reveal(lambda each: each.has_descriptor(number), in_place=True)


_EVENTS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("open", "os.chmod", "os.chown", "os.truncate", "os.utime"), _on_file),
    **dict.fromkeys(("os.getxattr", "os.listxattr", "os.setxattr", "os.mkdir"), _on_file),
    **dict.fromkeys(("os.rename", "os.link", "shutil.rmtree", "shutil.move"), _on_move),
    **dict.fromkeys(("os.listdir", "os.scandir"), _on_listing),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn"), _on_command),
    **dict.fromkeys(("fcntl.flock", "fcntl.lockf", "msvcrt.locking"), _on_descriptor),
    "mmap.__new__": _on_descriptor,
    "os.remove": _on_remove,
    "os.exec": lambda *_: reveal_this_threads(),
}


def _audit(event: str, args: tuple[Any, ...]) -> None:
    """Python calls this before each such call, under whatever name the script has for it."""
    if event in _EVENTS and (diverted or withheld):
        with contextlib.suppress(OSError, ValueError):
            caller = str(sys._getframe(1).f_globals.get("__name__"))
            if caller.endswith(".hooks.listing") or not caller.startswith("surefoot."):
                _EVENTS[event](*args)


def _after_fork_in_child() -> None:
    for diversion in _everything():
        diversion.disown()
    diverted.clear()
    for path in list(continuing.beginnings):
        continuing.forget(path)


@functools.cache
def _install() -> None:
    sys.addaudithook(_audit)
    looks = [(os, "stat"), (os, "lstat"), (os, "access"), (os.path, "exists"), (os.path, "isfile")]
    for module, name in looks:
        # The last two call `os.stat`, except on Windows from Python 3.12.
        if isinstance(original := getattr(module, name), type(len)):
            look = _Look(original, module.__name__)
            look.__name__ = look.__qualname__ = name
    _Exit(os._exit, "os")
    importing.replace_copies()
    if sys.platform != "win32":
        os.register_at_fork(before=reveal_this_threads, after_in_child=_after_fork_in_child)
