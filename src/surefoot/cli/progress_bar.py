"""The progress bar. It has a module of its own, since rich is slow to import."""

import rich.console
import rich.progress

from surefoot.commands.progress import Progress
from surefoot.runtime.wording import printable

WORTHWHILE_SIZE = 50_000_000


class Bar(Progress):
    def __init__(self) -> None:
        self._display = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TransferSpeedColumn(),
            rich.progress.TimeRemainingColumn(),
            console=rich.console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._display.add_task("")
        self._begun = 0  # This counts all bytes, since many small files are long work too.

    def begin(self, what: str, size: int) -> None:
        self._display.reset(self._task, total=size, description=printable(what)[-40:])
        self._begun += size
        if self._begun >= WORTHWHILE_SIZE:
            self._display.start()

    def advance(self, count: int) -> None:
        self._display.advance(self._task, count)

    def clear(self) -> None:
        if self._display.live.is_started:
            self._display.stop()

    def close(self) -> None:
        self.clear()
