"""`tf.io.gfile`, and with it TensorFlow's state file, pruning, Estimator, the tuner and the hub.

All of them reach the disk through one compiled module, which `file_io` looks up on every call.
"""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from surefoot.errors import SaveError, SurefootError
from surefoot.protection import destinations, disposal, failures, outage, patch
from surefoot.protection.session import session
from surefoot.protection.stage import recovery, renames, transaction
from surefoot.runtime.wording import cause, quoted, remedy
from surefoot.storage import FileInfo, private_names, retry
from surefoot.storage.file_kinds import is_placeholder, is_special

_ERRORS = {
    errno.ENOENT: "NotFoundError",
    errno.EEXIST: "AlreadyExistsError",
    errno.EACCES: "PermissionDeniedError",
    errno.EPERM: "PermissionDeniedError",
    errno.EROFS: "PermissionDeniedError",
    errno.ENOSPC: "ResourceExhaustedError",
    errno.EDQUOT: "ResourceExhaustedError",
    errno.ETIMEDOUT: "DeadlineExceededError",
    errno.EXDEV: "UnimplementedError",
    **dict.fromkeys([errno.EMFILE, errno.ENFILE, errno.ENOMEM], "ResourceExhaustedError"),
    **dict.fromkeys([errno.EINVAL, errno.ENAMETOOLONG], "InvalidArgumentError"),
    **dict.fromkeys([errno.EIO, errno.ESTALE, errno.ELOOP], "UnknownError"),
}


@patch.on_import("tensorflow.python.lib.io.file_io", protects="tf.io.gfile and the state file")
def _file_io(module: ModuleType) -> None:
    original = module._pywrap_file_io
    for name in vars(_FileSystem):
        if name[0].isupper():
            getattr(original, name)
    vars(module)["_pywrap_file_io"] = _FileSystem(original)


def errors() -> Any:
    return sys.modules["tensorflow.python.framework.errors_impl"]


def own_error(error: OSError, message: str = "") -> Exception:
    """What TensorFlow raises when the system gives it that error."""
    kind = getattr(errors(), _ERRORS.get(error.errno or 0, "FailedPreconditionError"))
    own: Exception = kind(None, None, message or str(error))
    return own


def _local(path: Any, *, writing: bool = False) -> str | None:
    """None for what is left to TensorFlow: a URL, or a path that the system refuses."""
    if not (text := destinations.local_text(destinations.respelt(path))):
        return None
    whole = destinations.absolute(text)

    def look() -> None:
        if writing:
            session.disk.require_mount(whole)
        session.disk.find(whole)

    try:
        outage.outlast(whole, look)
    except OSError as error:
        if retry.is_refusal(error):
            return None
        raise
    return whole


@contextlib.contextmanager
def _as_tensorflow_error(action: str, path: str) -> Iterator[None]:
    """Callers catch TensorFlow's own classes, and the hub's lock depends on which."""
    try:
        with failures.failing_as(own_error):
            yield
    except SaveError:
        raise
    except OSError as error:
        message = f"Cannot {action} {quoted(path)}: {cause(error)}"
        advice = "" if isinstance(error, SurefootError) else remedy(error, "")
        raise own_error(error, f"{message}. {advice}" if advice else message) from None


def _raising_as_tensorflow(method: Callable[..., Any]) -> Callable[..., Any]:
    def translated(self: Any, path: Any, *rest: Any) -> Any:
        with _as_tensorflow_error("use", destinations.local_text(path) or ""):
            return method(self, path, *rest)

    return translated


def _fail(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def _entry(path: Any) -> FileInfo | None:
    """TensorFlow takes any error for absence, so its "not there" is checked with this."""
    return session.disk.find(whole) if (whole := _local(path)) else None


def _exists(path: str, *, through_links: bool = False) -> bool:
    disk = session.disk
    if recovery.staged_version(path, pin=False):
        return True
    is_there = disk.find(path) or (not through_links and disk.is_link(path))
    return bool(is_there) and not disposal.is_deleted(path)


def matching(folder: str, accept: Callable[[str], object]) -> list[str]:
    """The paths in a folder whose name is to be taken literally."""
    whole = destinations.absolute(folder or ".")
    names = filter(accept, session.disk.names(whole))
    found = (name for name in names if not disposal.is_hidden(os.path.join(whole, name)))
    return [os.path.join(folder, name) for name in found]


class _FileSystem:
    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def _newest(self, path: Any, *, pin: bool = True) -> Any:
        if not (whole := _local(path)):
            return path
        if not session.disk.is_folder(whole):
            recovery.recover(os.path.dirname(whole))
            staged = recovery.staged_version(whole, pin=pin)
            if staged and session.disk.find(staged):  # and not a checkpoint's prefix
                return staged
        if disposal.is_deleted(whole):
            with _as_tensorflow_error("find", whole):
                raise _fail(errno.ENOENT)
        return destinations.respelt(path)

    def _past_holders(self, path: str, call: Callable[[], Any]) -> Any:
        """TensorFlow's class and words for a held file differ between versions."""
        disk, failures = session.disk, []

        def attempt() -> Any:
            try:
                return call()
            except (errors().OpError, UnicodeDecodeError) as error:  # Windows' words may be ANSI.
                failures.append(error)
                entry = disk.find(path)
                other = isinstance(error, (errors().NotFoundError, errors().ResourceExhaustedError))
                if not entry or entry.is_folder or disk.is_read_only(path) or other:
                    raise
                raise _fail(errno.EBUSY) from None

        try:
            return disk.retrying(path, attempt)
        except OSError as error:
            if error.errno != errno.EBUSY or not failures:
                raise
            raise _StillHeldError(failures[-1]) from None

    @_raising_as_tensorflow
    def FileExists(self, path: Any) -> Any:
        with session.backlog.lock if session.backlog.jobs else contextlib.nullcontext():
            newest = self._newest(path, pin=False)
            try:
                return self._original.FileExists(newest)
            except errors().NotFoundError:
                if not _entry(newest):
                    raise

    @_raising_as_tensorflow
    def Stat(self, path: Any) -> Any:
        with session.backlog.lock if session.backlog.jobs else contextlib.nullcontext():
            return self._original.Stat(self._newest(path, pin=False))

    def IsDirectory(self, path: Any) -> Any:
        """Raises `PathError`, since `isdir` would turn TensorFlow's own errors into False."""
        with recovery.as_path_error(destinations.local_text(path) or ""):
            if whole := _local(path):
                return session.disk.is_folder(whole) and not disposal.is_deleted(whole)
        return self._original.IsDirectory(path)

    @_raising_as_tensorflow
    def BufferedInputStream(self, path: Any, *rest: Any) -> Any:
        if not (whole := _local(path)):
            return self._original.BufferedInputStream(path, *rest)

        def open_newest() -> Any:
            with session.backlog.lock:
                return self._original.BufferedInputStream(self._newest(path, pin=False), *rest)

        try:
            return self._past_holders(whole, open_newest)
        except _StillHeldError as held:
            raise held.error from None

    @_raising_as_tensorflow
    def GetChildren(self, path: Any) -> Any:
        whole, names = _local(path), self._original.GetChildren(destinations.respelt(path))
        if not whole:
            return names
        names = names or session.disk.names(whole)  # TensorFlow ignores errors in a listing.
        return [n for n in names if not disposal.is_hidden(os.path.join(whole, os.fsdecode(n)))]

    @_raising_as_tensorflow
    def GetMatchingFiles(self, pattern: Any) -> Any:
        if not (text := destinations.local_text(destinations.respelt(pattern, is_pattern=True))):
            return self._original.GetMatchingFiles(pattern)
        folder, name = os.path.split(text)
        recovery.recover(destinations.absolute(folder or "."))
        if "[" in text and _entry(text):
            found: list[Any] = [text]
        elif "[" in folder and (entry := _entry(folder)) and entry.is_folder:
            return matching(folder, lambda each: fnmatch.fnmatchcase(each, name))
        else:
            found = self._original.GetMatchingFiles(os.fsencode(text))
            if not found and _entry(text):
                found = [text]
        return [each for each in found if not _is_hidden(os.fsdecode(each))]

    @_raising_as_tensorflow
    def CreateDir(self, path: Any) -> Any:
        return self._original.CreateDir(self._new_folder(path))

    @_raising_as_tensorflow
    def RecursivelyCreateDir(self, path: Any) -> Any:
        return self._original.RecursivelyCreateDir(self._new_folder(path))

    def _new_folder(self, path: Any) -> Any:
        if not (whole := _local(path, writing=True)):
            return path
        disposal.revive_folder(whole)
        exists = session.disk.is_folder(whole)
        return destinations.respelt(path) if exists else destinations.checked(path)

    @_raising_as_tensorflow
    def WritableFile(self, path: Any, mode: bytes) -> Any:
        """Writes in place, as a log needs, unless a holder forbids that."""
        if not (whole := _local(path, writing=True)) or is_special(whole):
            return self._original.WritableFile(path, mode)
        appending = b"a" in mode and not disposal.is_deleted(whole)
        newest = recovery.staged_version(whole)
        if not newest and not disposal.is_deleted(whole):
            with contextlib.suppress(_StillHeldError):
                spelt = destinations.respelt(path)
                return self._past_holders(whole, lambda: self._original.WritableFile(spelt, mode))
        return _StagedFile(self._original, whole, mode, (newest or whole) if appending else None)

    @_raising_as_tensorflow
    def CopyFile(self, source: Any, target: Any, overwrite: bool) -> Any:
        source, whole = self._newest(source), _local(target, writing=True)
        disk = session.disk
        if not whole or disk.is_folder(whole) or disk.is_link(whole) or is_special(whole):
            return self._original.CopyFile(source, target, overwrite)
        refused = (not overwrite and _exists(whole)) or disk.is_read_only(whole)
        in_place = is_placeholder(whole) and not recovery.staged_version(whole, pin=False)
        if refused or in_place or not disk.find(whole):
            return self._original.CopyFile(source, destinations.respelt(target), overwrite)

        def copy(to: Any) -> None:
            self._original.CopyFile(source, to, True)

        transaction.save(
            whole,
            lambda stage: copy(stage.staged(stage.subject)),
            lambda: copy(destinations.respelt(target)),
            saver=None,
            measure=lambda: self._original.Stat(source).length,
            lone_file=True,
        )

    @_raising_as_tensorflow
    def RenameFile(self, source: Any, target: Any, overwrite: bool) -> Any:
        old, new, disk = _local(source), _local(target, writing=True), session.disk
        if not (old and new and disk.is_folder(disk.folder_of(new))):
            return self._original.RenameFile(source, target, overwrite)
        with _as_tensorflow_error(f"rename {quoted(old)} to", new):
            if not overwrite and _exists(new, through_links=True):
                raise _fail(errno.EEXIST)
            if not _exists(old):
                raise _fail(errno.ENOENT)
            if disk.is_real_folder(old):
                try:
                    renames.rename_folder(old, new)
                except OSError:
                    if not overwrite and _exists(new):  # Another process was quicker.
                        raise _fail(errno.EEXIST) from None
                    raise
            elif disk.is_real_folder(new):
                raise _fail(errno.EISDIR)
            elif staged := recovery.staged_version(old):
                with transaction.staged(new, lone_file=True) as stage:
                    disk.copy(staged, stage.staged(stage.subject))
                self.DeleteFile(old)
            else:
                renames.rename(old, new)

    @_raising_as_tensorflow
    def DeleteFile(self, path: Any) -> Any:
        whole, disk = _local(path), session.disk
        if not whole or (disk.is_real_folder(whole)):
            return self._original.DeleteFile(path)
        with _as_tensorflow_error("delete", whole), session.backlog.lock:
            if not _exists(whole):
                raise _fail(errno.ENOENT)
            transaction.withdraw(whole)
            if recovery.is_named_by_stale_state(whole):
                disposal.delete_later(whole, lambda: recovery.is_named_by_stale_state(whole))
            else:
                disposal.delete(whole, patient=not session.backlog.jobs)

    @_raising_as_tensorflow
    def DeleteRecursively(self, path: Any) -> Any:
        whole, disk = _local(path), session.disk
        if not whole or not (disk.find(whole) or disk.is_link(whole)):
            return self._original.DeleteRecursively(path)
        with _as_tensorflow_error("delete", whole), session.backlog.lock:
            transaction.withdraw(whole)
            if disk.is_real_folder(whole):
                disposal.delete_tree(whole)
            else:
                disposal.delete(whole, patient=True)


def _is_hidden(match: str) -> bool:
    if private_names.PRIVATE in match and not transaction.is_staged(os.path.dirname(match)):
        return private_names.is_private(os.path.basename(match))
    return bool(session.backlog.jobs) and disposal.is_deleted(destinations.absolute(match))


class _StillHeldError(Exception):
    def __init__(self, error: Exception) -> None:
        self.error = error


class _StagedFile:
    """Stands in for TensorFlow's `WritableFile`, and is published when it is closed."""

    def __init__(self, original: Any, path: str, mode: bytes, beginning: str | None) -> None:
        self._path, self._file, self._staging = path, None, contextlib.ExitStack()
        with _as_tensorflow_error("write", path), contextlib.ExitStack() as stack:
            stage = stack.enter_context(transaction.staged(path, lone_file=True))
            if beginning:
                session.disk.copy(beginning, stage.staged(stage.subject))
            self._file = original.WritableFile(stage.staged(stage.subject), mode)
            self._staging = stack.pop_all()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with _as_tensorflow_error("write", self._path), self._staging:
                file.close()

    __del__ = close  # `GFile(path, "w").write(text)` relies on it.
