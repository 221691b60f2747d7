"""A disk in memory that fails, crashes and forgets. The real `LocalStore` runs on top of it."""

import copy
import errno
import io
import os
import re

from surefoot.storage import FileInfo
from surefoot.storage.system import Mount, System

WRITING_OPERATIONS = {"open_new", "write", "flush", "rename", "remove", "make_folder"}


class Crash(BaseException):
    """The machine or the process stops here."""


def os_error(code, path=None):
    return OSError(code, os.strerror(code), path)


class File:
    def __init__(self, modified):
        self.modified = modified
        self.data = bytearray()
        self.flushed = b""
        self.holders = []  # for each handle of another process, whether it shares delete
        self.delete_pending = False


class Directory:
    def __init__(self):
        self.entries = {}
        self.flushed = {}


class NewFile:
    def __init__(self, disk, path, file):
        self.disk, self.path, self.file = disk, path, file

    def write(self, data):
        self.disk.operate("write", self.path)
        count = min(len(data), self.disk.largest_write, self.disk.room())
        if not count:
            raise os_error(errno.ENOSPC, self.path)
        if not self.disk.discards_writes(self.path):
            self.file.data += data[:count]
        return count

    def finish(self, flush):
        if flush:
            self.disk.operate("flush", self.path)
            self.file.flushed = bytes(self.file.data)
            if self.disk.windows:  # NTFS's journal is written up to this point.
                for node in self.disk.nodes(Directory):
                    node.flushed = dict(node.entries)

    def close(self):
        pass


class SimulatedDisk(System):
    """`before(operation, path)` is called ahead of every operation, and may raise.

    With `windows`, it has the rules that Wine lacks: 260 characters without the `\\\\?\\` prefix,
    no colon in a name, no flushing of folders, and error 5 on a name whose delete is pending.
    """

    def __init__(self, *, windows=False):
        self.windows = windows
        self.root = Directory()
        self.before = lambda operation, path: None
        self.discards_writes = lambda path: False
        self.log = []
        self.capacity = 1 << 40
        self.largest_write = 1 << 40
        self.crashed = False
        self.clock = 0.0  # It moves only when a test moves it.
        if windows:
            self.root.entries = {"C:": Directory(), "UNC": Directory()}
            self.root.flushed = dict(self.root.entries)

    def operate(self, operation, path):
        if self.crashed:
            raise os_error(errno.ENODEV, path)  # Nothing waits for this error to pass.
        self.log.append((operation, path))
        try:
            self.before(operation, path)
        except Crash:
            self.crashed = True
            raise

    def fail_at(self, number, error):
        """Raises `error` in place of the operation that is `number` from now."""
        target = len(self.log) + number + 1

        def before(operation, path):
            if len(self.log) == target:
                raise error

        self.before = before

    def restarted(self, survives):
        """The disk after a crash. `survives()` decides each thing that was not flushed."""
        self.crashed = True
        after = type(self)(windows=self.windows)
        after.root, after.clock = copy.deepcopy(self.root), self.clock
        journal_survives = survives()  # NTFS never reorders changes to names.
        name_survives = (lambda: journal_survives) if self.windows else survives

        def settle(node):
            if isinstance(node, File):
                if node.data != node.flushed and not survives():
                    half = len(node.data) // 2
                    torn = node.data[:half] + (bytes(len(node.data) - half) if survives() else b"")
                    node.data = torn if survives() else bytearray(node.flushed)
                # A pending delete lives only in memory, so the file is back after a power cut.
                node.flushed, node.holders, node.delete_pending = bytes(node.data), [], False
                return
            for name in sorted({*node.entries, *node.flushed}):
                if node.entries.get(name) is not node.flushed.get(name) and not name_survives():
                    node.entries.pop(name, None)
                    if name in node.flushed:
                        node.entries[name] = node.flushed[name]
            node.flushed = dict(node.entries)
            for child in node.entries.values():
                settle(child)

        settle(after.root)
        return after

    def nodes(self, kind, node=None):
        node = node or self.root
        if isinstance(node, kind):
            yield node
        for child in getattr(node, "entries", {}).values():
            yield from self.nodes(kind, child)

    def room(self):
        return max(0, self.capacity - sum(len(file.data) for file in self.nodes(File)))

    def find(self, path):
        directory, name = self._parent(path)
        if name and name not in directory.entries:
            raise os_error(errno.ENOENT, path)
        return directory.entries[name] if name else directory

    def hold(self, path, *, shares_delete=False):
        """Opens a file as another process would, under Windows' or SMB's sharing rules."""
        self.find(path).holders.append(shares_delete)

    def release_all(self):
        for directory in list(self.nodes(Directory)):
            for name, node in list(directory.entries.items()):
                if isinstance(node, File):
                    node.holders.clear()
                    if node.delete_pending:
                        del directory.entries[name]

    def _parent(self, path):
        parts = path.split("/")
        if self.windows:
            if not path.startswith("\\\\?\\") and len(path) >= 260:
                raise os_error(errno.ENOENT, path)
            parts = re.sub(r"^\\\\(?!\?)", r"UNC\\", path).removeprefix("\\\\?\\").split("\\")
            if any(re.search(r'[<>:"|?*/]', part) for part in parts[1:]):
                raise os_error(errno.EINVAL, path)
        *above, name = [part for part in parts if part] or [""]
        directory = self.root
        for part in above:
            if part not in directory.entries:
                raise os_error(errno.ENOENT, path)
            directory = directory.entries[part]
            if isinstance(directory, File):
                raise os_error(errno.ENOENT if self.windows else errno.ENOTDIR, path)
        return directory, name

    def _file(self, path):
        file = self.find(path)
        if isinstance(file, Directory):
            raise os_error(errno.EISDIR, path)
        if file.delete_pending:
            raise os_error(errno.EACCES, path)
        return file

    def _add(self, path, node):
        directory, name = self._parent(path)
        if name in directory.entries or not name:
            pending = getattr(directory.entries.get(name), "delete_pending", False)
            raise os_error(errno.EACCES if pending else errno.EEXIST, path)
        directory.entries[name] = node
        return node

    def open_existing(self, path):
        self.operate("open_existing", path)
        return io.BytesIO(self._file(path).data)

    def open_new(self, path, size):
        self.operate("open_new", path)
        return NewFile(self, path, self._add(path, File(self.clock)))

    def make_folder(self, path):
        self.operate("make_folder", path)
        self._add(path, Directory())

    def rename(self, source, target):
        self.operate("rename", target)
        directory, name = self._parent(target)
        replaced = name in directory.entries and self._file(target)
        is_folder = isinstance(self.find(source), Directory)
        if not (is_folder or all(self._file(source).holders)) or (replaced and replaced.holders):
            raise os_error(errno.EACCES, target)
        old_directory, old_name = self._parent(source)
        directory.entries[name] = old_directory.entries.pop(old_name)

    def remove(self, path):
        self.operate("remove", path)
        file = self._file(path)
        if not all(file.holders):
            raise os_error(errno.EACCES, path)
        if file.holders:
            file.delete_pending = True
        else:
            directory, name = self._parent(path)
            del directory.entries[name]

    def remove_folder(self, path):
        self.operate("remove_folder", path)
        if self.find(path).entries:
            raise os_error(errno.ENOTEMPTY, path)
        directory, name = self._parent(path)
        del directory.entries[name]

    def flush_file(self, path):
        NewFile(self, path, self._file(path)).finish(flush=True)

    def names(self, path):
        return list(self.scan(path))

    def resolve(self, path):
        return path

    def mount_of(self, path):
        return Mount("/")

    def unmounted(self, path, mount):
        return None

    def is_link(self, path):
        return False

    def is_read_only(self, path):
        return False

    def flush_folder(self, path):
        if not self.windows:
            self.operate("flush_folder", path)
            directory = self.find(path)
            directory.flushed = dict(directory.entries)

    def scan(self, path):
        self.operate("scan", path)
        directory = self.find(path)
        if isinstance(directory, File):
            raise os_error(errno.ENOTDIR, path)
        return {name: self._entry(node) for name, node in directory.entries.items()}

    def stat(self, path):
        self.operate("stat", path)
        return self._entry(self.find(path))

    def _entry(self, node):
        return (
            FileInfo(len(node.data), node.modified)
            if isinstance(node, File)
            else FileInfo(0, 0.0, True)
        )

    def free_space(self, path):
        return self.room()

    def holders(self, path):
        return ("viewer.exe (pid 77)",) if getattr(self.find(path), "holders", None) else ()
