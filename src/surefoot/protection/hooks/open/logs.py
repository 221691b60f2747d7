"""A log that a spreadsheet has open, on Windows. Lines go to a copy until the log is let go.

It is a whole copy, so that a script which reads its log, or writes a header only to an empty one,
finds what it expects. The copy's name has the log's, and the offset where the new lines begin.
"""

from __future__ import annotations

import contextlib
import io
import os
import threading
import weakref
from typing import Any

from surefoot.protection import disposal
from surefoot.protection.hooks.open import diversions
from surefoot.protection.report import holder
from surefoot.protection.session import session
from surefoot.runtime.wording import quoted
from surefoot.storage import descriptors, drafts, local

_APPENDING = os.O_RDWR | os.O_APPEND


class HeldLog:
    """A `Diversion`, and a job of the backlog."""

    thread = 0

    def __init__(self, path: str, copy: str, start: int, *, is_whole: bool) -> None:
        self.path, self._copy, self._start, self._is_whole = path, copy, start, is_whole
        self.lock = threading.RLock()
        self._is_over = False
        self._raw_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()
        self._files: weakref.WeakSet[Any] = weakref.WeakSet()
        self.paths = {path}
        diversions.add(self)
        session.backlog.add(self)

    def open(self, file: str | bytes, mode: str, buffering: int, text: dict[str, Any]) -> Any:
        """None if the log has been let go meanwhile."""
        with self.lock, diversions.unheard():  # `reveal` would take the locks in the wrong order.
            if self._is_over:
                return None
            descriptor = drafts.open_shared(self._copy, _APPENDING)
            raw = FileIO(file, "a+" if "+" in mode else "a", opener=lambda *_: descriptor)
            raw.log = self
            self._raw_files.add(raw)
        opened: Any = raw
        if buffering:
            size = buffering if buffering > 1 else io.DEFAULT_BUFFER_SIZE
            opened = (io.BufferedRandom if "+" in mode else io.BufferedWriter)(raw, size)
        if "b" not in mode:
            opened = io.TextIOWrapper(opened, line_buffering=buffering == 1, **text)
            opened.mode = mode
        self._files.add(opened)
        return opened

    def stand_in(self) -> str | None:
        return self._copy if self._is_whole and not self._is_over else None

    def reveal(self, *, in_place: bool = False) -> None:
        with session.backlog.lock, self.lock:
            if self._is_over:
                return
            with diversions.unheard():
                descriptor = drafts.open_shared(self.path, _APPENDING | os.O_CREAT)
            try:
                drafts.append(self._copy, self._start, descriptor)
                self._is_over = True
                diversions.remove(self)
                session.backlog.drop(self)
                for raw in list(self._raw_files):
                    if not raw.closed:
                        os.dup2(descriptor, raw.fileno(), inheritable=False)
                descriptors.flush_descriptor(descriptor)
            finally:
                os.close(descriptor)
            disposal.delete_own(self._copy)

    def attempt(self, *, last: bool) -> bool:
        for file in list(self._files) if last else ():
            with contextlib.suppress(ValueError):
                file.flush()
        self.reveal()
        return True

    def give_up(self) -> None:
        with contextlib.suppress(OSError):
            local.SYSTEM.flush_file(self._copy)
        session.report.warn(
            f"{quoted(self.path)} lacks its last lines, because {holder(self.path)} has it open. "
            f"They end {quoted(self._copy)}, and the next protected run that appends to a file in "
            "that folder adds them."
        )

    def has_descriptor(self, descriptor: int) -> bool:
        return False


class FileIO(io.FileIO):
    """It writes and closes only while its descriptor is not being moved to the log."""

    log: HeldLog

    def write(self, data: Any) -> int:
        with self.log.lock:
            return super().write(data)

    def close(self) -> None:
        with self.log.lock:
            super().close()


def divert(path: str) -> HeldLog:
    start = session.disk.stat(path).size
    copy, is_whole = drafts.new_path(path, offset=start), True
    descriptor = drafts.create(copy)
    try:
        try:
            drafts.pour(path, descriptor)
        except PermissionError:  # The holder keeps readers out too.
            is_whole = False
        os.ftruncate(descriptor, start)
    except OSError:
        disposal.delete_own(copy)
        raise
    finally:
        os.close(descriptor)
    session.report.held(path)
    session.report.warn(
        f"{quoted(path)} is open in {holder(path)}. New lines wait beside it, and are added when "
        "it is free."
    )
    return HeldLog(path, copy, start, is_whole=is_whole)


def adopt(draft: drafts.Draft) -> None:
    """Takes over the lines that an earlier process had to leave."""
    if not (path := draft.target) or (start := draft.offset) is None:
        return
    # A folder may come from anywhere, and must not have lines added to a file outside it.
    if session.disk.is_link(path) or diversions.find(path):
        return
    with contextlib.suppress(OSError):
        copy = drafts.new_path(path, offset=start)
        local.SYSTEM.rename(draft.path, copy)  # Of several processes, one succeeds.
        is_whole = session.disk.read(copy, 1) != b"\0"
        HeldLog(path, copy, start, is_whole=is_whole).reveal()
