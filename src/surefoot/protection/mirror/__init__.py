"""Keeps a copy of an unchanged script's folder in a second folder or a bucket.

The copying is done by a process of its own, `service`. It can finish after the script is killed,
and leaves the script free to fork, which a process that has used a bucket is not.

The mirror holds a generation: the folder as it was at one instant. `instants` chooses that instant,
`plans` decides what changes, `remote` has the steps in the mirror, and `records` what is stored.
"""

import contextlib
import json
import math
import os
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from surefoot import errors
from surefoot.errors import PathError, SaveError
from surefoot.protection import launcher
from surefoot.runtime import clock, exit_status, threads, waits
from surefoot.runtime.logging import log
from surefoot.runtime.wording import quoted
from surefoot.storage import paths, processes

_VARIABLE = launcher.MIRRORS
_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(errors.__file__)))
# The working directory is taken off the path, since a script's `random.py` may lie there.
_SERVICE = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
    "from surefoot.protection.mirror import service; service.main()"
)


class _Service:
    def __init__(self, local: str, remote: str) -> None:
        """Returns once the local folder is up to date, and raises if it cannot be made so."""
        self.remote, self.owner = remote, os.getpid()
        self.signalled: dict[int, float] = {}
        self._answer: dict[str, Any] = {}
        self._answered = threads.Latch()
        self._process = subprocess.Popen(
            [sys.executable, "-c", _SERVICE, _ROOT],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={k: v for k, v in os.environ.items() if k != launcher.VARIABLE},
        )
        try:
            owner = processes.identity()
            self.tell(local=local, remote=remote, owner=owner, patience=launcher.patience())
            if not (answer := self._next_answer()).get("started"):
                kind = getattr(errors, answer.get("error", ""), PathError)
                reason = answer.get("reason", f"The copying to {quoted(remote)} could not begin.")
                raise kind(reason, path=answer.get("path"), remedy=answer.get("remedy", ""))
        except BaseException:
            self._process.kill()
            self._close()
            raise
        threading.Thread(target=self._listen, name="surefoot-mirror", daemon=True).start()

    def tell(self, **order: object) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(json.dumps(order).encode() + b"\n")

    def _next_answer(self) -> dict[str, Any]:
        assert self._process.stdout
        for line in self._process.stdout:
            try:
                message = dict(json.loads(line))
            except (ValueError, TypeError):
                continue  # The environment's own start-up code may print.
            if "signal" in message:
                self.signalled[message["signal"]] = clock.monotonic()
            elif "log" in message:
                log.log(message["level"], "%s", message["log"])
            else:
                return message
        return {}

    def _listen(self) -> None:
        self._answer = self._next_answer()
        if not self._answer:
            where = quoted(self.remote)
            log.error("surefoot: the copying has stopped, so the mirror %s may be BEHIND.", where)
        self._answered.set()

    def _close(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(waits.MIRROR_EXIT)
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            pipe.close()

    def wait(self) -> bool:
        """Whether the mirror is up to date."""
        try:
            self._answered.wait()
        except KeyboardInterrupt:
            self._process.kill()
            self._answered.wait(waits.MIRROR_EXIT)
            return False
        self._close()
        return self._answer.get("is_behind") is False


_services: list[_Service] = []


def start(mirrors: Iterable[tuple[object, object]]) -> None:
    """Brings each local folder up to date, and has it copied until `finish`."""
    for local, remote in [(_folder(local), _place(remote)) for local, remote in mirrors]:
        running = _running()
        if local in running and running[local][0] == remote:
            if not _catch_up(remote):
                continue
            del running[local]
        if local in running:
            reason = f"{quoted(local)} is mirrored to {quoted(running[local][0])} already."
            raise PathError(reason, path=local, remedy="Give a folder one mirror.")
        if any(remote == other for other, _ in running.values()):
            reason = f"{quoted(remote)} is the mirror of another folder already."
            raise PathError(reason, path=remote, remedy="Give each folder a mirror of its own.")
        _services.append(_Service(local, remote))
        os.environ[_VARIABLE] = json.dumps({**running, local: [remote, processes.identity()]})


def _catch_up(remote: str) -> bool:
    """Ends this process's copying to that mirror. False if another process does the copying."""
    for service in _services:
        if service.remote == remote and service.owner == os.getpid():
            service.tell(patience=launcher.patience())
            _services.remove(service)
            os.environ[_VARIABLE] = json.dumps(
                {k: v for k, v in _running().items() if v[0] != remote}
            )
            if not service.wait():
                reason = f"The mirror {quoted(remote)} is behind, and the copying has stopped."
                raise SaveError(reason, path=remote, remedy="Mend it, and call `protect` again.")
            return True
    return False


def was_signalled(number: int, since: float) -> bool:
    """Whether the copying had that signal too, which shows that the whole job was sent it."""
    return any(service.signalled.get(number, -math.inf) >= since for service in _services)


def protect(mirrors: object) -> None:
    if not isinstance(mirrors, Mapping):
        raise TypeError(f"mirror must be a dict such as {{'out': 's3://b/out'}}, not {mirrors!r}.")
    start(mirrors.items())
    exit_status.at_child_exit(at_exit, priority=-1)


def _running() -> dict[str, Any]:
    try:
        found = json.loads(os.environ[_VARIABLE]).items()
        return {local: [remote, who] for local, (remote, who) in found if processes.is_alive(who)}
    except (LookupError, ValueError, TypeError, AttributeError):
        return {}


def _folder(path: object) -> str:
    if url := paths.bucket_url(path, writing=True):
        reason = f"Cannot mirror {quoted(url)}: it is not a folder on this machine."
        raise PathError(
            reason, path=str(url), remedy="Name the script's folder first, then its mirror."
        )
    return _place(path)


def _place(path: object) -> str:
    url = paths.bucket_url(path, writing=True)
    return str(url) if url else paths.resolve(path, windows=os.name == "nt", writing=True)


def preempt() -> None:
    """The job is about to be killed, so an outage is no longer waited out at its end."""
    for service in _services:
        service.tell(preempted=True)


def finish() -> bool:
    """Waits for the last copies. Returns whether every mirror is up to date."""
    own = [service for service in _services if service.owner == os.getpid()]
    for service in own:
        service.tell(patience=launcher.patience())
    outcomes = [service.wait() for service in own]
    _services.clear()
    return all(outcomes)


def at_exit() -> None:
    if not finish():
        exit_status.owe(__name__)
