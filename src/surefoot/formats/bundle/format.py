"""The base of the two formats that are bundles."""

from __future__ import annotations

from abc import abstractmethod

from surefoot.codec import manifest
from surefoot.codec.manifest import Manifest
from surefoot.formats import read_errors, table_files
from surefoot.formats.base import Format, Listing, Reader, Reference
from surefoot.formats.bundle import DATA, INDEX, PENDING, members, split
from surefoot.formats.bundle.reader import BundleReader
from surefoot.storage import Store


class BundleFormat(Format):
    """What the two formats do alike. They differ in which prefixes are theirs."""

    uses_state_file = True

    @abstractmethod
    def owns(self, prefix: str) -> bool: ...

    def reference(self, listing: Listing, prefix: str) -> Reference:
        listed = listing.derived(members).get(prefix, ())
        others = sorted(file for file in listed if not file.endswith((INDEX, PENDING)))
        return Reference(self, listing.store, prefix, (*others, prefix + INDEX))

    def resolve(self, listing: Listing, name: str) -> Reference | Store | None:
        for prefix in dict.fromkeys([name, split(name)[0]]):
            if prefix and self.owns(prefix) and listing.has_file(prefix + INDEX):
                return self.reference(listing, prefix)
        prefix, suffix = split(name)
        if suffix.startswith(DATA) and self.owns(prefix) and listing.has_file(name):
            raise read_errors.damage(listing.store, name, "its index is missing")
        return None

    def describe(self, reference: Reference) -> Manifest:
        store, index = reference.store, reference.index_file
        if found := table_files.from_table(store, index, manifest.read):
            return found
        with read_errors.explained(store, index):
            return Manifest("", self.step_in(reference.prefix), store.stat(index).modified, {}, ())

    def open(self, reference: Reference) -> Reader:
        return BundleReader(reference.store, reference.prefix)
