"""What protection tells the user: warnings as they arise, and a summary at the end."""

import os

from surefoot.errors import SurefootError
from surefoot.protection import launcher
from surefoot.runtime.logging import log
from surefoot.runtime.wording import counted, quoted
from surefoot.storage import local, private_names

_SHOWN = 5  # Also the number of files whose holders are looked up, which is slow.


class Report:
    def __init__(self) -> None:
        self.said: set[str] = set()
        self._saves: dict[str, int] = {}
        self._unhooked: dict[str, None] = {}
        self._averted: dict[str, None] = {}
        self._held: dict[str, tuple[str, ...]] = {}

    def warn(self, message: str) -> None:
        """Says each message only once."""
        if message not in self.said:
            self.said.add(message)
            log.warning("surefoot: %s", message)

    def error(self, message: str) -> None:
        log.error("surefoot: %s", message)

    def stop(self, problem: SurefootError) -> None:
        """Raises `problem`, unless the user has asked only for warnings."""
        if not launcher.warn_only():
            remedy = f"{problem.remedy} (`surefoot run --warn-only` carries on regardless.)"
            raise type(problem)(problem.reason, path=problem.path, remedy=remedy) from None
        self.warn(str(problem))

    def unhooked(self, library: str, problem: str, what: str) -> None:
        """Says now, and again at the end, what this version of a library leaves unprotected."""
        self.warn(f"This version of {library} {problem}. Unprotected: {what}.")
        self._unhooked[f"{what} in this version of {library}"] = None

    def saved(self, saver: str) -> None:
        """Counts a save that was protected. `saver` is a name such as "torch.save"."""
        self._saves[saver] = self._saves.get(saver, 0) + 1

    def averted(self, what: str) -> None:
        self._averted[what] = None

    def held(self, path: str) -> None:
        """Records who has a file while they still do."""
        shown = os.sep.join(
            part for part in path.split(os.sep) if not private_names.STAGE.fullmatch(part)
        )
        if shown not in self._held and not private_names.is_private(os.path.basename(path)):
            self._held[shown] = _holders(path) if len(self._held) < _SHOWN else ()

    def summarize(self) -> None:
        lines = [*self._averted]
        for path, holders in self._held.items():
            lines.append(f"Worked around {quoted(path)}, held by {_named(holders)}.")
        if len(lines) > _SHOWN + 1:
            lines[_SHOWN:] = [f"And {len(lines) - _SHOWN} more."]
        if lines:
            log.warning("surefoot: %s", "\n  ".join(["what was averted in this run:", *lines]))
        if self._saves:
            counts = ", ".join(f"{count:,} by {saver}" for saver, count in self._saves.items())
            total = counted(sum(self._saves.values()), "save")
            log.warning("surefoot: protected %s (%s).", total, counts)
        if self._unhooked:
            log.warning("surefoot: could not protect %s.", "; ".join(self._unhooked))
        self.forget()

    def forget(self) -> None:
        self._saves.clear()
        self._unhooked.clear()
        self._averted.clear()
        self._held.clear()


def holder(path: str) -> str:
    return _named(_holders(path))


def _holders(path: str) -> tuple[str, ...]:
    return local.by_path().holders(path)


def _named(holders: tuple[str, ...]) -> str:
    return ", ".join(map(quoted, holders)) or "another process"
