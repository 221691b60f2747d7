"""One worker's view of the others, and the messages by which they save without collectives.

A message is a file in one of two folders: the leader's calls, and everyone else's receipts. They
are found by listing, since a mount may remember that a name was absent.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from surefoot.catalog import names, sidecars
from surefoot.catalog.names import Message
from surefoot.run.workers import collectives
from surefoot.runtime import clock, threads, waits
from surefoot.runtime.distributed_engines import Group
from surefoot.runtime.wording import cause, printable
from surefoot.state import Captured, capture
from surefoot.state.workers import Worker
from surefoot.storage import Store, outages, processes, progress, retry
from surefoot.storage.local import LocalStore

T = TypeVar("T")

_HEARTBEATS_PER_PATIENCE = 5
_MAX_MESSAGE = 1 << 30

IN_STEP = (
    "Every worker must be running, and save the same steps in the same order. If one can be "
    "minutes late, wait for it by reading stop_requested on all just before saving."
)

# The subjects of messages. A call and its receipts have the number of the attempt instead.
HELLO, HEARTBEAT, VERDICT, WITHDRAWN, LEFT = "hello", "heartbeat", "verdict", "withdrawn", "left"
_LOOK = "look"


class Found(NamedTuple):
    message: Message
    file: str  # in `.surefoot`
    size: int


class Team:
    def __init__(self, group: Group, store: Store, writer: str, members: list[Any]) -> None:
        self.group, self.store, self.writer = group, store, writer
        self.worker = Worker(group.rank, group.size)
        self.patience = waits.WORKER_SILENCE
        self.waiter = outages.Waiter(store.locate(), 0)  # `Run` gives it one with its patience.
        self._seconds_out = 0.0
        self.listened = 0.0  # seconds in `watch`, of which a look that hangs counts only a few
        self.turn = 0  # how many times `save` has been called
        self._hosts = [member["host"] for member in members]
        processes_ = enumerate(member["process"] for member in members)
        self._neighbours = {rank: who for rank, who in processes_ if processes.is_alive(who)}
        folders = (names.CALLS, names.RECEIPTS)
        self.outbox, self.inbox = folders[::-1] if group.rank else folders

    def named(self, ranks: Iterable[int]) -> str:
        return collectives.listed(ranks, self._hosts)

    def ask(self, question: str, answer: Any) -> list[Any]:
        return collectives.exchange(self.group, question, answer)

    def clock(self) -> float:
        """It stands still while this worker's storage is out, when nobody could be heard."""
        return clock.monotonic() - self._seconds_out

    def wait_out(self, work: Callable[[], T]) -> T:
        began = self.clock()
        try:
            return self.waiter.fresh().run(work, abandonable=False)
        finally:
            self._seconds_out = clock.monotonic() - began

    def capture(self, state: Any) -> Captured:
        return capture(state, self.worker, lambda answer: self.ask("save() of a Trainable", answer))

    def send(self, subject: str, value: Any, turn: int | None = None) -> str:
        message = Message(
            self.writer, self.turn if turn is None else turn, self.group.rank, subject
        )
        file = f"{self.outbox}/{names.message_file(message)}"
        # Flushed, since a mount may show other hosts nothing sooner.
        sidecars.write(self.store, file, value, limit=_MAX_MESSAGE)
        return file

    def tell(self, subject: str, value: Any, turn: int | None = None) -> str | None:
        """Like `send`, but tries again and never raises: the others can do without, by waiting."""
        with contextlib.suppress(OSError):
            return retry.again(lambda: self.send(subject, value, turn))
        return None

    def leave(self, error: BaseException) -> None:
        """Spares the others the wait for saves that this worker will never make."""
        self._tell_unless_hung(LEFT, error, self.turn + 1)

    def withdraw(self, error: BaseException) -> None:
        """Spares them the wait for the rest of this save."""
        self._tell_unless_hung(WITHDRAWN, error, self.turn)

    def _tell_unless_hung(self, subject: str, error: BaseException, turn: int) -> None:
        with outages.Waiter(self.store.locate(), 0).watching():
            self.tell(subject, describe(error), turn)

    def look(self, folder: str) -> list[Found]:
        """The messages of every writer. Nothing, if the folder cannot be listed just now."""
        with contextlib.suppress(OSError):
            return self._list(folder)
        return []

    def _list(self, folder: str) -> list[Found]:
        self._refresh(folder)
        return [
            Found(message, f"{folder}/{file}", entry.size)
            for file, entry in self.store.list(names.private(folder)).items()
            if (message := names.parse_message(file))
        ]

    def _refresh(self, folder: str) -> None:
        """sshfs would show each message 20 s late, unless this host makes a file beside it."""
        if isinstance(self.store, LocalStore) and self.store.habits.lists_after_writing:
            # It is named as a message, so that the leader collects one that a kill leaves.
            message = Message(self.writer, self.turn, self.group.rank, _LOOK)
            file = f"{folder}/{names.message_file(message)}"
            with contextlib.suppress(OSError):
                sidecars.write(self.store, file, True, flush=False)
            self.discard([file])

    def _list_through_outages(self) -> list[Found]:
        """Like `messages`, but it raises for an outage that outlasts the patience."""
        try:
            found = self._list(self.inbox)
        except OSError as error:
            if not outages.is_outage(error):
                return []
            found = self.wait_out(lambda: retry.again(lambda: self._list(self.inbox)))
        return [each for each in found if each.message.writer == self.writer]

    def messages(self) -> list[Found]:
        return [found for found in self.look(self.inbox) if found.message.writer == self.writer]

    def read(self, found: Found) -> Any:
        """None if it is not whole yet, or cannot be read just now."""
        with contextlib.suppress(OSError):
            return sidecars.read(self.store, found.file, min(found.size, _MAX_MESSAGE))

    def discard(self, files: Iterable[str | None]) -> None:
        for file in filter(None, files):
            with contextlib.suppress(OSError):  # The leader collects it after the next commit.
                self.store.delete(names.private(file))

    def watch(self, ranks: Collection[int]) -> Iterator[tuple[list[Found], dict[int, str]]]:
        """Yields the messages at each look, with why any of `ranks` will write no more this turn.

        The caller may take workers out of `ranks` meanwhile.
        """
        heard = dict.fromkeys(ranks, self.listened)
        last_look = self.clock()
        seen: set[str] = set()
        for _ in polls():
            progress.proceed()
            # Before the listing, so that a worker's last message is in it.
            near = [rank for rank in ranks if rank in self._neighbours]
            dead = [rank for rank in near if processes.is_alive(self._neighbours[rank]) is False]
            # Storage that kept this worker from looking may have kept the others from writing.
            now = self.clock()
            self.listened += min(now - last_look, self.patience / _HEARTBEATS_PER_PATIENCE)
            last_look, listened = now, self.listened
            try:
                messages = self._list_through_outages()
            except OSError as error:
                yield [], dict.fromkeys(ranks, f"could not be heard ({cause(error)})")
                return
            heard.update((new.message.rank, listened) for new in messages if new.file not in seen)
            seen.update(found.file for found in messages)
            silent = [rank for rank in ranks if listened - heard[rank] > self.patience]
            lost = dict.fromkeys(silent, f"gave no sign for {self.patience:g} s")
            lost.update(dict.fromkeys(dead, "ended"))
            for found in messages:
                _, turn, rank, subject = found.message
                quits = (
                    turn <= self.turn
                    if subject == LEFT
                    else (subject, turn) == (WITHDRAWN, self.turn)
                )
                if quits and rank in ranks and (reason := self.read(found)):
                    lost[rank] = f"gave up ({printable(reason)})"
            yield messages, lost

    @contextlib.contextmanager
    def heartbeats(self) -> Iterator[None]:
        done, work = threading.Event(), progress.current.get() or progress.Progress()

        def heartbeat() -> None:
            last = None
            while not (done.wait(self.patience / _HEARTBEATS_PER_PATIENCE) or work.is_abandoned):
                before, last = last, self.tell(HEARTBEAT, True)
                self.discard([before])
            self.discard([last])

        thread = threads.start(heartbeat, "heartbeat", daemon=True)
        try:
            yield
        finally:
            done.set()
            if thread:
                thread.join()


def polls(seconds: float = math.inf) -> Iterator[None]:
    return retry.attempts(seconds, waits.WORKER_POLLS)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {cause(error)}"[:1000]
