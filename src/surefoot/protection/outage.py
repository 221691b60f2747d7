"""Repeats a script's own call to a library through an outage."""

from __future__ import annotations

import contextlib
import contextvars
import errno
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from surefoot._text import quoted
from surefoot.errors import SurefootError
from surefoot.protection import destinations, failures, launcher
from surefoot.protection.session import session
from surefoot.storage import local, outages, retry
from surefoot.storage.explaining import unreadable

T = TypeVar("T")

_OUTAGE_WORDS = re.compile(
    r"Transport endpoint is not connected|Stale file handle|Input/output error|Host is down"
)
# PyTorch says only this much, whether the disk is full or gone.
_VAGUE_WORDS = re.compile(r"PytorchStream|iostream error|unexpected pos|File .* cannot be opened")

# This is set while a call is under way that will be repeated whole, so that its parts do not wait.
_is_repeating = contextvars.ContextVar("is_repeating", default=False)


class _HiddenOutageError(OSError):
    """An outage that a library has reported as something else."""

    own: Exception


def is_repeating() -> bool:
    return _is_repeating.get()


@contextlib.contextmanager
def never_waiting() -> Iterator[None]:
    token = _is_repeating.set(True)
    try:
        yield
    finally:
        _is_repeating.reset(token)


def outlast(
    path: object,
    work: Callable[[], T],
    *,
    writing: bool = False,
    meanwhile: Callable[[], None] = lambda: None,
) -> T:
    """Calls `work`, which uses `path`, until the storage lets it through or the patience is spent.

    `meanwhile` is called once, when an outage has begun. The script's thread cannot be abandoned,
    so only a hang of Surefoot's own calls, such as the flush, ends with the patience.
    """
    if is_repeating() or not (text := destinations.local_text(path)):
        return work()
    whole, tries = os.path.abspath(text), 0
    waiter = outages.Waiter(whole, launcher.patience(), lambda: session.is_preempted)

    def attempt() -> T:
        nonlocal tries
        tries += 1
        try:
            if not outages.may_hang(whole):
                return work()
            with waiter.watching():
                session.disk.answers(whole)  # A hang that has begun by now is met here.
                return work()
        except Exception as error:
            hidden = _hidden_outage(error, whole, writing, is_first=tries == 1)
            if not (hidden or outages.is_outage(error)):
                raise
            failure = hidden or error
        if tries == 1:
            listening.enter_context(outages.overhearing(_note_preemption))
            meanwhile()
        raise failure

    try:
        with never_waiting(), contextlib.ExitStack() as listening:
            return waiter.run(attempt, abandonable=False)
    except _HiddenOutageError as hidden:
        cause = OSError(hidden.errno, hidden.strerror)
        told = failures.refusal(whole, cause) if writing else unreadable(session.disk, whole, cause)
        raise failures.also(told, hidden.own) from hidden


def is_worth_waiting(error: OSError, caller: Any) -> bool:
    """Surefoot's own callers, and those inside a hooked save or load, have a waiter already."""
    is_own = str(caller.f_globals.get("__name__")).startswith("surefoot.")
    has_waited = is_own or is_repeating() or outages.was_waited_for(error, launcher.patience())
    return outages.is_outage(error) and not has_waited


def wait_for(path: str) -> None:
    """For work that cannot be repeated. It returns once the storage answers, or else raises."""
    if not is_repeating():
        outlast(path, lambda: session.disk.find(path))


def _hidden_outage(
    error: Exception, path: str, writing: bool, *, is_first: bool
) -> _HiddenOutageError | None:
    if isinstance(error, SurefootError) or (isinstance(error, OSError) and error.errno):
        return None
    found: OSError | None = None
    if words := _OUTAGE_WORDS.search(str(error).replace(path, "")):
        found = OSError(errno.EIO, words[0])
    elif not session.disk.answers(path):
        found = OSError(errno.ENOTCONN, f"The storage of {quoted(path)} does not answer")
    elif writing and _VAGUE_WORDS.search(str(error)):
        found = _failure_to_write(os.path.dirname(path))
        if is_first and not found and outages.may_hang(path):  # The outage may be over already.
            found = OSError(errno.EIO, "A write failed")
    if not (found and retry.is_passing(found)):
        return None
    hidden = _HiddenOutageError(found.errno, found.strerror)
    hidden.own, hidden.__cause__ = error, error
    return hidden


def _failure_to_write(folder: str) -> OSError | None:
    disk = session.disk
    probe = disk.join(folder, local.leftover_name())
    try:
        with disk.create(probe) as sink:
            sink.write(b"\0")
    except OSError as error:
        return error
    disk.delete_leftover(probe)
    return None


def _note_preemption() -> None:
    session.is_preempted = True
