"""One look at a folder or a bucket: its files, what kind each is, and the saves that are open."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import stat
from collections.abc import Iterable
from enum import IntEnum

from surefoot.codec import documents
from surefoot.codec.seal import SEAL, UNSEALED
from surefoot.errors import DamagedError, PathError, SurefootError
from surefoot.formats import FORMATS, foreign, seals
from surefoot.formats.base import Reference
from surefoot.formats.files import IMPOSTOR
from surefoot.protection.disposal import ASIDE, TOMBSTONE
from surefoot.protection.hooks.open import SUFFIXES
from surefoot.protection.mirror import records
from surefoot.storage import Store, patterns, pinned_files, private_names, read_bytes, staging
from surefoot.storage.local import LocalStore
from surefoot.storage.pinned_files import Stamp

_LARGEST_TEXT = 64 << 20
_SHARD = re.compile(r"\.(index|meta|distcp|data-[0-9]{5}-of-[0-9]{5})$")
_LOG = re.compile(
    r"\.(log|csv|tsv|jsonl|out|err|wandb)$|tfevents"
    r"|(^|[^a-z])(logs?|stdout|stderr)([^a-z.][^.]*)?(\.txt)?$"
)
_NOTE = re.compile(
    r"\.(json|ya?ml|toml|ini|cfg|txt|md|jinja|py|sh|html|xml|png|jpe?g|gif|svg|pdf|wav|mp[34])$"
)


class Kind(IntEnum):
    """A guess from the name. It decides how long to wait and what else to keep, and no more."""

    LOG = 0  # Any beginning of it is of use.
    NOTE = 1  # text, a picture or a sound
    UNKNOWN = 2  # It may be a checkpoint.
    CHECKPOINT = 3


def kind(name: str) -> Kind:
    base = name.rpartition("/")[2].lower()
    if base == SEAL or base.endswith(SUFFIXES) or _SHARD.search(base):
        return Kind.CHECKPOINT
    return Kind.LOG if _LOG.search(base) else Kind.NOTE if _NOTE.search(base) else Kind.UNKNOWN


def may_be_checkpoint(name: str) -> bool:
    return kind(name) >= Kind.UNKNOWN


def in_order(names: Iterable[str]) -> list[str]:
    """A file that commits others comes after them, and a seal last."""
    return sorted(names, key=lambda name: (name.endswith(SEAL), name.endswith(".index"), name))


class Tree:
    def __init__(self, store: Store) -> None:
        self.files: dict[str, Stamp] = {}  # with links, seals and spared sets
        self.open_saves: set[str] = set()  # markers, stages and drafts, alive or not
        self.unfinished: dict[str, list[str]] = {}  # for a folder, the names that are mid-save
        self.deleted: set[str] = set()  # by the script, though a holder keeps them there
        self.passed_over: list[str] = []  # links that lead out, and folders that cannot be read
        self._store = store
        self._look("")

    def _look(self, folder: str) -> None:
        try:
            listing = pinned_files.stamps(self._store, folder)
        except PermissionError:
            if not folder:
                raise
            self.unfinished[folder] = ["**"]
            return self.passed_over.append(folder)
        if private := [base for base in listing if private_names.is_private(base)]:
            self._note_saves(folder, private)
        for base, found in listing.items():
            name = posixpath.join(folder, base)
            if base == ASIDE and found.is_folder:
                self._look_at_spared(posixpath.join(folder, records.SPARED_SETS))
            if not records.is_safe(name) or name in self.deleted:
                continue
            if found.is_folder:
                self._look(name)
            elif self.is_unfinished(name):
                continue
            elif found.link:
                self._add_link(name, found)
            elif stat.S_ISREG(found.mode):
                self.files[name] = found

    def _look_at_spared(self, shelf: str) -> None:
        with contextlib.suppress(PermissionError):  # Another user has set something aside.
            if not self._store.is_link(shelf):
                self._look(shelf)

    def _note_saves(self, folder: str, private: list[str]) -> None:
        store, names = self._store.child(folder), []
        for base in private:
            if base.endswith(TOMBSTONE):
                self.deleted.add(posixpath.join(folder, base[1 : -len(TOMBSTONE)]))
            elif base not in (SEAL, ASIDE, records.BASE):
                self.open_saves.add(posixpath.join(folder, base))
        if UNSEALED in private:
            marker, seal = seals.read_unsealed(store), seals.read_seal(store)
            if not (marker and seal and seal.save == marker.save):
                names += [*marker.patterns, SEAL] if marker else ["**"]
            self.open_saves.add(marker.save if marker else "")  # The next marker is another save.
        if isinstance(store, LocalStore):  # A stage moves files only once it has its journal.
            for stage in staging.sealed_stages(store, lambda *_: None, private):
                names += [name.replace("[", "[[]") for name in stage.sizes]
        if names:
            self.unfinished[folder] = names

    def _add_link(self, name: str, found: Stamp) -> None:
        """One that stays inside is kept as a link. One to a file outside stands for that file."""
        root, link = self._store.locate(), found.link.removeprefix("\\\\?\\")
        for top in (root, os.path.realpath(root)):
            if os.path.isabs(link) and os.path.join(link, "").startswith(os.path.join(top, "")):
                link = os.path.relpath(link, os.path.join(top, posixpath.dirname(name)))
        link = posixpath.normpath(link.replace(os.sep, "/"))
        if records.is_safe_link(name, link):
            self.files[name] = found._replace(link=link)
        elif (file := pinned_files.stamp(self._store, name, follow=True)) and stat.S_ISREG(
            file.mode
        ):
            self.files[name] = file
        else:
            self.passed_over.append(name)

    def is_unfinished(self, name: str) -> bool:
        folder = name
        while self.unfinished and folder:
            folder = posixpath.dirname(folder)
            if patterns.matches(self.unfinished.get(folder, ()), name[len(folder) :].lstrip("/")):
                return True
        return False


def is_text(store: Store, name: str) -> bool:
    """Whether it is text that still parses, as an edit leaves it and damage seldom does."""
    if not 0 < (size := store.stat(name).size) <= _LARGEST_TEXT or kind(name) == Kind.CHECKPOINT:
        return False
    try:
        if "\0" in (data := read_bytes(store, name, 0, size)).decode():
            return False
        if name.endswith(".json"):
            documents.parse_json(data)
    except (UnicodeDecodeError, DamagedError):
        return False
    return True


def is_whole(store: Store, name: str) -> bool | None:
    """By the file's format. None if it has none that Surefoot knows, or is gone."""
    try:
        if not (size := store.stat(name).size):
            return False
        sample = foreign.sample_of(store, name, size)
        for each in FORMATS.values():
            if each is IMPOSTOR or not isinstance(each, foreign.FileFormat):
                continue
            if each.claims(sample):
                each.open(Reference(each, store, name, (name,)))
                return True
    except DamagedError:
        return False
    except PathError:
        raise
    except (SurefootError, FileNotFoundError):
        pass  # What Surefoot declines to read may well be whole.
    return None
