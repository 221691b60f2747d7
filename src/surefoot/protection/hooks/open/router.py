"""Decides what becomes of an `open` that may matter. None leaves it to Python, errors and all."""

from __future__ import annotations

import builtins
import os
import re
import stat
import sys
from collections.abc import Callable
from typing import Any

from surefoot.protection import destinations, disposal, sets
from surefoot.protection.hooks import listing
from surefoot.protection.hooks.open import diversions, diverted, leftovers, logs, publish, rewrites
from surefoot.protection.session import session
from surefoot.protection.stage import recovery, transaction
from surefoot.storage import drafts, file_kinds, private_names, retry

_OPTIONS = ("buffering", "encoding", "errors", "newline", "closefd", "opener")
_TEXT_OPTIONS = _OPTIONS[1:4]
_READING = {"r", "rb", "br", "rt", "tr"}
_REWRITING = {"wb", "bw", "w+b", "wb+", "bw+", "+wb", "+bw", "b+w"}
_APPENDING = {"a", "at", "ab", "a+", "a+t", "at+", "a+b", "ab+"}
_WINDOWS = sys.platform == "win32"
_LONGEST_WINDOWS_PATH = 256
_FORBIDDEN = re.compile(r'[<>:"|?*\x00-\x1f]')  # on Windows, after the drive

_on_their_mounts: dict[str, object] = {}  # what each folder was when its mount was last checked


def route(
    plain: Callable[..., Any],
    file: str | bytes,
    name: str,
    is_checkpoint: bool,
    mode: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    # Python 3.9's `Path.open` passes an opener that does just what `open` would.
    if getattr(kwargs.get("opener"), "__qualname__", "") == "Path._opener":
        kwargs = {**kwargs, "opener": None}
    if _WINDOWS and is_checkpoint and _FORBIDDEN.search(name.removeprefix("\\\\?\\"), 2):
        return _under_legal_name(plain, file, mode, args, kwargs)
    if sys.is_finalizing():
        return None
    is_log = _WINDOWS and mode in _APPENDING
    is_worth_a_look = (is_checkpoint or is_log) and leftovers.visit(name)
    diversion = diversions.find(name) if diverted else None
    may_differ = is_checkpoint and (
        mode not in _READING
        or session.backlog.jobs
        or (is_worth_a_look and leftovers.may_be_aside(name))
    )
    if not (diversion or is_log or may_differ):
        return None
    options = _options(mode, args, kwargs)
    try:
        if options is not None and mode in _READING:
            return _read(plain, file, name, mode, options, diversion)
        if diversion and not is_log:
            diversion.reveal()
        if publish.withheld and ("a" in mode or "r" in mode):
            publish.resume(os.path.realpath(name))
        if options is not None and is_log:
            return _append(plain, file, name, mode, options, diversion)
        if options is not None and is_checkpoint and mode in _REWRITING:
            return _rewrite(file, name, mode, options.get("buffering", -1))
        if transaction.waiting():
            session.backlog.retry()
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and is_checkpoint and retry.is_passing(error):
            raise  # On a bare mount point Python would succeed.
        # Python's own `open` meets the same obstacle, and says so in its own words.
    return None


def _under_legal_name(
    plain: Callable[..., Any], file: Any, mode: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Python has the first try, since Windows takes `a:b.pt` for a hidden stream of `a`."""
    try:
        return plain(file, mode, *args, **kwargs)
    except OSError:
        legal = (destinations.checked if mode in _REWRITING else destinations.respelt)(file)
        if legal is file or (mode not in _REWRITING and not os.path.exists(legal)):
            raise
    return builtins.open(legal, mode, *args, **kwargs)


def _options(mode: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """None if there is an opener, or anything that Python would refuse or warn of."""
    options = dict(zip(_OPTIONS, args), **kwargs)
    if len(options) != len(args) + len(kwargs) or not options.keys() <= {*_OPTIONS}:
        return None
    buffering, is_binary = options.get("buffering", -1), "b" in mode
    is_usual = (
        options.pop("closefd", True)
        and options.pop("opener", None) is None
        and type(buffering) is int
        and buffering != int(is_binary)
        and not (is_binary and any(options.get(each) is not None for each in _TEXT_OPTIONS))
    )
    return options if is_usual else None


def _read(
    plain: Callable[..., Any],
    file: str | bytes,
    name: str,
    mode: str,
    options: dict[str, Any],
    diversion: diversions.Diversion | None,
) -> Any:
    def opened(source: str) -> Any:
        return plain(
            file, mode, **options, opener=lambda *_: drafts.open_shared(source, os.O_RDONLY)
        )

    path = destinations.absolute(name)
    if diversion or transaction.waiting():
        with session.backlog.lock:
            source = diversion.stand_in() if diversion else recovery.staged_version(path, pin=False)
            if source:
                return opened(source)
    earlier = recovery.earlier_version(path)
    return opened(earlier) if earlier else None


def _append(
    plain: Callable[..., Any],
    file: str | bytes,
    name: str,
    mode: str,
    options: dict[str, Any],
    diversion: diversions.Diversion | None,
) -> Any:
    try:
        if diversion:
            diversion.reveal()
        return plain(file, mode, **options)
    except PermissionError:
        path = os.path.realpath(name)
        with session.backlog.lock:
            log = diversions.find(path) or (drafts.is_held(path) and logs.divert(path))
    if not isinstance(log, logs.HeldLog):
        return None
    return log.open(file, mode, options.pop("buffering", -1), options)


def _rewrite(file: str | bytes, name: str, mode: str, buffering: int) -> Any:
    path = destinations.absolute(name)
    if (private_names.PRIVATE in path and transaction.is_staged(path)) or sets.is_inside(path):
        return None  # A saver that is itself protected has opened it.
    if _WINDOWS and len(path) >= _LONGEST_WINDOWS_PATH and not os.path.lexists(name):
        # Windows calls a name that is too long absent, so only making the file shows the error.
        os.close(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
        disposal.delete_own(path)
    if (old := drafts.status(name)) and stat.S_ISLNK(old.st_mode):
        old = drafts.status(path := os.path.realpath(path))
    if old and not _may_replace(path, old):
        return None
    _require_mount(os.path.dirname(path))
    listing.leave_seal(path)
    leftovers.settle(path)
    return rewrites.Rewrite(path, old).open(file, mode, buffering)


def _require_mount(folder: str) -> None:
    """A mount that drops leaves another folder under the name, with another device and inode."""
    before = _folder_id(folder)
    if not before or before != _on_their_mounts.get(folder):
        session.disk.require_mount(folder)
        if before == _folder_id(folder):
            _on_their_mounts[folder] = before


def _folder_id(folder: str) -> object:
    found = drafts.status(os.path.join(folder, "."))  # The dot follows a link.
    return found and (found.st_dev, found.st_ino)


def _may_replace(path: str, old: os.stat_result) -> bool:
    """A rename would get past a file that is read-only. Some mounts refuse a trial `open`."""
    if not stat.S_ISREG(old.st_mode) or file_kinds.is_placeholder(path):
        return False
    return bool(os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids))
