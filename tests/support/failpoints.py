"""The points inside Surefoot at which a test may watch, delay or break a call.

A test names the point, so only this table follows a rename. Each function takes a `monkeypatch`,
which a child process may leave out.
"""

import os
import pkgutil

_POINTS = {
    # The system's calls, which take paths
    "open to read": "storage.local:SYSTEM.open_existing",
    "open to write": "storage.local:SYSTEM.open_new",
    "list folder": "storage.local:SYSTEM.scan",
    "stat": "storage.local:SYSTEM.stat",
    "rename": "storage.local:SYSTEM.rename",
    "remove": "storage.local:SYSTEM.remove",
    "make folder": "storage.local:SYSTEM.make_folder",
    "remove folder": "storage.local:SYSTEM.remove_folder",
    "flush file": "storage.local:SYSTEM.flush_file",
    "flush folder": "storage.local:SYSTEM.flush_folder",
    "free space": "storage.local:SYSTEM.free_space",
    "find holders": "storage.local:SYSTEM.holders_of",
    "ask the restart manager": "storage.local:SYSTEM._holders_of_any",  # on Windows
    "flush descriptor": "storage.descriptors:flush_descriptor",
    "hard link": "storage.file_kinds:hard_link",
    "find other disks": "storage.file_kinds:other_disks",
    "reserve space": "storage.direct:_reserve",
    "host name": "storage.processes:host",
    # A store's calls, which take names
    "store: stat": "storage.local:LocalStore.stat",
    "store: list": "storage.local:LocalStore.list",
    "store: read": "storage.local:LocalStore.read_into",
    "store: read from the disk": "storage.local:LocalStore._read",
    "store: read along": "storage.local:LocalStore.read_along",
    "store: rename": "storage.local:LocalStore.rename",
    "store: delete": "storage.local:LocalStore.delete",
    "store: flush": "storage.local:LocalStore.flush",
    "bucket: read": "storage.bucket:BucketStore.read_into",
    # The steps of a save, a load and a copy
    "snapshot an array": "state.sources:ArraySource.copy",
    "save": "run.committer:Committer.save",
    "checksum a tensor": "formats.native:crc32c",
    "build the index": "codec.table:build",
    "leader decides": "run.workers.leader:Leader._decide",
    "check before loading": "formats.bundle.reader:BundleReader.check",
    "fill the targets": "formats.bundle.reader:BundleReader.read_into",
    "copy a checkpoint": "catalog.copy:Copier.checkpoint",
    "copy a file": "catalog.copy:_copy",
    "send heartbeats": "run.workers.team:Team.heartbeats",
    "find the local path": "protection.destinations:local_text",
    "probe the storage": "protection.session:session.backlog._answers",
    "save through memory": "protection.hooks.tensorflow.savers:_write_through_memory",
    "count a save": "protection.session:session.report.saved",
    "restore a mirrored folder": "protection.mirror.restore:restore",
    "find adapted layers": "state.frameworks.keras.adapted_state:is_adapted",
}


def locate(path):
    """The owner and the name of `module:attribute`, where the module is one of Surefoot's."""
    module, attributes = path.split(":")
    owner, _, name = attributes.rpartition(".")
    return pkgutil.resolve_name(f"surefoot.{module}:{owner}"), name


def intercept(point, stand_in, monkeypatch=None):
    """Calls `stand_in(real, *arguments)` instead. If `real` is a method, it is bound."""
    owner, name = locate(_POINTS[point])
    real = getattr(owner, name)

    def method(self, *arguments, **options):
        return stand_in(real.__get__(self), *arguments, **options)

    def function(*arguments, **options):
        return stand_in(real, *arguments, **options)

    assign = monkeypatch.setattr if monkeypatch else setattr
    assign(owner, name, method if isinstance(owner, type) else function)


def replace(point, stand_in, monkeypatch=None):
    """Calls `stand_in(*arguments)` instead."""
    intercept(point, lambda _, *arguments, **options: stand_in(*arguments, **options), monkeypatch)


def before(point, action, monkeypatch=None):
    """Calls `action(*arguments)` first. It may wait or raise."""

    def call(real, *arguments, **options):
        action(*arguments)
        return real(*arguments, **options)

    intercept(point, call, monkeypatch)


def die_at(point, when=lambda *arguments: True, status=9):
    before(point, lambda *arguments: when(*arguments) and os._exit(status))
