"""`cp`: copies that are verified before they count, and that never replace different data."""

import contextlib
import dataclasses
import errno
from collections.abc import Iterator

from surefoot._text import cause, quoted, remedy
from surefoot.codec import state_file
from surefoot.commands import pointers, transfer, walking
from surefoot.commands.inventory import Inventory, Item, nothing_at, spared_in_turn
from surefoot.commands.progress import Progress
from surefoot.errors import DamagedError, NotFoundError, PathError, SaveError, SurefootError
from surefoot.records.counts import counts_in
from surefoot.run import destination, finding, housekeeping, names, reading
from surefoot.run.bundle_reader import BundleReader
from surefoot.run.checkpoint import Location
from surefoot.run.folder import Folder
from surefoot.storage import Store, is_bucket, local, open_store, paths, write_bytes


@dataclasses.dataclass
class Copied:
    source: str
    destination: str
    copied: list[str] = dataclasses.field(default_factory=list)  # checkpoints, by their new paths
    present: list[str] = dataclasses.field(default_factory=list)  # those that were there already
    other_files: int = 0
    bytes: int = 0
    left_out: list[str] = dataclasses.field(default_factory=list)  # on purpose, by their paths
    problems: list[str] = dataclasses.field(default_factory=list)


def copy(source_path: str, target_path: str, progress: Progress) -> Copied:
    source, target = open_store(source_path), open_store(target_path, writing=True)
    one = None
    if not Folder(source).entries:
        found = finding.resolve(source_path)
        if not (isinstance(found, Location) or Folder(found).entries):
            raise nothing_at(source, "folder or checkpoint")
        one = found if isinstance(found, Location) else None
        source = found.store if isinstance(found, Location) else source.parent()[0]
    inside, outside = walking.identity(target), walking.identity(source)
    if inside == outside or (inside.startswith(outside) and not one):
        raise PathError(
            f"Cannot copy {quoted(source.locate())} into itself. Choose a folder outside it."
        )
    result = Copied(source.locate(one.prefix if one else ""), target.locate())
    if one:
        inventory = Inventory(source)
        jobs = [_Job(inventory, [inventory.describe(one)], target, result, progress)]
    else:
        jobs = list(_jobs_below(source, target, result, progress))
    for job in jobs:  # First, lest two different runs end up mixed.
        job.refuse_other_checkpoints()
    destination.check_store(target)
    for job in jobs:
        job.run(whole_folder=not one)
    return result


def _jobs_below(
    source: Store, target: Store, result: Copied, progress: Progress
) -> Iterator["_Job"]:
    found = list(walking.folders(source, lambda _, error: result.problems.append(str(error))))
    visited = {each.store.locate() for each in found}
    for each in found:
        below = each.store.locate()[len(source.locate()) :]
        below = (below.replace("\\", "/") if _is_on_windows(source) else below).strip("/")
        try:
            _require_nameable(target, below)
        except PathError as error:
            result.problems.append(str(error))
            continue
        own = set(each.own_items)
        folders = [n for n, e in each.folder.entries.items() if e.is_folder and n != names.PRIVATE]
        result.left_out += sorted(set(map(each.store.locate, folders)) - visited)
        result.left_out += [item.path for item in each.by_age if item.unfinished or item not in own]
        result.left_out += [item.path for item in each.without_index]
        # The order may rest on the files' times, which a copy does not keep.
        items = [item for item in each.by_age if item in own]
        yield _Job(each, items, target.child(below) if below else target, result, progress)


def _is_on_windows(store: Store) -> bool:
    return local.SYSTEM.windows and not is_bucket(store)


def _require_nameable(target: Store, relative: str) -> None:
    """In a name from a bucket, Windows would take a colon for a drive or for a hidden stream."""
    for name in relative.split("/") if _is_on_windows(target) else ():
        if "\\" in name or paths.windows_name_problem(name):
            raise PathError(
                f"{quoted(relative)} was not copied, as Windows cannot have that name. Rename it."
            )


class _Job:
    """One folder's part of a copy."""

    def __init__(
        self,
        source: Inventory,
        items: list[Item],
        target: Store,
        result: Copied,
        progress: Progress,
    ) -> None:
        self._inventory = source
        self._items = [item for item in items if not item.unfinished]
        self._source = progress.watching(source.store)
        self._target = target
        self._before = Inventory(target)
        self._there = self._before.folder.entries
        self._result = result
        self._progress = progress

    def refuse_other_checkpoints(self) -> None:
        """Another run's folder would resume from whichever of the two had saved more often."""
        ours, theirs = (
            {item.about.history for item in each.own_items if not item.problem}
            for each in (self._inventory, self._before)
        )
        if ours and theirs and ours.isdisjoint(theirs):
            raise PathError(
                f"{quoted(self._target.locate())} holds the checkpoints of another run, so nothing "
                "was copied. Name a folder of its own for the copy."
            )
        for item in self._items:
            index = item.location.first_file
            if index in self._there and not item.problem and not self._is_there(index):
                raise self._conflict(index)

    def run(self, *, whole_folder: bool) -> None:
        transfer.clear_interrupted(self._before.folder, self._inventory.folder.entries)
        arrived = []
        with contextlib.closing(spared_in_turn(self._inventory.store, self._items)) as items:
            for item in items:
                with self._noting_problems(item.prefix):
                    self._copy_checkpoint(item)
                    arrived.append(item.prefix)
        if whole_folder:
            self._result.problems += self._inventory.lost()
            for file in self._other_files():
                with self._noting_problems(file):
                    self._copy_other(file)
        if arrived and (self._inventory.state or not pointers.needs_none(self._inventory)):
            with self._noting_problems(state_file.NAME):
                self._point_to(arrived, whole_folder)

    def _copy_checkpoint(self, item: Item) -> None:
        if item.problem:
            raise DamagedError(item.problem)
        index, there = item.location.first_file, item.location._replace(store=self._target)
        self._progress.begin(item.prefix, item.size * (1 if index in self._there else 2))
        mark = item.prefix + names.PENDING
        if index in self._there and item.files.keys() <= self._there.keys():
            try:
                there._replace(store=self._watched_target).reader().verify()
            except DamagedError as error:
                raise DamagedError(
                    f"{str(error).partition(' Use an earlier')[0]} It is left alone; move that "
                    "file away, and copy again."
                ) from None
            self._copy_reports(item)
            if item.name and mark in self._there:
                self._target.delete(mark)
            self._result.present.append(self._target.locate(item.prefix))
            return
        reader = item.location._replace(store=self._source).reader()
        # Without the mark, data that has no index yet would look like a checkpoint that lost it.
        if item.name and mark not in self._there:
            write_bytes(self._target, mark, b"", flush=False)
        if isinstance(reader, BundleReader):
            self._copy_data(item, reader)
        else:
            reader.verify()
        self._copy_reports(item)
        for file, size in item.files.items():  # The index is the commit, and comes last.
            is_data = isinstance(reader, BundleReader) and file in reader.files
            if not (is_data or self._is_there(file)):
                self._require_free(file)
                transfer.copy_checked(self._source, file, size, self._watched_target, file)
                self._result.bytes += size
        there.reader()
        if item.name:
            self._target.delete(mark)
        self._result.copied.append(self._target.locate(item.prefix))

    def _copy_data(self, item: Item, reader: BundleReader) -> None:
        """The index's own checksums vouch for the source and for the copy at once."""
        reader.require_data(piece for each in reader.contents.pieces.values() for piece in each)
        wanted = [file for file in reader.files if file in item.files and not self._is_there(file)]
        for file in wanted:
            if not (item.name and item.prefix + names.PENDING in self._there):
                self._require_free(file)  # Under the mark, it is our own half-made copy.
        for file in wanted:
            transfer.copy(self._source, file, item.files[file], self._target, file)
        try:
            reader.with_data_in(self._watched_target).verify()
        except (DamagedError, NotFoundError):
            for file in [*wanted, *[item.prefix + names.PENDING] * bool(item.name)]:
                self._target.delete(file)
            reader.verify()
            raise OSError(errno.EIO, "The copy reads back differently") from None
        self._result.bytes += sum(item.files[file] for file in wanted)

    def _copy_reports(self, item: Item) -> None:
        if files := self._inventory.reports.files.get(names.stem(item.prefix), []):
            for file in set(files) - self._target.list(names.PRIVATE).keys():
                name, size = names.private(file), self._inventory.private[file].size
                transfer.copy_checked(self._source, name, size, self._target, name)

    def _other_files(self) -> list[str]:
        folder = self._inventory.folder
        taken = {file for item in self._inventory.own_items for file in item.files}
        if self._items and not folder.state_file_is_foreign():
            taken.add(state_file.NAME)
        return [
            file
            for file in sorted(set(folder.others) - taken, key=lambda f: (bool(counts_in([f])), f))
            if not (housekeeping.is_litter(file) or file.endswith(transfer.STAGED))
        ]

    def _copy_other(self, file: str) -> None:
        size, old = self._inventory.folder.entries[file].size, self._there.get(file)
        self._progress.begin(file, 2 * size)
        if self._is_there(file):
            return
        # A log that has grown since the last copy loses nothing by being replaced.
        if not (old and not old.is_folder and old.size < size and self._begins_alike(file)):
            self._require_free(file)
        transfer.copy_checked(self._source, file, size, self._watched_target, file)
        self._result.other_files += 1
        self._result.bytes += size

    def _point_to(self, arrived: list[str], whole_folder: bool) -> None:
        """Names are relative, so that the copy does not lead back to the original."""
        there = Inventory(self._target)
        if there.folder.state_file_is_foreign():
            return
        if ours := [item.prefix for item in there.own_items if item.name and not item.problem]:
            wanted = ours[-1:]
        else:
            earlier = [item.prefix for item in there.own_items if item.prefix not in arrived]
            # The newest counts even if the run died before its state file could list it.
            new = [*pointers.listed(self._inventory, arrived[:-1]), arrived[-1]]
            wanted = pointers.listed(there, earlier) + new
            if (earlier or (there.state and not whole_folder)) and not self._follows(wanted):
                return
        pointers.write(there, wanted)

    def _follows(self, prefixes: list[str]) -> bool:
        """Whether the last of `prefixes` is further on than all the others."""
        steps = [names.step_in(prefix) for prefix in prefixes]
        return bool(steps) and steps[-1] > max(steps[:-1], default=-1)

    @property
    def _watched_target(self) -> Store:
        return self._progress.watching(self._target)

    def _is_there(self, file: str) -> bool:
        old, size = self._there.get(file), self._inventory.folder.entries[file].size
        return bool(old and not old.is_folder and old.size == size and self._begins_alike(file))

    def _begins_alike(self, file: str) -> bool:
        return transfer.same(self._source, self._target, file, self._there[file].size)

    def _require_free(self, file: str) -> None:
        _require_nameable(self._target, file)
        if transfer.is_taken(self._before.folder, file):
            raise self._conflict(file)

    def _conflict(self, file: str) -> PathError:
        return PathError(
            f"{quoted(self._target.locate(file))} exists with other contents, and is left alone. "
            "Move it away, or copy to another folder."
        )

    @contextlib.contextmanager
    def _noting_problems(self, name: str) -> Iterator[None]:
        """Goes on past what concerns one file. A failure to write would only repeat."""
        try:
            yield
        except SurefootError as error:
            self._result.problems.append(str(error))
        except OSError as error:
            advice = remedy(error, "Check the free space and the disk or connection.")
            raise SaveError(
                f"Cannot write {quoted(self._target.locate(name))}: {cause(error)}"
                f"{reading.held_by(self._target, name, error)}. {advice} The same command then "
                "goes on from here."
            ) from error
