"""A checkpoint that a script rewrites through `open`, from its draft to its name.

It may be one save or a log, and only its contents can tell.

A record is one whole pickle, `.npy` array, zip or safetensors file, bare or compressed. A file of
any other format counts as whole unless it is empty.

- A clean close flushes the draft, gives it the name, and deletes the earlier file.
- After an exception, a drop or an exit, the draft takes the name as in plain Python. The earlier
  file is set aside, unless no exception was seen and the draft is exactly one record, or is dropped
  and of no known format: a dropped file does not say whether its writer failed.
- A whole earlier file keeps the name after such an end if a write failed, if the draft holds no
  whole record, or if an exception ended a zip or a joblib file. The draft is then set aside.
- The draft takes the name early if the script flushes, truncates or otherwise uses the file, or
  goes on after a whole record under a new name. The same holds when the opening thread lists the
  folder, forks, starts a process or returns from a `Pool`'s task. The earlier file stays aside
  until a clean close.
- A flush shows nothing during an exception, or while the first record is unfinished. Nor does it on
  a mount that cannot read an open file, or once the draft is on another disk. Without hard links, a
  flush after just one record over an earlier file shows nothing either.
- If the old file has hard links, or a reader on Windows, the draft is copied into it.

A download that breaks off over a whole earlier file, and goes on from the size of the path, finds
the earlier file's size if its own format shows it unfinished.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import sys
import threading
import weakref
from typing import Any

from surefoot.codec import whole_records
from surefoot.errors import SurefootError
from surefoot.protection import destinations, disposal, failures, import_hook, launcher, rescue
from surefoot.protection.hooks.open import diversions, file_objects, leftovers, publish
from surefoot.protection.session import session
from surefoot.protection.stage import recovery
from surefoot.runtime import exit_status
from surefoot.runtime.wording import cause, quoted
from surefoot.storage import descriptors, drafts, file_kinds, local, retry

# A new file below this size is taken for a sample of a data set, and is spared the flush.
SMALL = 1 << 20

_open: set[Rewrite] = set()


def _mark(error: BaseException | None) -> object:
    """Holding the exception itself would keep its frames alive, and the files in them open."""
    return error and (id(error), type(error))


def _stamp(found: os.stat_result | None) -> object:
    return found and (found.st_ino, found.st_size, found.st_mtime_ns)


class Rewrite:
    """A `Diversion`."""

    def __init__(self, path: str, old: os.stat_result | None) -> None:
        self.path, self._folder, self._old = path, os.path.dirname(path), old
        self.paths, self.thread = {path}, threading.get_ident()
        # The lock is held while the descriptor is written to, or is moved to another file.
        self.lock = threading.RLock()

        # What the file objects report.
        self.is_dropped = self.last_write_failed = False
        self.has_raised: bool | None = None  # None until a `with` block has said
        # Scripts save in `except` and `finally` too, so only a newer exception counts.
        self._earlier_errors = [_mark(sys.exc_info()[1]), _mark(getattr(sys, "last_value", None))]
        # `ZipFile` and `torch.save` flush a file that they were lent, even as they fail.
        self._was_interrupted = False

        self._has_name = self._is_over = self._is_afar = False
        self._record = whole_records.Record(False)  # the first, as last seen while it is written
        self._aside: str | None = None  # where the earlier file lies

        publish.withheld.discard(path)
        # NumPy and `sendfile` write past the file object, so a full disk is best foreseen.
        is_tight = old is not None and drafts.free_space(self._folder) < 2 * old.st_size
        self._draft = drafts.new_path(path)
        self._descriptor = drafts.create(self._draft)
        self._in_place = old is not None and not self._imitate(old)
        if is_tight:
            self.make_room()

    def _imitate(self, old: os.stat_result) -> bool:
        """False if the draft cannot take the old file's place, and has to be copied into it."""
        # The links may be Surefoot's own, which keep the old contents for a mirror or aside.
        is_shared = old.st_nlink > 1 and not (
            launcher.MIRRORS in os.environ or disposal.aside_version(self.path, disposal.EARLIER)
        )
        return file_kinds.copy_permissions(self.path, self._draft) and not is_shared

    def open(self, file: str | bytes, mode: str, buffering: int) -> io.IOBase:
        opened = file_objects.wrap(self, self._descriptor, file, mode, buffering)
        self._at_exit = _AtExit(self, opened)
        self.paths.add(destinations.absolute(os.fsdecode(file)))
        _open.add(self)
        session.being_written.append(self.path)
        diversions.add(self)
        session.backlog.add(self._at_exit)
        return opened

    def has_descriptor(self, descriptor: int) -> bool:
        return descriptor == self._descriptor

    def _size(self) -> int:
        try:
            return os.fstat(self._descriptor).st_size
        except OSError:  # The descriptor has been closed, by another thread or by its number.
            return found.st_size if (found := drafts.status(self._draft)) else 0

    def _is_raising(self, error: BaseException | None) -> bool:
        return error is not None and _mark(error) not in self._earlier_errors

    def _is_bypassed(self, size: int) -> bool:
        """Whether the script opened the file, and then had native code write to it by its path."""
        return not size and _stamp(drafts.status(self.path)) not in (None, _stamp(self._old))

    def make_room(self) -> bool:
        """Frees room, or moves the draft to another disk: plain Python would have had the room."""
        if disposal.drop_unfinished(self.path):
            return True
        if self._has_name or self._is_over or self._is_afar or not self._old:
            return False
        needed = self._size() + drafts.free_space(self._folder)
        if not (folder := drafts.roomier_folder(self._folder, needed)):
            return False
        afar = drafts.new_path(self.path, folder=folder)
        try:
            leftovers.find(folder)
            leftovers.settle(afar)
            drafts.move_descriptor(self._descriptor, self._draft, afar, new=True)
        except OSError:
            disposal.delete_own(afar)
            return False
        disposal.delete_own(self._draft)
        self._draft, self._is_afar = afar, True
        return True

    # The script shows that the file is no single save.

    def _look_inside(self) -> whole_records.Record | None:
        """None on a mount that cannot read an open file, where nobody else could see it either."""
        try:
            with self.lock, drafts.reading_back(self._descriptor) as file:
                self._record = whole_records.first_record(file, self._record.resume)
        except OSError:
            self._record = whole_records.UNKNOWN
            return None
        return self._record

    def note_write(self) -> None:
        """Under a new name, what goes on after a whole record is a log."""
        record = self._record
        may_go_on = record.end is not None or not record.is_whole
        if may_go_on and not (self._old or self._has_name or self._is_over or record.is_archive):
            record = self._look_inside() or record
            if record.end is not None and record.end < self._size():
                with contextlib.suppress(OSError):
                    self.reveal()

    def note_flush(self) -> None:
        self._was_interrupted = self.has_raised or self._is_raising(sys.exc_info()[1])
        if self._was_interrupted or self._has_name or self._is_over or self._is_afar:
            return
        if (record := self._look_inside()) and record.is_whole:
            with contextlib.suppress(OSError):
                self.reveal(may_be_one_save=record.end == self._size())

    def stand_in(self) -> str | None:
        with contextlib.suppress(OSError):
            self.reveal()
            return None
        return self._draft

    def reveal(self, *, in_place: bool = False, may_be_one_save: bool = False) -> None:
        """The draft takes the name while it is still open, and the earlier file goes aside."""
        with session.backlog.lock, self.lock, diversions.unheard():
            if self._has_name or self._is_over:
                return
            is_void = self._was_interrupted and (self._look_inside() or self._record).is_archive
            if is_void and self._old:  # The script is done with it, but has not closed it.
                self._end()
                self._settle(self._size(), has_failed=True, is_clean=False)
            elif self._take_name(in_place or self._in_place or self._is_afar, may_be_one_save):
                self._has_name = True
                diversions.remove(self)
                for job in publish.waiting_for(self.path):
                    job.withdraw()

    def _take_name(self, in_place: bool, may_be_one_save: bool) -> bool:
        path, size = self.path, self._size()
        if self._is_bypassed(size):
            with open(drafts.open_shared(path, os.O_RDWR), "r+b", buffering=0) as real:
                os.dup2(real.fileno(), self._descriptor, inheritable=False)
        else:
            if not in_place:
                if self._old or size >= SMALL:
                    descriptors.flush_descriptor(self._descriptor)
                link = publish.second_name(path, copy=False) if self._old else None
                if self._old and not link and may_be_one_save:
                    return False  # The name would be unused for a moment, in every such save.
                if self._rename(link):
                    return True
            if drafts.status(path) and local.SYSTEM.windows and drafts.is_held(path):
                raise PermissionError(errno.EACCES, "Another program has it open", path)
            self._keep_earlier(copy=True)
            drafts.move_descriptor(self._descriptor, self._draft, path)
        disposal.delete_own(self._draft)
        return True

    def _rename(self, link: str | None) -> bool:
        """False if a holder forbids it."""
        aside = None
        try:
            if self._old:
                aside = publish.keep_earlier(self.path, link)
            local.SYSTEM.rename(self._draft, self.path)
        except OSError:
            if link and aside and not disposal.delete_own(aside):
                raise  # Writing in place would change what is aside.
            return False
        self._aside = aside
        return True

    def _keep_earlier(self, *, copy: bool) -> None:
        try:
            if self._old:
                spare = publish.second_name(self.path, copy=copy)
                self._aside = publish.keep_earlier(self.path, spare)
        except OSError as error:
            publish.warn_unkept(self.path, error)

    # The file ends.

    def _end(self) -> bool:
        """False if it has ended already."""
        with self.lock:
            was_over, self._is_over = self._is_over, True
        if not was_over:
            _open.discard(self)
            session.being_written.remove(self.path)
            diversions.remove(self)
            session.backlog.drop(self._at_exit)
        return not was_over

    def close(self, raw: io.FileIO) -> None:
        if not self._end() or sys.is_finalizing():
            return io.FileIO.close(raw)
        has_raised = self.has_raised
        if has_raised is None:
            was_left = self.is_dropped and self._was_interrupted
            has_raised = was_left or self._is_raising(sys.exc_info()[1])
        size = self._size()
        try:
            try:
                if self._old or size >= SMALL:
                    descriptors.flush_descriptor(self._descriptor)
            finally:
                io.FileIO.close(raw)
        except BaseException as error:
            # A script that has closed the descriptor by its number has lost nothing by that.
            self.last_write_failed |= getattr(error, "errno", None) != errno.EBADF
            raise
        finally:
            has_failed = has_raised or self.last_write_failed
            self._settle(size, has_failed=has_failed, is_clean=not (has_failed or self.is_dropped))

    def _spares_earlier(self, record: whole_records.Record, has_failed: bool) -> bool:
        is_broken = not record.is_whole or (record.is_archive and has_failed)
        is_named = self._old and drafts.status(self.path)
        if not (is_named and (is_broken or self.last_write_failed)):
            return False
        return publish.has_whole_version(self.path)

    def _settle(self, size: int, *, has_failed: bool, is_clean: bool) -> None:
        path, is_saved, is_durable = self.path, is_clean, bool(self._old) or size >= SMALL
        if not self._has_name and self._is_bypassed(size):
            disposal.delete_own(self._draft)
            return None
        if not is_clean:
            record = recovery.first_record(path if self._has_name else self._draft)
            # What is dropped or left open may have lost its last records, but not a part of one.
            is_one = record.end == size or (record.end is None and self.is_dropped)
            is_saved = record.is_whole and is_one and not has_failed
            if not self._has_name and self._spares_earlier(record, has_failed):
                is_useless = not size or (self.last_write_failed and record.is_useless)
                return publish.withhold(self._draft, path, is_useless=is_useless)
        if not self._has_name:
            if not is_saved:  # On Windows a reader may yet force the draft to be copied in.
                self._keep_earlier(copy=self._in_place or self._is_afar or local.SYSTEM.windows)
            if not self._publish(flush=is_durable):
                return None
        elif is_saved and is_durable:
            with contextlib.suppress(FileNotFoundError):  # The script has moved the folder.
                local.SYSTEM.flush_folder(self._folder)
        if is_saved:
            if os.path.lexists(
                os.path.join(self._folder, disposal.ASIDE)
            ):  # cheaper than the store
                disposal.drop_versions(path)
            session.report.saved("open")
            rescue.forget(path)
            rescue.note_use(path)
        elif self._aside:
            session.report.warn(
                f"{quoted(path)} was not closed cleanly, so its earlier version is kept at "
                f"{quoted(self._aside)} until it is."
            )

    def _publish(self, *, flush: bool) -> bool:
        try:
            publish.publish(self._draft, self.path, flush=flush, in_place=self._in_place)
        except OSError as error:
            if os.path.exists(self._draft):
                kept = quoted(self._draft)
                session.report.error(f"The new version of {quoted(self.path)} is at {kept}.")
            elif retry.is_absent(error):  # Plain Python closes a deleted file without an error.
                session.report.warn(f"{quoted(self.path)} was deleted while it was open.")
                return False
            if isinstance(error, SurefootError):
                raise
            raise failures.refusal(self.path, error) from error
        return True

    def end_at_exit(self, file: Any = None) -> None:
        """The file stays open, for whatever writes as Python finalizes. Only `file` is flushed."""
        others = {each.ident for each in threading.enumerate()} - {threading.get_ident()}
        has_raised = self._was_interrupted or self._is_raising(getattr(sys, "last_value", None))
        has_failed = has_raised or self.last_write_failed or self.thread in others
        try:
            if file:
                file.flush_quietly()
            self._record = self._record._replace(resume=0)
            record = self._look_inside() or whole_records.UNKNOWN
            # An archive that nothing has interrupted is finished as Python finalizes.
            is_to_come = record.is_archive and not has_failed
            with diversions.unheard():
                is_withheld = not is_to_come and self._spares_earlier(record, has_failed)
            if not is_withheld:
                self.reveal()
            if self._end():
                descriptors.flush_descriptor(self._descriptor)
                self._settle(self._size(), has_failed=has_failed, is_clean=False)
        except (OSError, ValueError) as error:
            if file and not self._is_over:  # Once it is closed, it can wait for a holder.
                self.has_raised = has_failed
                file.drop()
            elif self._end():
                self.report_loss(error)

    def report_loss(self, error: Exception) -> None:
        """For a failure that the script's own code cannot hear of."""
        session.report.error(f"{quoted(self.path)} was not saved: {cause(error)}")
        exit_status.owe(self)

    def disown(self) -> None:
        """This is a forked child, and the file is its parent's to publish."""
        self._is_over, self.lock = True, threading.RLock()


class _AtExit:
    """A job of the backlog. That looks at each job's path, so this one has only the folder's."""

    def __init__(self, rewrite: Rewrite, file: io.IOBase) -> None:
        self.path, self._rewrite = os.path.dirname(rewrite.path), rewrite
        self._file = weakref.ref(file)

    def attempt(self, *, last: bool) -> bool:
        if last and (file := self._file()):
            self._rewrite.end_at_exit(file)
        return last

    def give_up(self) -> None:
        """The draft stays, as after a kill."""


class _Exit(import_hook.Replacement):
    def __call__(self, status: int) -> Any:
        for rewrite in list(_open) if status == 0 else ():  # Any other is as good as a kill.
            rewrite.end_at_exit()
        return self.__wrapped__(status)


def _after_fork_in_child() -> None:
    while _open:
        _open.pop().disown()


os._exit = _Exit(os._exit, "os")
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork_in_child)
