"""The mirror itself, which may be out of reach when a run opens, and at any time after."""

from __future__ import annotations

import contextlib
import errno
import re
from collections.abc import Callable, Iterator

from surefoot.catalog import collect, commit, mirror_record, names
from surefoot.catalog.copy import Copier
from surefoot.catalog.entries import Entry, Scan
from surefoot.catalog.retention import Keep
from surefoot.catalog.scan import Catalog
from surefoot.codec.manifest import Manifest
from surefoot.errors import PathError
from surefoot.formats.base import Listing
from surefoot.formats.bundle import PENDING
from surefoot.formats.native import Name
from surefoot.run.destination import check_store
from surefoot.run.housekeeping import Housekeeper
from surefoot.run.room import Room
from surefoot.runtime.wording import quoted
from surefoot.state import Captured
from surefoot.storage import Store, local, open_store, paths, private_names, retry
from surefoot.storage.paths import PathArgument
from surefoot.storage.protocol import failure

_STAGED_COPY = re.compile(rf"\.(ckpt\.\d+\.\w+-\d+)\..*{re.escape(private_names.STAGED)}")


class MirrorFolder:
    """It is not for two threads at once, except for `path`, `last_scan` and `highest_commit`."""

    def __init__(self, path: PathArgument, home: Scan, writer: str, keep: Keep | None) -> None:
        """Touches no storage. `home` is the scan that the run made of its own folder."""
        url = paths.bucket_url(path, writing=True)
        windows = local.SYSTEM.windows
        self.path = str(url) if url else paths.resolve(path, windows=windows, writing=True)
        self.mount: str | None = None
        self.last_scan: Scan | None = None
        self._is_bucket = bool(url)
        self._home, self._writer, self._keep = home, writer, keep
        self._store: Store | None = None
        self._opened: tuple[Catalog, Housekeeper] | None = None
        self._has_begun = False
        self._newest: commit.Saved | None = None  # the last that this run has put there, verified

    @property
    def highest_commit(self) -> int:
        """As of the last look."""
        return self.last_scan.highest_commit if self.last_scan else 0

    @property
    def catalog(self) -> Catalog:
        return self._open()[0]

    def check(self) -> list[str]:
        """Raises `PathError` unless copies can be made there. Returns warnings."""
        checked = check_store(self._reach())
        self.last_scan = checked.scan
        return [str(concern) for concern in checked.concerns]

    def scan(self, *, thorough: bool = True) -> Scan:
        self.last_scan = scan = self.catalog.scan(indexes=thorough, activity=thorough)
        return scan

    def inherit(self, *scans: Scan) -> None:
        """What is in either place by now is an earlier run's, and not a second writer's."""
        self._open()[1].inherit(max(scans, key=lambda scan: scan.highest_commit))

    def receive(self, entry: Entry, there: Scan, *, is_newest: bool) -> None:
        """Copies one of the run's own folder's checkpoints, and reads the copy back."""
        assert entry.name
        store, source = there.listing.store, entry.reference.store
        self._begin()
        # A mount that cannot rename may have been cut off in the middle of the index.
        torn = [e.reference for e in there.checkpoints if e.prefix == entry.prefix]
        collect.apply(store, map(collect.removal, torn))
        collect.apply(store, collect.interrupted_copies(there.listing, entry.sizes))
        self._making_room(
            entry.name,
            entry.about,
            entry.size,
            lambda: Copier(source, Listing(store)).checkpoint(entry),
        )
        if is_newest:
            self.adopt(entry)

    def adopt(self, entry: Entry) -> None:
        """Lets pruning go by a checkpoint that this run has copied there."""
        copy = entry.reference._replace(store=self.catalog.store)
        time = copy.store.stat(copy.index_file).modified
        self._newest = commit.Saved(copy, entry.about, None, time)

    def save(self, name: Name, captured: Captured, about: Manifest, size: int) -> commit.Saved:
        """Commits a checkpoint there, in place of the run's own folder."""
        target = name.at(self.catalog.store)

        def write() -> None:
            self._newest = commit.save(
                self.catalog,
                target,
                about,
                lambda: commit.write_alone(target, captured.tensors, captured.tree),
            )

        self._begin()
        self._making_room(name, about, size, write)
        assert self._newest
        return self._newest

    def tidy(self, there: Scan) -> None:
        """Updates the state file and prunes, as a commit does in the run's own folder."""
        if self._newest:
            self._open()[1].after_commit(self._newest, there.state)
            self.last_scan = scan = self.catalog.last_scan or there
            with contextlib.suppress(PathError):
                collect.apply(scan.listing.store, [*_abandoned_copies(scan)])

    def withdraw(self) -> None:
        if self._has_begun:
            self._open()[1].withdraw()
            self._has_begun = False

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._open()[1].begin()

    def _making_room(
        self, name: Name, about: Manifest, size: int, write: Callable[[], object]
    ) -> None:
        try:
            write()
        except OSError as error:
            room, shared = Room(self.catalog, self._writer, self._keep), self._open()[1].is_shared
            if not (
                retry.is_full(error) and room.make(name, about, size, resumed=None, shared=shared)
            ):
                raise
            write()

    def _open(self) -> tuple[Catalog, Housekeeper]:
        if not self._opened:
            store = self._reach()
            scan = self.last_scan or Catalog(store).scan(indexes=False, activity=False)
            catalog = Catalog(store, self._writer, scan)
            latest = max(scan, self._home, key=lambda each: each.highest_commit)
            self._opened = catalog, Housekeeper(catalog, latest, self._writer, self._keep)
        return self._opened

    def _reach(self) -> Store:
        """A store knows the mount that it was opened on, so none is kept until that is right."""
        if not self._store:
            store, home = open_store(self.path, writing=True), self._home.listing.store
            if store.identity().startswith(home.identity()):
                relation = "is" if store.identity() == home.identity() else "is inside"
                raise PathError(
                    f"Cannot mirror to {quoted(self.path)}: that {relation} the run's own folder, "
                    f"{quoted(home.locate())}, and would be lost with it.",
                    path=self.path,
                    remedy="Choose a folder on other storage, or a bucket.",
                )
            if not self._is_bucket:
                self.mount = local.SYSTEM.mount_of(local.SYSTEM.resolve(self.path)).point
                self._refuse_bare_mount_point(store, home)
            self._store = store
        return self._store

    def _refuse_bare_mount_point(self, store: Store, home: Store) -> None:
        """The system knows only the usual mount points, but an earlier run has seen this one."""
        if not (found := mirror_record.read(home)):
            return
        file, (path, mount, _) = found
        if path == self.path and len(mount or "") > len(self.mount or "") and not store.list():
            raise failure(
                errno.ENOTCONN,
                f"The storage that was mounted at {quoted(mount)} is no longer there",
                "Mount it again or, if the mirror is now meant to be a plain folder, delete "
                f"{quoted(home.locate(names.private(file)))}.",
            )


def _abandoned_copies(scan: Scan) -> Iterator[collect.Removal]:
    """A copy's mark stands until it is whole, or until the collector has found it abandoned."""
    for match in filter(None, map(_STAGED_COPY.fullmatch, scan.other_files)):
        if not scan.listing.find(match[1] + PENDING):
            yield collect.leftover(match[0])
