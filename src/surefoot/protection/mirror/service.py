"""The process that does a mirror's copying.

It reads its orders from standard input and answers on standard output, a line of JSON each.
"""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import math
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from surefoot.errors import PathError, SurefootError
from surefoot.protection.mirror import restore
from surefoot.protection.mirror.folder import Folder
from surefoot.protection.mirror.records import INCOMING
from surefoot.protection.mirror.remote import OvertakenError, Remote
from surefoot.protection.mirror.uploader import Copier
from surefoot.runtime import clock, threads, waits
from surefoot.runtime.logging import log
from surefoot.runtime.signals import preemptions
from surefoot.runtime.wording import byte_size, cause, counted, quoted, remedy, some
from surefoot.storage import local, open_store, outages, processes, retry

T = TypeVar("T")

_RESTING = 10  # times as long as a look took, so that a folder of many files costs little
_SIGNALS = ("SIGTERM", "SIGUSR1", "SIGBREAK", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR2")

_saying = threading.Lock()


def _say(**message: object) -> None:
    with _saying:
        try:
            print(json.dumps(message), flush=True)
        except OSError:  # The script was killed, and the copying goes on without it.
            if "log" in message:
                with contextlib.suppress(OSError, ValueError):
                    print(message["log"], file=sys.stderr, flush=True)


class _Relay(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage().removeprefix("surefoot: ")
        _say(log=f"surefoot: {text}", level=record.levelno)


class _Service:
    def __init__(self, orders: dict[str, Any]) -> None:
        self._local, self._remote = orders["local"], orders["remote"]
        self._owner, self._patience = orders["owner"], orders["patience"]
        self._is_preempted = self._is_started = False
        self._ended = threads.Latch()
        self._round_began = clock.monotonic()
        self._waiter = outages.Waiter(self._remote, self._patience, self._must_hurry)

    def _must_hurry(self) -> bool:
        """Until the script has ended, it may yet save, and the storage may yet come back."""
        return self._is_preempted and self._ended.is_set

    def listen(self) -> None:
        """Signals that are meant for the whole job must leave time to copy its last save."""
        for name in _SIGNALS:
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), self._on_signal)
        threads.start(self._read_orders, "orders", daemon=True)
        threads.start(self._watch_owner, "owner", daemon=True)

    def _on_signal(self, number: int, _: object) -> None:
        self._is_preempted |= number in preemptions.PREEMPTIONS
        threads.start(lambda: _say(signal=number), "signal", daemon=True)

    def _read_orders(self) -> None:
        for order in map(json.loads, sys.stdin):
            self._is_preempted |= bool(order.get("preempted"))
            if "patience" in order:  # The script has ended.
                self._patience = order["patience"]
                self._end()
        self._end()

    def _watch_owner(self) -> None:
        """A forked child of a killed script may keep the pipe open."""
        while not self._ended.wait(waits.MIRROR_OWNER_POLL):
            if processes.is_alive(self._owner) is False:
                self._end()

    def _end(self) -> None:
        if not self._is_started:
            os._exit(1)
        if not self._ended.is_set:
            self._ended.set()
            waited = clock.monotonic() - self._round_began if self._waiter.trouble else 0
            self._waiter.patience = waited + self._patience

    def _in_turn(self, folder: Folder, work: Callable[[], T]) -> T:
        def attempt() -> T:
            with folder.turn():
                return retry.again(work, OvertakenError)

        self._round_began = clock.monotonic()
        try:
            return self._waiter.run(attempt)
        except OvertakenError:
            reason = f"Another run is writing to the mirror {quoted(self._remote)}."
            remedy = "Give each run, and each machine of a run, a mirror of its own."
            raise PathError(reason, path=self._remote, remedy=remedy) from None

    def _open(self) -> tuple[Folder, Remote]:
        here, there = (open_store(path, writing=True) for path in (self._local, self._remote))
        assert isinstance(here, local.LocalStore)
        one, other = here.identity(), there.identity()
        if one.startswith(other) or other.startswith(one):
            both = f"{quoted(self._local)} to {quoted(self._remote)}"
            reason = f"Cannot mirror {both}: one holds the other."
            raise PathError(reason, path=self._remote, remedy="Choose a folder on other storage.")
        if (found := here.find("")) and not found.is_folder:
            reason = f"Cannot mirror {quoted(self._local)}: it is a file."
            raise PathError(reason, path=self._local, remedy="Name the folder that it is in.")
        return Folder(here), Remote(there)

    def run(self) -> None:
        try:
            folder, mirror = self._waiter.run(self._open)
            self._in_turn(folder, lambda: restore.restore(folder, mirror))
            copier = Copier(folder, mirror, self._owner["pid"])
        except (OSError, SurefootError) as error:
            return self._refuse(error)
        self._waiter.patience, self._is_started = math.inf, True
        _say(started=True)
        problem = self._follow(folder, copier)
        where = quoted(copier.mirror.store.locate())
        if behind := copier.behind():
            log.error(
                "the mirror %s is BEHIND: it lacks the last version of %s. %s Everything is in %s, "
                "and is copied when the same command is next run on this machine.",
                *(where, some(behind), problem or copier.problem, quoted(self._local)),
            )
        elif copier.files:
            files, size = counted(copier.files, "file"), byte_size(copier.bytes)
            log.warning("copied %s (%s) to the mirror %s, which is up to date.", files, size, where)
        _say(is_behind=bool(behind))

    def _refuse(self, error: Exception) -> None:
        if not isinstance(error, SurefootError) or outages.is_outage(error):
            remedy = "It may hold later work, so the script was not started."
            if outages.is_outage(error):
                remedy += " To go on from what is on this machine, run without the mirror."
            error = PathError(self._explained(error), path=self._remote, remedy=remedy)
        _say(error=type(error).__name__, reason=error.reason, path=error.path, remedy=error.remedy)

    def _follow(self, folder: Folder, copier: Copier) -> str | None:
        """Copies until the script has ended, and once more. Returns what stopped the last copy."""
        while True:
            is_last, began = self._ended.is_set, clock.process_seconds()
            try:
                self._in_turn(folder, functools.partial(copier.copy, is_last=is_last))
                pause = (
                    waits.MIRROR_INSTANT_POLL if copier.instants.is_waiting else waits.MIRROR_LOOK
                )
            except (OSError, SurefootError) as error:
                if is_last or (self._ended.is_set and outages.is_outage(error)):
                    with contextlib.suppress(OSError, SurefootError):
                        copier.instants.look(is_last=True)
                    return self._explained(error)
                copier.warn(f"Could not copy to the mirror. {self._explained(error)}")
                pause = waits.MIRROR_RETRY
            if is_last:
                return None
            rest = min(_RESTING * (clock.process_seconds() - began), waits.MIRROR_LONGEST_REST)
            self._ended.wait(max(pause, rest))

    def _explained(self, error: BaseException) -> str:
        if isinstance(error, SurefootError):
            return str(error)
        path = getattr(error, "filename", None)
        path = path if isinstance(path, str) and INCOMING not in path else self._remote
        advice = remedy(error, "Check its space, its permissions and its connection.")
        return f"Cannot use {quoted(path)}: {cause(error)}. {advice}"


def main() -> None:
    log.logger.addHandler(_Relay())
    if sys.platform != "win32":  # A generation's files are open while it is copied.
        import resource

        with contextlib.suppress(ValueError, OSError):
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    service = _Service(json.loads(sys.stdin.readline()))
    service.listen()
    service.run()
    os._exit(0)  # A thread may hang on the storage.
