"""Keeps a script from noticing that what it writes is going to a hidden file.

Before the script does anything else with the path, the hidden file takes its name, and Python
carries on as it always does. Where a holder forbids that, a look is sent to the hidden file.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from surefoot.protection import destinations, import_hook
from surefoot.protection.hooks import listing
from surefoot.protection.hooks.open import diverted
from surefoot.protection.import_hook import Replacement


class Diversion(Protocol):
    paths: set[str]  # the file's own, and that of the link by which it was opened
    thread: int  # that opened the file

    def stand_in(self) -> str | None:
        """The script looks at the file. This has what it should find, unless the path does."""

    def reveal(self, *, in_place: bool = False) -> None:
        """Ends the diversion, or raises if a holder prevents that."""

    def has_descriptor(self, descriptor: int) -> bool: ...


def add(diversion: Diversion) -> None:
    _install()
    for name in set(map(_key, diversion.paths)):
        diverted.setdefault(name, []).append(diversion)


def remove(diversion: Diversion) -> None:
    for name in set(map(_key, diversion.paths)):
        if diversion in (found := diverted.get(name, [])):
            found.remove(diversion)
            if not found:
                diverted.pop(name, None)


def _key(path: str) -> str:
    return path.rpartition("/")[2] if os.sep == "/" else os.path.basename(path).lower()


def _text(path: object) -> str:
    return os.fsdecode(path) if isinstance(path, (str, bytes, os.PathLike)) else ""


def _identities(diversion: Diversion) -> list[str]:
    return [destinations.identity(path) for path in diversion.paths]


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    """The hooks hear of Surefoot's own calls too, which show nothing about the script."""
    before, _own.now = _own.now, True
    try:
        yield
    finally:
        _own.now = before


class _Own(threading.local):
    now = False


_own = _Own()


def find(path: object) -> Diversion | None:
    found = diverted.get(_key(text := _text(path)))
    if found and not _own.now:
        with contextlib.suppress(OSError, ValueError):
            wanted = destinations.identity(text)
            return next((each for each in found[::-1] if wanted in _identities(each)), None)
    return None


class _Look(Replacement):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_by_name = diverted and args and kwargs.get("dir_fd") is None
        if is_by_name and (diversion := find(args[0])) and (stand_in := diversion.stand_in()):
            with contextlib.suppress(FileNotFoundError):  # It has just been published.
                return self.__wrapped__(stand_in, *args[1:], **kwargs)
        return self.__wrapped__(*args, **kwargs)


def _reveal(wanted: Callable[[Diversion], bool], *, in_place: bool = False) -> None:
    for diversion in [each for found in list(diverted.values()) for each in found]:
        with contextlib.suppress(OSError, ValueError):
            if wanted(diversion):
                diversion.reveal(in_place=in_place)


def _is_this_threads(diversion: Diversion) -> bool:
    """A save in the background is not given up for what the training loop does meanwhile."""
    return diversion.thread == threading.get_ident()


def reveal_this_threads(*_: object) -> None:
    _reveal(_is_this_threads)


def _on_file(path: object, *_: object) -> None:
    if diversion := find(path):
        diversion.reveal()


def _on_truncate(file: object, *_: object) -> None:
    _reveal(lambda each: each.has_descriptor(file)) if isinstance(file, int) else _on_file(file)


def _on_move(source: object, target: object, *_: object) -> None:
    """Either may be a folder above the file."""
    for path in filter(None, map(_text, (source, target))):
        top = os.path.join(destinations.identity(os.path.abspath(path)), "")
        _reveal(lambda each: any((p + os.sep).startswith(top) for p in _identities(each)))  # noqa: B023


def _on_listing(folder: object) -> None:
    def is_listed(each: Diversion) -> bool:
        listed = os.path.normcase(os.path.realpath(text))
        return _is_this_threads(each) and listed in map(os.path.dirname, _identities(each))

    if diverted and (text := "." if folder is None else _text(folder)):
        _reveal(is_listed)


def _on_descriptor(descriptor: Any, *_: object) -> None:
    """A lock or a mapping is shared with other processes only if it is on the real file."""
    number = descriptor if isinstance(descriptor, int) else descriptor.fileno()
    _reveal(lambda each: each.has_descriptor(number), in_place=True)


_PROCESSES = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec", "_winapi.CreateProcess")
_EVENTS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("open", "os.chmod", "os.chown", "os.utime", "os.remove"), _on_file),
    **dict.fromkeys(("os.getxattr", "os.listxattr", "os.setxattr", "os.mkdir"), _on_file),
    **dict.fromkeys(("os.rename", "os.link", "shutil.rmtree", "shutil.move"), _on_move),
    **dict.fromkeys(_PROCESSES, reveal_this_threads),
    **dict.fromkeys(("fcntl.flock", "fcntl.lockf", "msvcrt.locking"), _on_descriptor),
    "mmap.__new__": _on_descriptor,
    "os.truncate": _on_truncate,
}


def _audit(event: str, args: tuple[Any, ...]) -> None:
    """Python calls this before each such call, under whatever name the script has for it."""
    if diverted and event in _EVENTS and not _own.now:
        with contextlib.suppress(OSError, ValueError):
            _EVENTS[event](*args)


@functools.cache
def _install() -> None:
    sys.addaudithook(_audit)
    listing.watchers.append(_on_listing)
    looks = [(os, "stat"), (os, "lstat"), (os, "access"), (os.path, "exists"), (os.path, "isfile")]
    for module, name in looks:
        # The last two call `os.stat`, except on Windows from Python 3.12.
        if isinstance(original := getattr(module, name), type(len)):
            look = _Look(original, module.__name__)
            look.__name__ = look.__qualname__ = name
            setattr(module, name, look)
    import_hook.replace_copies()
    if sys.platform != "win32":
        os.register_at_fork(before=reveal_this_threads, after_in_child=diverted.clear)
