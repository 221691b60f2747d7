"""`cp`: copies that are verified before they count, and that never replace different data."""

import contextlib
import dataclasses
from collections.abc import Iterator

from surefoot.catalog import collect, lookup, names
from surefoot.catalog.copy import Copier, require_nameable
from surefoot.catalog.entries import Entry, Scan
from surefoot.catalog.leases import Lease
from surefoot.catalog.scan import Catalog
from surefoot.commands import foreign_checkpoints, targets, verify
from surefoot.commands.progress import Progress
from surefoot.errors import PathError, SaveError, SurefootError
from surefoot.formats import native
from surefoot.formats.base import Listing, Reference
from surefoot.formats.tensorflow import TENSORFLOW, state
from surefoot.records.counts import counts_in
from surefoot.run import destination
from surefoot.runtime.wording import quoted
from surefoot.storage import Store, open_store, private_names
from surefoot.storage.explanations import explain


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
    # These are other libraries' checkpoints, as they arrived. `other_files` counts their files.
    others: list[verify.Verdict] = dataclasses.field(default_factory=list)


def copy(source_path: str, target_path: str, progress: Progress) -> Copied:
    source, target = open_store(source_path), open_store(target_path, writing=True)
    one = None
    if not Listing(source).entries:
        found = lookup.resolve(source_path)
        if not (isinstance(found, Reference) or Listing(found).entries):
            raise targets.nothing_at(source, "folder or checkpoint")
        one = found if isinstance(found, Reference) else None
        source = one.store if one else source.parent()[0]
    inside, outside = target.identity(), source.identity()
    if inside == outside or (inside.startswith(outside) and not one):
        reason = f"Cannot copy {quoted(source.locate())} into itself."
        raise PathError(reason, path=target.locate(), remedy="Choose a folder outside it.")
    result = Copied(one.path if one else source.locate(), target.locate())
    with contextlib.ExitStack() as leases:
        if one and one.format.is_foreign:
            destination.check_store(target)
            job = _Job(Catalog(source).scan(), [], target, result, progress)
            job.copy_foreign(Catalog(source).entry(one))
            return result
        if one:
            catalog = Catalog(source)
            jobs = [_Job(catalog.scan(), [catalog.entry(one)], target, result, progress)]
        else:
            jobs = list(_jobs_below(source, target, result, progress))
        for job in jobs:
            job.refuse_other_checkpoints()
            leases.callback(job.lease.release)
            job.spare(job.entries[:1])
        destination.check_store(target)
        for job in jobs:
            job.run(whole_folder=not one)
    survey, arrived = foreign_checkpoints.Survey(), {file for job in jobs for file in job.arrived}
    for job in jobs:
        job.verify_foreign(survey, arrived)
    return result


def _jobs_below(
    source: Store, target: Store, result: Copied, progress: Progress
) -> Iterator["_Job"]:
    found = dict(targets.folders(source, lambda _, error: result.problems.append(str(error))))
    visited = {scan.listing.store.locate() for scan in found.values()}
    for below, scan in found.items():
        try:
            require_nameable(target, below)
        except PathError as error:
            result.problems.append(str(error))
            continue
        if scan.listing.unlisted:  # The listing lags, so it may lack more than was found by name.
            (catalog := Catalog(scan.listing.store)).catch_up()
            scan = catalog.scan()
        folders = [n for n, e in scan.listing.entries.items() if e.is_folder and n != names.PRIVATE]
        result.left_out += sorted(set(map(scan.listing.store.locate, folders)) - visited)
        left = [e for e in scan.entries if e.condition == "unfinished" or not scan.is_here(e)]
        result.left_out += [entry.path for entry in left]
        # The order may rest on the files' times, which a copy does not keep.
        entries = [entry for entry in scan.by_age if entry not in left]
        yield _Job(scan, entries, target.child(below) if below else target, result, progress)


class _Job:
    """One folder's part of a copy."""

    def __init__(
        self, scan: Scan, entries: list[Entry], target: Store, result: Copied, progress: Progress
    ) -> None:
        self._scan = scan
        self.entries = entries
        self.lease = Lease(scan.listing.store)
        self._target = target
        self._before = Catalog(progress.watching(target)).scan()
        self._copier = Copier(progress.watching(scan.listing.store), self._before.listing)
        self._result = result
        self._progress = progress
        self._foreign: list[Entry] = []
        self.arrived: list[str] = []  # the new paths of the files that were copied one by one

    def spare(self, entries: list[Entry]) -> None:
        """Keeps a Run, or `surefoot prune`, from deleting these checkpoints and all later ones."""
        for entry in entries:
            self.lease.cover(names.Claim("from", entry.name.commit if entry.name else 0))

    def refuse_other_checkpoints(self) -> None:
        """Another run's folder would resume from whichever of the two had saved more often."""
        ours, theirs = (
            {e.about.history for e in scan.checkpoints if scan.is_here(e) and not e.error}
            for scan in (self._scan, self._before)
        )
        for entry in self._before.checkpoints:
            if entry.condition == "unknown" and entry.error and ours.isdisjoint(theirs):
                raise entry.error
        if ours and theirs and ours.isdisjoint(theirs):
            path = self._target.locate()
            raise PathError(
                f"{quoted(path)} holds the checkpoints of another run, so nothing was copied.",
                path=path,
                remedy="Name a folder of its own for the copy.",
            )
        for entry in self.entries:
            index = entry.reference.index_file
            is_taken = index in self._before.listing.entries and not entry.error
            if is_taken and not self._copier.has(index, entry.sizes[index]):
                raise self._copier.conflict(index)

    def run(self, *, whole_folder: bool) -> None:
        files, there = self._scan.listing.entries, self._before.listing
        collect.apply(self._target, collect.interrupted_copies(there, files))
        arrived = []
        for entry in self.entries:
            self.spare([entry])
            with self._noting_problems(entry.prefix):
                is_there = entry.reference.index_file in there.entries
                self._progress.begin(entry.prefix, entry.size * (1 if is_there else 2))
                is_new = self._copier.checkpoint(entry)
                outcome = self._result.copied if is_new else self._result.present
                outcome.append(self._target.locate(entry.prefix))
                arrived += [entry.prefix] * entry.reference.format.uses_state_file
        self.lease.release()
        if whole_folder:
            self._result.problems += map(
                str, filter(None, [*self._scan.losses(), self._scan.state.outage])
            )
            with self._noting_problems(""):
                self._foreign = Catalog(self._scan.listing.store).others(self._scan)
            for file in self._other_files():
                self._copy_file(file, files[file].size, may_have_grown=True)
        self._result.bytes += self._copier.bytes
        named = self._scan.under_state_file
        if arrived and (self._scan.state.paths or state.is_needed(named)):
            with self._noting_problems(state.NAME):
                self._write_state_file(arrived, whole_folder)

    def copy_foreign(self, entry: Entry) -> None:
        """Copies one of another library's checkpoints, even if it is damaged."""
        collect.apply(self._target, collect.interrupted_copies(self._before.listing, entry.sizes))
        for file, size in entry.sizes.items():  # One clash would leave a mixture of two.
            if self._before.listing.find(file) and not self._copier.has(file, size):
                raise self._copier.conflict(file)
        for file, size in entry.sizes.items():
            self._copy_file(file, size, may_have_grown=False)
        self._result.bytes += self._copier.bytes
        if not self._result.problems:
            arrived = Catalog(self._target).entry(entry.reference._replace(store=self._target))
            self._result.others += verify.checkpoint(arrived, self._progress)
            self._result.problems += [line for v in self._result.others for line in v.details]

    def verify_foreign(self, survey: foreign_checkpoints.Survey, arrived: set[str]) -> None:
        """It is the copy that is verified, since a run may have rewritten the source meanwhile."""
        if not self._foreign:
            return
        with self._noting_problems(""):
            (catalog := Catalog(self._target)).catch_up()
            for entry in survey.others(catalog.scan()):
                if not arrived.isdisjoint(foreign_checkpoints.files_of(entry)):
                    self._result.others += verify.checkpoint(entry, self._progress)

    def _copy_file(self, file: str, size: int, *, may_have_grown: bool) -> None:
        with self._noting_problems(file):
            self._progress.begin(file, 2 * size)
            self._result.other_files += self._copier.file(file, size, may_have_grown=may_have_grown)
            self.arrived.append(self._target.locate(file))

    def _other_files(self) -> list[str]:
        """A count or an index comes last, so that it never stands beside half of its data."""
        locate = self._scan.listing.store.locate
        last = {e.reference.store.locate(e.reference.index_file) for e in self._foreign}
        is_rewritten = self._scan.under_state_file and self.entries and not self._scan.state.foreign
        return [
            file
            for file in sorted(
                self._scan.other_files, key=lambda f: bool(counts_in([f])) or locate(f) in last
            )
            if not (collect.is_temporary(file) or file.endswith(private_names.STAGED))
            and not (file == state.NAME and is_rewritten)
        ]

    def _write_state_file(self, arrived: list[str], whole_folder: bool) -> None:
        """Its names are relative, so that the copy does not lead back to the original."""
        there = Catalog(self._target).scan()
        if there.state.foreign:
            return
        entries = [
            e for e in there.checkpoints if there.is_here(e) and e.reference.format.uses_state_file
        ]
        unverified = {e.prefix: e for e in entries if e.name and not e.error}

        def verify(prefix: str) -> None:
            if prefix not in arrived:
                self._progress.verify(unverified[prefix])

        if ours := {*unverified, *filter(native.parse, arrived)}:
            # What has just arrived may not be listed yet.
            listed = [entry.prefix for entry in entries if entry.prefix in ours]
            in_order = dict.fromkeys([*listed, *filter(native.parse, arrived)])
            newest, _ = Catalog.newest_among([*in_order], verify)
            if not newest:
                return
            wanted = [newest[0]]
        else:
            if self._scan.state.error:  # The order of the checkpoints is then a guess.
                raise self._scan.state.error
            earlier = [entry.prefix for entry in entries if entry.prefix not in arrived]
            # The newest counts even if the run died before its state file could list it.
            wanted = [
                *there.state.listed(earlier),
                *self._scan.state.listed(arrived[:-1]),
                arrived[-1],
            ]
            *steps, last = map(TENSORFLOW.step_in, wanted)
            has_own_latest = earlier or (there.state.paths and not whole_folder)
            if has_own_latest and last <= max(steps, default=-1):
                return
        state.rewrite(self._target, there.state, wanted)

    @contextlib.contextmanager
    def _noting_problems(self, name: str) -> Iterator[None]:
        """Goes on past what concerns one file. A failure to write would only repeat."""
        try:
            yield
        except SurefootError as error:
            self._result.problems.append(str(error))
        except OSError as error:
            advice = "Check the free space and the disk or connection."
            failure = explain(SaveError, "Cannot write", self._target, name, error, advice)
            advice = f"{failure.remedy} The same command then goes on from here."
            raise SaveError(
                failure.reason, path=failure.path, remedy=advice, holders=failure.holders
            ) from error
