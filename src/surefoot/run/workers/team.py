"""One worker's view of the others, and the letters by which they save without collectives.

A letter is a note in one of two folders: the leader's calls, and everyone else's receipts. They are
found by listing, since a mount may remember that a name was absent.
"""

import contextlib
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from surefoot import _threads
from surefoot._text import cause, printable
from surefoot.run import names, notes
from surefoot.run.names import Letter
from surefoot.run.workers import talking
from surefoot.run.workers.engines import Group
from surefoot.state import Captured, capture
from surefoot.state.workers import Worker
from surefoot.storage import Store, processes

# How long a worker may be silent. One that is saving shows a pulse, however long that takes.
PATIENCE_SECONDS = 300.0
_PULSES_PER_PATIENCE = 5
_MAX_LETTER = 1 << 30

IN_STEP = (
    "Every worker must be running, and save the same steps in the same order. If one can be "
    "minutes late, wait for it by reading stop_requested on all just before saving."
)

# The subjects of letters. A call and its receipts have the number of the attempt instead.
HELLO, PULSE, VERDICT, WITHDRAWN, LEFT = "hello", "pulse", "verdict", "withdrawn", "left"


class Found(NamedTuple):
    letter: Letter
    file: str  # in `.surefoot`
    size: int


class Team:
    def __init__(self, group: Group, store: Store, writer: str, members: list[Any]) -> None:
        self.group, self.store, self.writer = group, store, writer
        self.worker = Worker(group.rank, group.size)
        self.patience = PATIENCE_SECONDS
        self.turn = 0  # how many times `save` has been called
        self._hosts = [member["host"] for member in members]
        processes_ = enumerate(member["process"] for member in members)
        self._neighbours = {rank: who for rank, who in processes_ if processes.is_alive(who)}
        folders = (names.CALLS, names.RECEIPTS)
        self.outbox, self.inbox = folders[::-1] if group.rank else folders

    def named(self, ranks: Iterable[int]) -> str:
        return talking.listed(ranks, self._hosts)

    def any(self, question: str, answer: bool) -> bool:
        return any(talking.exchange(self.group, question, answer))

    def capture(self, state: Any) -> Captured:
        # Twice, since replicas often start alike.
        return capture(state, self.worker, sample=self.turn <= 2)

    def send(self, subject: str, value: Any, turn: int | None = None) -> str:
        letter = Letter(self.writer, self.turn if turn is None else turn, self.group.rank, subject)
        file = f"{self.outbox}/{names.letter_file(letter)}"
        # Flushed, since a mount may show other hosts nothing sooner.
        notes.write(self.store, file, value, limit=_MAX_LETTER)
        return file

    def tell(self, subject: str, value: Any, turn: int | None = None) -> str | None:
        """Like `send`, but tries again and never raises: the others can do without, by waiting."""
        for pause in (0.05, 0.2, 0):
            with contextlib.suppress(OSError):
                return self.send(subject, value, turn)
            time.sleep(pause)
        return None

    def leave(self, error: BaseException) -> None:
        """Spares the others the wait for saves that this worker will never make."""
        self.tell(LEFT, describe(error), self.turn + 1)

    def look(self, folder: str) -> list[Found]:
        """The letters of every writer. Nothing, if the folder cannot be listed just now."""
        with contextlib.suppress(OSError):
            return [
                Found(letter, f"{folder}/{file}", entry.size)
                for file, entry in self.store.list(names.private(folder)).items()
                if (letter := names.parse_letter(file))
            ]
        return []

    def mail(self) -> list[Found]:
        return [found for found in self.look(self.inbox) if found.letter.writer == self.writer]

    def read(self, found: Found) -> Any:
        """None if it is not whole yet, or cannot be read just now."""
        with contextlib.suppress(OSError):
            return notes.read(self.store, found.file, min(found.size, _MAX_LETTER))

    def discard(self, files: Iterable[str | None]) -> None:
        for file in filter(None, files):
            with contextlib.suppress(OSError):  # The leader sweeps up after the next commit.
                self.store.delete(names.private(file))

    def watch(self, ranks: Collection[int]) -> Iterator[tuple[list[Found], dict[int, str]]]:
        """Yields the mail again and again, with why any of `ranks` will write no more this turn.

        The caller may take workers out of `ranks` meanwhile.
        """
        heard = dict.fromkeys(ranks, time.monotonic())
        seen: set[str] = set()
        for _ in pauses():
            # Before the listing, so that a worker's last letter is in it.
            near = [rank for rank in ranks if rank in self._neighbours]
            dead = [rank for rank in near if processes.is_alive(self._neighbours[rank]) is False]
            now, mail = time.monotonic(), self.mail()
            heard.update((found.letter.rank, now) for found in mail if found.file not in seen)
            seen.update(found.file for found in mail)
            silent = [rank for rank in ranks if now - heard[rank] > self.patience]
            lost = dict.fromkeys(silent, f"gave no sign for {self.patience:g} s")
            lost.update(dict.fromkeys(dead, "ended"))
            for found in mail:
                _, turn, rank, subject = found.letter
                quits = (
                    turn <= self.turn
                    if subject == LEFT
                    else (subject, turn) == (WITHDRAWN, self.turn)
                )
                if quits and rank in ranks and (reason := self.read(found)):
                    lost[rank] = f"gave up ({printable(reason)})"
            yield mail, lost

    @contextlib.contextmanager
    def pulsing(self) -> Iterator[None]:
        done = threading.Event()

        def pulse() -> None:
            last = None
            while not done.wait(self.patience / _PULSES_PER_PATIENCE):
                before, last = last, self.tell(PULSE, True)
                self.discard([before])
            self.discard([last])

        thread = _threads.start(pulse, "pulse")
        try:
            yield
        finally:
            done.set()
            if thread:
                thread.join()


def pauses() -> Iterator[None]:
    """Yields at once, and then ever more seldom, down to once a second."""
    pause = 0.005
    while True:
        yield
        time.sleep(pause)
        pause = min(pause * 1.5, 1.0)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {cause(error)}"[:1000]
