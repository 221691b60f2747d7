"""What a hook puts around a library's save or load, so that it survives its storage.

A save is rescued as soon as an outage begins, since a job may be killed while it waits.
"""

from __future__ import annotations

import errno
import functools
import io
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from surefoot.errors import SaveError
from surefoot.protection import destinations, failures, half_saved, outage, rescue, sets
from surefoot.protection.session import session
from surefoot.runtime import exit_status, rescue_root
from surefoot.runtime.wording import quoted
from surefoot.storage import outages, retry

if TYPE_CHECKING:
    from surefoot.protection.sets.series import Series

T = TypeVar("T")


def save(
    given: object,
    work: Callable[[], T],
    write: Callable[[str], object],
    patterns: Sequence[str] | None = None,
) -> T:
    """`work` saves to the path `given`, and may be repeated. `write` saves to any other path."""
    text = destinations.local_text(given)
    if not text or outage.is_repeating():
        return work()
    path = os.path.abspath(text)
    if sets.is_inside(path) or sets.open_at(path):  # One rank's part is of no use by itself.
        return outage.outlast(path, work, writing=True)
    rescued = functools.cache(lambda: rescue.put_aside(path, write, patterns))

    def meanwhile() -> None:
        if where := rescued():
            session.report.warn(f"Until {quoted(path)} can be saved, a copy is at {quoted(where)}.")

    try:
        result = outage.outlast(path, work, writing=True, meanwhile=meanwhile)
    except SaveError as error:
        is_refused = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
        if retry.is_full(error) or is_refused:
            rescue.note_use(path)  # The storage answers, so the destination can be seen as it is.
        elif not outages.is_outage(error):
            raise  # Nothing could ever be taken back to a path that is wrong.
        if not (where := rescued()):
            raise
        raise rescue.telling(error, where).with_traceback(error.__traceback__) from error.__cause__
    rescue.forget(path)
    rescue.note_use(path)
    return result


def save_set(
    folder: Any,
    saver: str,
    write: Callable[[Any], T],
    *,
    files: Sequence[str],
    needs: Sequence[str],
    own: Sequence[str] = (),
    updates: Sequence[str] = (),
    in_place: bool = False,
    workers: sets.Workers = sets.ALONE,
    series: Series | None = None,
) -> T:
    """`write` is the library's call, and saves to the folder that it is given.

    One process's save is staged, unless it must be written `in_place`. See `sets.writing` and
    `sets.save_staged` for the other arguments. A set that is one of a `series` gets its room there.
    """

    def work() -> T:
        if series:
            workers.leaders(series.prepare)
        while True:
            try:
                return attempt()
            except SaveError as error:
                is_curable = workers is sets.ALONE and retry.is_full(error)
                if not (is_curable and series and series.make_room()):
                    raise

    def attempt() -> T:
        if workers is sets.ALONE and not in_place:
            return sets.save_staged(folder, saver, write, files=files, needs=needs, updates=updates)
        with sets.writing(folder, saver, files=files, own=own, needs=needs, workers=workers):
            return write(folder)

    # One rank cannot begin a collective call again, so each waits at the steps within it.
    return save(folder, work, write, files) if workers is sets.ALONE else work()


def load(given: object, work: Callable[[], T]) -> T:
    """`work` reads the path `given`, or looks in that folder, and may be repeated."""
    text = destinations.local_text(given)
    if not text or outage.is_repeating():
        return work()
    path = os.path.abspath(text)

    def after_taking_back() -> T:
        if rescue_root.is_in_use():  # The script may have mounted the storage itself.
            rescue.take_back(os.path.dirname(path))
            rescue.take_back(path)
        return work()

    with half_saved.explaining(path):
        result = outage.outlast(path, after_taking_back)
    rescue.note_use(path, is_save=False)
    return result


def open_again(name: str, mode: str, again: Callable[[], Any]) -> Any:
    """For an `open` that has met an outage. A file to be rewritten is rescued if that lasts."""
    try:
        return outage.outlast(name, again)
    except OSError as error:
        if "w" not in mode or not outages.is_outage(error):
            raise
        return _Doomed(os.path.abspath(name), error)


class _Doomed(io.BytesIO):
    """Takes what the script writes, and raises the error once that is safe."""

    def __init__(self, path: str, error: OSError) -> None:
        super().__init__()
        self.name, self._error = path, error

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        io.BytesIO.close(self) if error else self.close()

    def close(self) -> None:
        if self.closed:
            return

        def write(path: str) -> None:
            with self.getbuffer() as data, session.disk.create(path) as sink:
                sink.write(data)

        where = rescue.put_aside(self.name, write, None)
        super().close()
        failure = failures.refusal(self.name, self._error)
        raise (rescue.telling(failure, where) if where else failure) from self._error

    def __del__(self) -> None:
        try:
            self.close()
        except SaveError as error:  # The script has dropped the file, and cannot hear of it.
            session.report.error(str(error))
            exit_status.owe(object())
