"""TensorFlow's own checkpoints, V1 and V2, and the order that its state file puts them in.

A checkpoint of the same name in the folder wins over the path that the state file gives. A V1 file
is found in a folder only if it is sharded, has `ckpt` in its name, or is listed.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from surefoot.codec import table
from surefoot.codec.manifest import Manifest
from surefoot.errors import NotFoundError
from surefoot.formats import bundle, native, read_errors
from surefoot.formats.base import Listing, Reader, Reference
from surefoot.formats.bundle.format import BundleFormat
from surefoot.formats.tensorflow import state, v1
from surefoot.runtime.wording import natural
from surefoot.storage import Store, find, read_bytes
from surefoot.storage.staging import SAVED_MODEL_FILES

# A saver writes the parts of a save to such a folder, and then merges them under the prefix.
TEMP_FOLDER = re.compile(r"(.+)_temp(?:_[0-9a-f]{32})?")
PART_INDEX = re.compile(r"part(?:-\d{5}-of-(\d{5}))?\.index")

_STEP = re.compile(r"-(\d{1,18})(?:\.ckpt)?$", re.ASCII)
# The last number in a name, unless it is a fraction, and so a score.
_COUNTER = re.compile(r"(?<![0-9])(?<![0-9]\.)[0-9]+(?=[^0-9]*$)")


class _TensorFlow(BundleFormat):
    name = "TensorFlow"

    def owns(self, prefix: str) -> bool:
        return native.parse(prefix) is None

    def step_in(self, prefix: str) -> int:
        match = _STEP.search(v1.stem(prefix))
        return int(match[1]) if match else 0

    def discover(self, listing: Listing) -> list[Reference]:
        """By step, except that the state file's own order stands for what it lists.

        TensorFlow reuses names, so a high step may be left from an abandoned run. With no state
        file, names that differ in more than a number go by time.
        """
        recorded = state.of(listing)
        rank = {stem: position for position, stem in enumerate(recorded.stems)}
        found = self._unordered(listing, rank)
        order = sorted(found, key=lambda s: (rank.get(s, -1), self.step_in(s), natural(s)))
        if found.keys().isdisjoint(rank):
            shapes = {stem: _COUNTER.sub("", stem) for stem in order}
            times = {shapes[stem]: t for stem in order if (t := _modified(listing, found[stem]))}
            order.sort(key=lambda stem: times.get(shapes[stem], 0))
        references = [found[stem] for stem in order]
        if recorded.latest and recorded.latest != recorded.paths[-1]:
            named = found.get(recorded.stems[-1])
            index = named.index_file if named else recorded.latest + bundle.INDEX
            if _may_be_a_name(index) and not listing.has_file(index):
                references += filter(None, [self._elsewhere(listing.store, recorded.paths[-1])])
        return references

    def _unordered(self, listing: Listing, listed: dict[str, int]) -> dict[str, Reference]:
        found = {}
        for prefix, files in listing.derived(bundle.members).items():
            if self.owns(prefix):
                has_data = any(bundle.split(file)[1].startswith(bundle.DATA) for file in files)
                # Other programs write `.index` files too.
                index = prefix + bundle.INDEX
                if has_data or (index in files and (prefix in listed or _is_table(listing, index))):
                    found[prefix] = self.reference(listing, prefix)
        in_bundles = {file for files in listing.derived(bundle.members).values() for file in files}
        for file in sorted(set(listing.files) - in_bundles):
            is_hidden = file.startswith(".") or ".temp" in file
            is_likely = "ckpt" in file or v1.stem(file) != file or file in listed
            if is_likely and not is_hidden and _is_table(listing, file):
                found.setdefault(v1.stem(file), self._v1(listing, file))
        # The listing may not show the newest save yet.
        latest = state.of(listing).latest
        if latest and self.owns(latest) and v1.stem(latest) not in found and _may_be_a_name(latest):
            first = v1.files_of(latest)[0]
            if listing.has_file(latest + bundle.INDEX):
                found[latest] = self.reference(listing, latest)
            elif listing.has_file(first) and _is_table(listing, first):
                found[v1.stem(latest)] = self._v1(listing, first)
        return found

    def _v1(self, listing: Listing, file: str) -> Reference:
        pattern = v1.pattern_of(file)
        graph = filter(listing.lists_file, [v1.stem(file) + bundle.META])
        return Reference(self, listing.store, pattern, (*graph, *reversed(v1.files_of(pattern))))

    def _elsewhere(self, store: Store, path: str) -> Reference | None:
        """The V2 checkpoint that a state file names in another folder, if it is there."""
        there, prefix = store.follow(path.replace("\\", "/")) or (store, "")
        if there.locate() == store.locate():
            return None
        with read_errors.explained(there, prefix + bundle.INDEX):
            try:
                exists = find(there, prefix + bundle.INDEX)
            except PermissionError:
                if store.is_remote:
                    raise
                return None  # The path leads into the home of whoever made the checkpoint.
        return self.reference(Listing(there), prefix) if exists else None

    def resolve(self, listing: Listing, name: str) -> Reference | Store | None:
        is_export = any(map(listing.lists_file, SAVED_MODEL_FILES))
        folder = None
        if is_export and not native.NATIVE.discover(listing):
            folder = listing.store.child("variables")
        if not name:
            return folder
        if found := super().resolve(listing, name):
            return found
        if name in (state.NAME, *SAVED_MODEL_FILES) and listing.has_file(name):
            return folder or listing.store
        prefix = bundle.split(name)[0]
        for file in listing.files:
            is_meant = prefix in (file, v1.pattern_of(file), v1.stem(file))
            if is_meant and not bundle.split(file)[1] and _is_table(listing, file):
                return self._v1(listing, file)
        return None

    def open(self, reference: Reference) -> Reader:
        if reference.index_file == reference.prefix + bundle.INDEX:
            return super().open(reference)
        return v1.V1Reader(reference.store, reference.prefix)

    def history(self, prefix: str, about: Manifest) -> str:
        return state.series(prefix)

    def by_age(self, listing: Listing, references: list[Reference]) -> list[Reference]:
        """A save that the state file never heard of comes last."""
        recorded, here = (
            state.of(listing),
            [each for each in references if each.store is listing.store],
        )
        if not (recorded.latest and here and (file := listing.find(state.NAME))):
            return references
        since = max(file.modified, _modified(listing, here[-1]))
        step, series = self.step_in(recorded.latest), state.series(recorded.latest)

        def is_later(each: Reference) -> bool:
            further = self.step_in(each.prefix) > step and state.series(each.prefix) == series
            return each.store is not listing.store or (further and _modified(listing, each) > since)

        return sorted(references, key=is_later)


TENSORFLOW = _TensorFlow()


def is_about(listing: Listing, references: Sequence[Reference]) -> bool:
    """False for a state file whose names came out garbled, as from an encoding such as GBK.

    Those are beyond ASCII, and unlike every checkpoint's in the folder in more than their numbers.
    """

    def shapes(stems: Iterable[str]) -> set[str]:
        return {re.sub(r"[0-9]+", "0", v1.stem(stem)) for stem in stems}

    named, present = shapes(state.of(listing).stems), shapes(each.prefix for each in references)
    return "".join(named).isascii() or not present or not named.isdisjoint(present)


def _may_be_a_name(text: str) -> bool:
    """Whether text from a state file can be looked up without the storage refusing it."""
    return text.isprintable() and len(text.encode()) < 240 and text not in (".", "..")


def _is_table(listing: Listing, file: str) -> bool:
    """Whether a file ends as an index or a V1 checkpoint does."""
    offset = listing.entries[file].size - len(table.MAGIC)
    try:
        with read_errors.explained(listing.store, file):
            return offset >= 0 and read_bytes(listing.store, file, offset, 8) == table.MAGIC
    except NotFoundError:
        return False


def _modified(listing: Listing, reference: Reference) -> float:
    entry = listing.entries.get(reference.index_file)
    return entry.modified if entry else 0.0
