"""`export`: a checkpoint's tensors as one file, or as a folder that `from_pretrained` loads."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from surefoot.catalog import collect, copy, divergence, leases
from surefoot.catalog.entries import Entry
from surefoot.catalog.scan import Catalog
from surefoot.commands.export import config, files, folder, history, pretrained, selection
from surefoot.commands.export import names as naming
from surefoot.commands.export.names import Names
from surefoot.commands.export.values import Member, Values
from surefoot.commands.progress import Progress
from surefoot.commands.targets import use_entry
from surefoot.errors import NotFoundError, PathError, SaveError, SurefootError
from surefoot.formats.base import Listing
from surefoot.runtime.wording import quoted, some
from surefoot.storage import Sink, Store, open_store, privacy
from surefoot.storage.explanations import explaining

SHARD_SIZE = 5_000_000_000
_ANOTHER_NAME = "Delete it, or choose another name."


class Options(NamedTuple):
    is_folder: bool = False
    only: str | None = None
    renames: Sequence[tuple[str, str]] = ()
    dtype: str | None = None
    average: int = 1
    config: str | None = None  # This and the next are for a folder.
    shard_size: int | None = None


class Export(NamedTuple):
    source: str
    output: str
    tensors: int
    converted: dict[str, str]  # by name, the new type of each whose own the format lacks
    skipped: list[str]
    notes: list[str]  # what else the checkpoint holds, what the output lacks, or a divergence
    averaged: list[str]  # the checkpoints, newest first
    config: list[str]  # the files that were copied to a folder


def export(source: str, output: str, options: Options, progress: Progress) -> Export:
    """The output shows under its name only once every tensor in it has verified."""
    target = open_store(output, writing=True)
    store, name = target.parent()
    if options.is_folder:
        folder.require_free(target)
    else:
        copy.require_absent(store, name, _ANOTHER_NAME)
        collect.apply(store, collect.interrupted_copies(Listing(store), [name]))
    given = None if options.config is None else config.given(options.config)

    def use(entries: list[Entry]) -> Export:
        if options.is_folder or options.average > 1:
            history.require_one_series(entries[0], source)
        advice = "Check the path, its permissions and the free space."
        with contextlib.ExitStack() as stack:
            stack.enter_context(explaining(SaveError, "Cannot write", store, name, advice))
            for entry in entries:
                stack.enter_context(leases.while_reading(entry.reference))
                stack.enter_context(privacy.no_more_open_than(entry.reference.store, entry.sizes))
            job = _Job(entries, target, options, progress)
            return job.to_folder(given) if options.is_folder else job.to_file()

    if options.average > 1:
        return history.use_last(source, options.average, use)
    return use_entry(source, lambda entry: use([entry]))


class _Job:
    def __init__(
        self, entries: list[Entry], target: Store, options: Options, progress: Progress
    ) -> None:
        """The newest of `entries` is the first."""
        self._entries, self._target, self._options = entries, target, options
        self._progress, self._path = progress, entries[0].path
        self._is_npz = not options.is_folder and target.locate().lower().endswith(".npz")
        self._root = (options.only or "").strip("/")
        members: list[Member] = []
        for reader in map(progress.open, reversed(entries)):
            selection.require_whole(reader, options.only)
            if options.is_folder and options.only is None:
                self._root, keys = selection.model_in(reader)
            else:
                keys = selection.keys_under(reader, options.only)
            members.insert(0, Member(reader, keys))
        self._reader, self._keys = members[0]
        self._values = Values(members, options.dtype, is_npz=self._is_npz)
        if not self._values.types:
            reason = f"{quoted(self._path)} has no tensor of numbers to export there."
            raise NotFoundError(reason, path=self._path)
        self._names = {key: key for key in self._values.types}
        self._refuse_arithmetic(self._values.quantized())

    def to_file(self) -> Export:
        store, file = self._target.parent()

        @contextlib.contextmanager
        def create(name: str, size: int | None) -> Iterator[Sink]:
            with store.replace(name, size) as sink:
                yield sink
                copy.require_absent(store, name, _ANOTHER_NAME)  # A trainer may have saved since.

        names = naming.renamed(self._names, self._options.renames, self._path)
        self._begin(names)
        write = files.write_npz if self._is_npz else files.write_safetensors
        write(create, file, names, self._values)
        is_foreign = self._entries[0].reference.format.is_foreign
        notes = (
            selection.left_out(self._reader, self._keys, self._options.only) if is_foreign else ()
        )
        return self._report(names, list(notes), [])

    def to_folder(self, given: Listing | None) -> Export:
        entry, values, options, path = self._entries[0], self._values, self._options, self._path
        pretrained.require_all_shards(entry.prefix, path)
        found = config.find(entry, self._root, given)
        self._refuse_arithmetic([k for k in ["quantization_config"] if found.settings.get(k)])
        notes = []
        if others := selection.other_parts(self._reader, self._keys, self._root):
            notes.append(f"Took {quoted(self._root or '/')}, and left out {some(others, 6)}.")
        names = naming.changed(self._names, naming.unwrapped, path)
        is_lightnings = entry.summary and "Lightning" in entry.summary.kind
        if is_lightnings and self._root == "state_dict":
            renamed = [old for old, _ in options.renames]
            names = pretrained.without_attribute(names, found, renamed, path, notes)
        names = naming.renamed(names, options.renames, path)
        pretrained.require_loadable(names, found, path)
        if entry.summary and entry.summary.omits_frozen and not found.is_adapter:
            raise SurefootError(
                f"Cannot export {quoted(path)} as a model: DeepSpeed saved it with "
                "`exclude_frozen_parameters`, so it lacks any weights that were frozen.",
                path=path,
                remedy="Export it to a .safetensors file, load that into the base model with "
                "`strict=False`, and save that model whole.",
            )
        names = pretrained.without_tied_head(names, found, values, notes)
        largest: float = options.shard_size or SHARD_SIZE
        if found.is_adapter:
            notes.append("It is an adapter, which PEFT loads from one file onto its base model.")
            largest = math.inf
        elif not found.file:
            notes.append(
                "The folder has no 'config.json', which `from_pretrained` needs. To copy a "
                "model's, pass its folder as --config."
            )
        self._begin(names)
        with folder.filling(self._target) as create:
            found.write(create, pretrained.main_type(names, values))
            files.write_shards(create, found.stem, names, values, largest)
        copied = [each.folder.locate(name) for name, each in found.documents.items()]
        return self._report(names, notes, copied)

    def _refuse_arithmetic(self, quantized: list[str]) -> None:
        if quantized and (self._options.dtype or self._options.average > 1):
            raise SurefootError(
                f"The weights of {quoted(self._path)} are quantized, going by {some(quantized)}, "
                "so they can be neither cast nor averaged.",
                path=self._path,
                remedy="Export them without --dtype and --average, or dequantize them first.",
            )

    def _begin(self, names: Names) -> None:
        size = sum(map(self._values.size_to_read, names.values()))
        self._progress.begin(self._target.parent()[1], size)

    def _report(self, names: Names, notes: list[str], copied: list[str]) -> Export:
        entry, keys, values = self._entries[0], self._keys, self._values
        converted = {keys[k]: new for k, new in values.types.items() if new != values.wanted[k]}
        skipped = [name for key, name in keys.items() if key not in values.types]
        if entry.about.nan:
            with contextlib.suppress(PathError):  # It is written, and a note cannot undo that.
                if diverged := divergence.of(Catalog(entry.reference.store).scan(), entry.prefix):
                    notes.append(diverged.note)
        averaged = [each.path for each in self._entries] * (len(self._entries) > 1)
        output = self._target.locate()
        return Export(self._path, output, len(names), converted, skipped, notes, averaged, copied)
