"""A checkpoint that a script rewrites through `open`: it goes to a draft until it is closed."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import sys
import threading
import time
import weakref
from collections import deque
from typing import Any

from surefoot import _exit
from surefoot._text import cause, quoted
from surefoot.errors import SurefootError
from surefoot.protection import failures, rescue
from surefoot.protection.hooks.open import (
    continuing,
    diversions,
    leftovers,
    publishing,
    samples,
    unwinding,
)
from surefoot.protection.session import session
from surefoot.protection.sets import seal as sealing
from surefoot.storage import descriptors, drafts, files, local, retry

# A new file below this size is taken for a sample of a data set, and is spared the flush.
SMALL = 1 << 20
# A flushed file is watched for so long before it is taken for a stream.
STREAM_SECONDS = 2.0
# One that grows by more in that time is a save, unless it goes on flushing for a minute.
_MOST_GROWTH = 8 << 20
_LONGEST_SAVE_SECONDS = 60.0
# What was written for so long may be a log, so it is kept even if it is cut short.
WORTH_KEEPING_SECONDS = 30.0


class Rewrite:
    """A `Diversion`, and a job of the backlog, which looks in on it and ends it at exit."""

    def __init__(self, path: str, old: os.stat_result | None) -> None:
        self.path, self._folder, self._old = path, os.path.dirname(path), old
        self.thread = threading.get_ident()
        self.earlier_error = sys.exc_info()[1]
        self.has_failed: bool | None = None  # None until a `with` block has said
        self.is_suspect = False  # whether a `dump` may have failed, with no sign but the contents
        self.is_dropped = self.last_write_failed = False
        # `ZipFile` and `torch.save` flush a file that they were lent, even as they fail.
        self._was_interrupted = False
        # In older releases of NumPy, a `savez` that fails leaves its file to be dropped.
        self._is_savez = path.endswith(".npz") and unwinding.is_within("_savez")
        self.file: weakref.ref[Any] | None = None
        # The lock is held while the descriptor is written to, or is moved to another file.
        self.lock = threading.RLock()
        self._is_over = self._is_afar = False
        self._opened_at = time.monotonic()
        self._flushes = self._flushed_size = 0
        self._first_flush = 0.0
        self._looks: deque[tuple[float, int, int]] = deque()

        self._draft = drafts.new_path(self._folder, "draft")
        self._descriptor = drafts.create(self._draft)
        self._in_place = old is not None and not self._imitate(old)
        # NumPy and `sendfile` write past the file object, so a full disk is best foreseen.
        if old and drafts.free_space(self._folder) < 2 * old.st_size:
            self.make_room()

    def _imitate(self, old: os.stat_result) -> bool:
        """False if the draft cannot take the old file's place, and has to be copied into it."""
        # A set that is being replaced keeps its earlier files by hard links, which must not change.
        is_shared = old.st_nlink > 1 and not self.path.endswith(sealing.LINKED)
        return files.copy_permissions(self.path, self._draft) and not is_shared

    def open(self, file: str | bytes, mode: str, buffering: int) -> io.IOBase:
        raw = FileIO(file, mode, opener=lambda *_: self._descriptor)
        raw.rewrite, raw.is_bare = self, not buffering
        opened: io.IOBase = raw
        if buffering:
            size = buffering if buffering > 0 else raw._blksize  # type: ignore[attr-defined]
            opened = (BufferedRandom if "+" in mode else BufferedWriter)(raw, size)
            opened.rewrite = self
        self.file = weakref.ref(opened)
        diversions.add(self, os.fsdecode(file))
        session.backlog.add(self)
        return opened

    def _size(self) -> int:
        try:
            return os.fstat(self._descriptor).st_size
        except OSError:  # The descriptor has been closed, by another thread or by its number.
            return found.st_size if (found := drafts.status(self._draft)) else 0

    def _position(self) -> int:
        """How far the script has got, with what is still in its buffer."""
        with contextlib.suppress(OSError, ValueError):
            if self.file and (file := self.file()):
                return max(self._size(), int(file.tell()))
        return self._size()

    def has_descriptor(self, descriptor: int) -> bool:
        return descriptor == self._descriptor

    def disown(self) -> None:
        self._is_over, self.lock = True, threading.RLock()

    def note_flush(self) -> None:
        if not self._is_over:
            self._flushes, self._flushed_size = self._flushes + 1, self._size()
            self._first_flush = self._first_flush or time.monotonic()
            is_unwinding = unwinding.is_unwinding(self.earlier_error)
            self._was_interrupted = is_unwinding and unwinding.is_within("__exit__")

    def note_end_of_block(self, error: BaseException | None) -> None:
        is_complete = not self._old and unwinding.is_end_of_input(error)
        self.has_failed = unwinding.is_failure(error) and not is_complete

    def is_flushed(self) -> bool:
        return bool(self._flushes) and self._flushed_size == self._position()

    def stand_in(self) -> str | None:
        is_void = self._was_interrupted and self._old
        return None if is_void or self._is_bypassed(self._size()) else self._draft

    def _is_bypassed(self, size: int) -> bool:
        """Whether the script opened the file, and then had a library write to it by its path."""
        if size or not (now := drafts.status(self.path)):
            return False
        old = self._old
        return not old or any(
            getattr(old, field) != getattr(now, field)
            for field in ("st_ino", "st_size", "st_mtime_ns")
        )

    def make_room(self) -> bool:
        """Moves the draft to another disk: plain Python would have had the old file's room."""
        if self._is_over or self._is_afar or not self._old:
            return False
        needed = self._size() + drafts.free_space(self._folder)
        if not (folder := drafts.roomier_folder(self._folder, needed)):
            return False
        leftovers.tidy(folder, recover=False)
        afar = drafts.new_path(folder, "draft")
        try:
            drafts.move_descriptor(self._descriptor, self._draft, afar, new=True)
        except OSError:
            publishing.discard(afar)
            return False
        publishing.discard(self._draft)
        self._draft, self._is_afar = afar, True
        return True

    def reveal(self, *, in_place: bool = False) -> None:
        with session.backlog.lock, self.lock:
            if self._is_over:
                return
            if self._was_interrupted and self._old:
                return self._abandon()
            if self._is_bypassed(self._size()):
                with open(drafts.open_shared(self.path, os.O_RDWR), "r+b", buffering=0) as real:
                    os.dup2(real.fileno(), self._descriptor, inheritable=False)
            elif in_place or not self._rename():
                drafts.move_descriptor(self._descriptor, self._draft, self.path)
            for job in publishing.waiting_for(self.path):
                job.withdraw()
            publishing.discard(self._draft)
            self._end()

    def _rename(self) -> bool:
        if self._in_place or self._is_afar:
            return False
        if self._old or self._size() >= SMALL:
            descriptors.flush_descriptor(self._descriptor)
        try:
            local.SYSTEM.rename(self._draft, self.path)
        except OSError:
            return False
        return True

    def _end(self) -> None:
        self._is_over, self.earlier_error = True, None
        diversions.remove(self)
        session.backlog.drop(self)

    def close(self, raw: io.FileIO) -> None:
        with self.lock:
            was_over, self._is_over = self._is_over, True
        if was_over:
            return io.FileIO.close(raw)
        size, is_durable, failed = 0, self._old is not None, True
        try:
            try:
                size = self._size()
                is_durable = is_durable or size >= SMALL
                failed = self._is_cut_short(size)
                if is_durable and not failed:
                    descriptors.flush_descriptor(self._descriptor)
            finally:
                io.FileIO.close(raw)
        except BaseException as error:
            # A script that has closed the descriptor by its number has lost nothing by that.
            failed = failed or getattr(error, "errno", None) != errno.EBADF
            raise
        finally:
            self._end()
            if not self._old:
                samples.note(self.path, is_small=size < SMALL)
            if self._is_bypassed(size):
                publishing.discard(self._draft)
            elif failed and is_durable:
                self._withhold(size)
            else:  # A small new file has nothing to spoil, so it appears as in plain Python.
                self._publish(flush=is_durable, counts=not failed)

    def _is_cut_short(self, size: int) -> bool:
        if self.last_write_failed or (self._is_savez and not unwinding.is_within("_savez")):
            return True
        if self.has_failed is not None:
            return self.has_failed
        if self.is_dropped and self._was_interrupted:
            return True
        return unwinding.is_unwinding(self.earlier_error) or (
            self.is_suspect and self._is_torn_pickle(size)
        )

    def _is_torn_pickle(self, size: int) -> bool:
        with local.SYSTEM.open_existing(self._draft) as file:
            is_pickle = file.read(2) in (b"\x80\x04", b"\x80\x05")
            file.seek(max(size - 1, 0))
            return not size or (is_pickle and file.read(1) != b".")

    def _withhold(self, size: int) -> None:
        outcome = "the earlier version stands" if self._old else "there is no such file"
        message = f"Writing {quoted(self.path)} was cut short, so {outcome}."
        if not self.last_write_failed:
            continuing.remember(self.path, self._draft, size)
        is_long = time.monotonic() - self._opened_at > WORTH_KEEPING_SECONDS
        if size and is_long and not self.last_write_failed:
            message += f" What had been written is at {quoted(leftovers.keep(self._draft))}."
        else:
            publishing.discard(self._draft)
        session.report.warn(message)
        if not self._old:
            diversions.withheld.add(self.path)

    def _publish(self, *, flush: bool, counts: bool) -> None:
        try:
            publishing.publish(self._draft, self.path, flush=flush, in_place=self._in_place)
        except OSError as error:
            if os.path.exists(self._draft):
                kept = quoted(leftovers.keep(self._draft))
                session.report.error(f"The new version of {quoted(self.path)} is whole at {kept}.")
            elif retry.is_absent(error):  # Plain Python closes a deleted file without an error.
                return session.report.warn(f"{quoted(self.path)} was deleted while it was open.")
            if isinstance(error, SurefootError):
                raise
            raise failures.refusal(self.path, error) from error
        if counts:
            session.report.saved("open")
            rescue.forget(self.path)
            rescue.note_use(self.path)

    def attempt(self, *, last: bool) -> bool:
        if self._is_over:
            return True
        if last:
            self._end_at_exit()
        elif self._is_stream():
            self.reveal()
        return self._is_over

    def _is_stream(self) -> bool:
        """A stream rests, or is flushed again and again. A save runs on, or runs fast."""
        if not self._flushes or self._was_interrupted:
            return False
        now, position, looks = time.monotonic(), self._position(), self._looks
        looks.append((now, position, self._flushes))
        while len(looks) > 1 and now - looks[1][0] >= STREAM_SECONDS:
            looks.popleft()
        then, earlier_position, earlier_flushes = looks[0]
        if now - then < STREAM_SECONDS:
            return False
        growth = position - earlier_position
        is_endless = now - self._first_flush > _LONGEST_SAVE_SECONDS
        flushes_again = self._flushes > earlier_flushes
        return not growth or (flushes_again and (growth < _MOST_GROWTH or is_endless))

    def _end_at_exit(self) -> None:
        if not (file := self.file and self.file()):
            return
        in_daemon = self.thread != threading.get_ident() and self.thread in sys._current_frames()
        if (
            in_daemon
            or self._is_savez
            or self._was_interrupted
            or unwinding.was_being_written(file)
        ):
            return self._abandon()
        try:
            file.flush()
            try:
                self.reveal()  # The file stays open, for whatever writes as Python finalizes.
                session.report.saved("open")
            except OSError:
                file.close()
        except (OSError, ValueError) as error:
            self._end()
            self.report_loss(error)

    def _abandon(self) -> None:
        """Ends a save that was cut short, though the script has yet to close its file."""
        size = self._size()
        self._end()
        if self._old or size >= SMALL:
            self._withhold(size)
        else:
            self._publish(flush=False, counts=False)

    def report_loss(self, error: Exception) -> None:
        """For a failure that the script's own code cannot hear of."""
        session.report.error(f"{quoted(self.path)} was not saved: {cause(error)}")
        _exit.owe(self)

    def give_up(self) -> None:
        """The next process clears the draft away."""


class _Closing:
    """Notes how a file comes to be closed."""

    rewrite: Rewrite
    closed: Any

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self.rewrite.note_end_of_block(error)
        self.close()  # type: ignore[attr-defined]

    def __del__(self) -> None:
        # A file is also dropped when it was never made, or has given its raw file away.
        with contextlib.suppress(AttributeError, ValueError):
            if not self.closed:
                self._dealloc_warn(self)  # type: ignore[attr-defined]
                self.rewrite.is_dropped = True
                self.rewrite.is_suspect = unwinding.is_argument_of_dump(sys._getframe().f_back)
                try:
                    self.close()  # type: ignore[attr-defined]
                except OSError as error:
                    if error.errno != errno.EBADF:
                        self.rewrite.report_loss(error)


class FileIO(_Closing, io.FileIO):
    is_bare = False  # Without a buffer, each write is as good as a flush.

    def write(self, data: Any) -> int:
        rewrite = self.rewrite
        with rewrite.lock:
            try:
                count = super().write(data)
            except OSError as error:
                rewrite.last_write_failed = True
                if not (retry.is_full(error) and rewrite.make_room()):
                    raise
                count = super().write(data)
            rewrite.last_write_failed = False
            if self.is_bare:
                # A short count here would be the full disk's doing, and scripts do not check it.
                if count < (view := memoryview(data)).nbytes:
                    count += self.write(view.cast("B")[count:])
                rewrite.note_flush()
        return count

    def close(self) -> None:
        self.rewrite.close(self)


class _Buffered(_Closing):
    _is_closing = False

    def flush(self) -> None:
        super().flush()  # type: ignore[misc]
        if not self._is_closing:
            self.rewrite.note_flush()

    def close(self) -> None:
        self._is_closing = True
        super().close()  # type: ignore[misc]


class BufferedWriter(_Buffered, io.BufferedWriter):
    pass


class BufferedRandom(_Buffered, io.BufferedRandom):
    pass
