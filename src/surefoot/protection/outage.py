"""Repeats a script's own call to a library through an outage."""

from __future__ import annotations

import contextlib
import contextvars
import errno
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from surefoot.errors import SurefootError
from surefoot.protection import destinations, failures, launcher
from surefoot.protection.session import session
from surefoot.runtime.signals import preemptions
from surefoot.storage import outages
from surefoot.storage.explanations import unreadable

T = TypeVar("T")

# This is set while a call is under way that will be repeated whole, so that its parts do not wait.
_is_repeating = contextvars.ContextVar("is_repeating", default=False)


class _NoOutageError(Exception):
    """Carries an error past the waiter, which would take a script's lost connection for one."""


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
            if not (failure := _as_outage(error, whole, writing)):
                raise _NoOutageError(error) from None
        if tries == 1:
            listening.enter_context(preemptions.overhearing(_note_preemption))
            meanwhile()
        raise failure

    try:
        with never_waiting(), contextlib.ExitStack() as listening:
            return waiter.run(attempt, abandonable=False)
    except _NoOutageError as carrier:
        [own] = carrier.args
    try:
        raise own
    finally:
        del own  # Otherwise a cycle would keep the saver's frames, and its files, alive.


def _as_outage(error: Exception, path: str, writing: bool) -> Exception | None:
    """What to raise once the patience is spent, if it was an outage that made the call fail."""
    if isinstance(error, SurefootError) or outages.was_waited_for(error, 0):
        return error if outages.is_outage(error) else None
    fault = failures.fault_behind(error, os.path.dirname(path), writing=writing)
    if not fault and not getattr(error, "errno", None) and not session.disk.answers(path):
        fault = OSError(errno.ENOTCONN, "Its storage does not answer")  # It is a mount of its own.
    if not (fault and outages.is_outage(fault)):
        return None
    if fault is error:
        return error
    told = failures.refusal(path, fault) if writing else unreadable(session.disk, path, fault)
    failure = failures.also(told, error)
    failure.__cause__ = fault
    return failure


def is_worth_waiting(error: OSError, caller: Any) -> bool:
    """Surefoot's own callers, and those inside a hooked save or load, have a waiter already."""
    is_own = str(caller.f_globals.get("__name__")).startswith("surefoot.")
    has_waited = is_own or is_repeating() or outages.was_waited_for(error, launcher.patience())
    return outages.is_outage(error) and not has_waited


def wait_for(path: str) -> None:
    """For work that cannot be repeated. It returns once the storage answers, or else raises."""
    if not is_repeating():
        outlast(path, lambda: session.disk.find(path))


def _note_preemption() -> None:
    session.is_preempted = True
