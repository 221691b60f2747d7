"""Reads a folder of weights, states and settings as one checkpoint."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from surefoot.codec import documents, trees
from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.codec.wire import MalformedError
from surefoot.errors import SurefootError
from surefoot.formats import dcp, deepspeed, metrics, read_errors
from surefoot.formats.base import Reference
from surefoot.formats.files import open_file
from surefoot.formats.folders import incomplete, names_in, read_whole, under
from surefoot.formats.foreign import TORCH_SUFFIXES, ForeignReader, Summary, recorded_step
from surefoot.formats.huggingface import layout
from surefoot.formats.joined_reader import JoinedReader
from surefoot.formats.shard_index import shards_of
from surefoot.runtime.logging import log
from surefoot.runtime.wording import quoted
from surefoot.storage import Store, read_bytes

_TENSOR_FILES = (".safetensors", ".bin", ".pkl", layout.INDEX, *TORCH_SUFFIXES)
_TAIL = 64


class FolderReader(ForeignReader):
    """Its tree has an entry for each file's stem, and the weights under `model`."""

    def __init__(self, reference: Reference, kind: str, resume: str) -> None:
        super().__init__(reference)
        self._names = names = names_in(reference)
        self._readers: dict[str, ForeignReader] = {}
        self._settings: dict[str, Any] = {}
        self._opened: set[str] = set()
        self._shares: dict[str, str] = {}  # the key of each reader that joins the ranks' shares
        self._open_zero()
        for name in sorted(names, key=lambda name: not name.endswith(layout.INDEX)):
            self._open(name)
        readers = self._readers.values()
        step = recorded_step(self._settings.get(layout.TRAINER_STATE))
        self._weights = self._usable_weights(kind)
        is_loadable = all(self._readers[name].summary.is_loadable for name in self._loaded) and (
            bool(self._weights)
            or any(self._shares.get(name) == "model" for name in self._loaded)
            or not any(map(layout.is_distributed, names))
        )
        checksummed = all(reader.summary.checksummed for reader in readers)
        self.summary = Summary(kind, checksummed, step, resume, is_loadable)
        logged = metrics.of_trainer(self._settings.get(layout.TRAINER_STATE, {}))
        omits_frozen = any(self._readers[name].summary.omits_frozen for name in self._loaded)
        self.summary = self.summary._replace(metrics=logged, omits_frozen=omits_frozen)

    def _open_zero(self) -> None:
        store, prefix = self.reference.store, self.reference.prefix
        has_weights = layout.weights_among(self._names)
        for tag in sorted({posixpath.dirname(n) for n in self._names if layout.is_distributed(n)}):
            own = [posixpath.basename(n) for n in self._names if posixpath.dirname(n) == tag]
            # Beside whole weights, a user may have deleted all the shares to save space.
            if has_weights and not any(name.endswith(deepspeed.SHARE) for name in own):
                continue
            if names := list(under(tag, deepspeed.files_among(own))):
                files = tuple(under(prefix, names))
                shares = Reference(deepspeed.ZERO, store, posixpath.join(prefix, tag), files)
                self._add_shares(names[-1], deepspeed.ZERO.reader(shares))
                self._opened.update(files)

    def _add_shares(self, name: str, reader: JoinedReader) -> None:
        self._readers[name], self._shares[name] = reader, layout.joined_key(posixpath.dirname(name))
        reader.only = self._shares[name].partition("_")[0]

    def _usable_weights(self, kind: str) -> list[str]:
        """The files of whole weights. An empty adapter is harmless only beside ranks' shares."""
        weights = [n for w in layout.WEIGHTS for n in self._readers if posixpath.basename(n) == w]
        empty = [name for name in weights if is_empty_adapter(name, self._readers[name])]
        if empty and "model" not in self._shares.values():
            raise incomplete(self.reference, kind, f"{quoted(empty[0])} holds no weights")
        return [name for name in weights if name not in empty]

    def _open(self, name: str) -> None:
        store, file = self.reference.store, posixpath.join(self.reference.prefix, name)
        base = posixpath.basename(name)
        if file in self._opened:
            return  # It is a shard or a share, and the reader that joins those has it.
        if name.endswith(_TENSOR_FILES):
            self._readers[name] = open_file(store, file)
            self._opened.update(shards_of(store, file) if name.endswith(layout.INDEX) else ())
        elif base == dcp.METADATA:
            shards = Reference(dcp.DCP, store, posixpath.dirname(file), (file,))
            self._add_shares(name, dcp.DCP.reader(shards))
        elif layout.VOCABULARY.fullmatch(base):
            if not (name.endswith(".json") and _ends_like_indented_json(store, file)):
                self._check_vocabulary(name)
        elif name.endswith(".json"):
            with read_errors.explained(store, file):
                self._settings[name] = documents.parse_object(read_whole(store, file))

    def _check_vocabulary(self, name: str, *, thoroughly: bool = False) -> None:
        store, file = self.reference.store, posixpath.join(self.reference.prefix, name)
        with read_errors.explained(store, file):
            data = read_whole(store, file)
            if name.endswith(".json"):
                documents.parse_object(data)
            elif name.endswith(".jinja"):
                documents.check_template(data)
            elif name.endswith(".model"):
                documents.check_sentencepiece(data)
            elif thoroughly or not data.endswith(b"\n"):
                documents.check_lines(data, self._entries_like(name))

    def _entries_like(self, name: str) -> list[Any] | None:
        """What `tokenizer.json` holds of `vocab.txt` or of `merges.txt`."""
        folder, base = posixpath.split(name)
        if (whole := posixpath.join(folder, "tokenizer.json")) not in self._names:
            return None
        store, file = self.reference.store, posixpath.join(self.reference.prefix, whole)
        with read_errors.explained(store, file):
            model = documents.parse_object(read_whole(store, file)).get("model")
        entries = model.get(base.removesuffix(".txt")) if isinstance(model, dict) else None
        return list(entries) if isinstance(entries, (list, dict)) else None

    @property
    def _loaded(self) -> list[str]:
        """The ranks' shares of the model stand in only for whole weights that are not there."""
        has_model = any(not posixpath.dirname(name) for name in self._weights)
        return [
            name
            for name, reader in self._readers.items()
            if (
                reader.summary.is_loadable and not (has_model and self._shares[name] == "model")
                if name in self._shares
                else not (layout.is_distributed(name) or is_empty_adapter(name, reader))
            )
        ]

    @functools.cached_property
    def _keys(self) -> dict[str, str]:
        """Each file's place in the tree, with `/` between its levels."""
        keys: dict[str, str] = {}
        taken = {posixpath.dirname(n) for n in self._names if not layout.is_distributed(n)}
        weights = self._weights
        for name in dict.fromkeys([*weights, *self._loaded, *self._settings]):
            stem = posixpath.splitext(name.removesuffix(layout.INDEX))[0]
            model = posixpath.join(posixpath.dirname(name), "model")
            choices = [model] * (name in weights) + [stem]
            if name in self._shares:
                choices = [self._shares[name], posixpath.dirname(name)]
            keys[name] = next((key for key in choices if key not in taken), name)
            taken.add(keys[name])
        return keys

    @functools.cached_property
    def _places(self) -> dict[str, tuple[ForeignReader, str]]:
        """The reader that has each tensor, and the tensor's name there."""
        if not self.summary.is_loadable:
            raise SurefootError(
                f"Surefoot checks {quoted(self.path)}, but only its own library can load it.",
                path=self.path,
                remedy=f"Use `{self.summary.resume.format(repr(self.path))}`.",
            )
        return {
            f"{self._keys[name]}/{tensor}": (self._readers[name], tensor)
            for name in self._loaded
            for tensor in self._readers[name].tensors
        }

    @functools.cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:  # type: ignore[override]
        return {name: reader.tensors[own] for name, (reader, own) in self._places.items()}

    @functools.cached_property
    def tree(self) -> trees.Plain:  # type: ignore[override]
        self._places  # noqa: B018 (It refuses what cannot be loaded.)
        tree: dict[str, Any] = {}
        for name, key in self._keys.items():
            value = (
                self._settings[name] if name in self._settings else self._readers[name].tree.value
            )
            try:
                value = trees.rebuild(value, functools.partial(_moved, key))
            except MalformedError as error:  # A long run's log of losses is no damage.
                log.warning("Leaving out %s of %s: %s.", quoted(name), quoted(self.path), error)
                continue
            folder, _, stem = key.rpartition("/")
            (tree.setdefault(folder, {}) if folder else tree)[stem] = value
        return trees.Plain(tree)

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        wanted = read_errors.known_names(self.path, names, self.tensors)
        by_reader: dict[ForeignReader, dict[str, str]] = {}
        for name in wanted:
            reader, own = self._places[name]
            by_reader.setdefault(reader, {})[own] = name
        arrays = {
            renamed[own]: array
            for reader, renamed in by_reader.items()
            for own, array in reader.read(renamed).items()
        }
        return {name: arrays[name] for name in wanted}

    def stored_size(self, name: str) -> int:
        reader, own = self._places[name]
        return reader.stored_size(own)

    def blocks(self, name: str) -> Iterator[Array]:
        reader, own = self._places[name]
        return reader.blocks(own)

    def verify(self, copy: Store | None = None) -> None:
        for name in self._names:
            if name in self._readers:
                self._readers[name].verify(copy)
            elif layout.VOCABULARY.fullmatch(posixpath.basename(name)):
                self._check_vocabulary(name, thoroughly=True)


def is_empty_adapter(name: str, reader: ForeignReader) -> bool:
    """PEFT saves one if a filter matches no name, or under ZeRO stage 3."""
    if not (posixpath.basename(name).startswith("adapter_model.") and reader.summary.is_loadable):
        return False
    return not any(all(info.shape) for info in reader.tensors.values())


def _moved(key: str, leaf: Any, keys: object) -> Any:
    return leaf.renamed(f"{key}/{leaf.name}") if isinstance(leaf, trees.Slot) else leaf


def _ends_like_indented_json(store: Store, file: str) -> bool:
    """Only the last brace starts a line, so this spares parsing a vocabulary of many megabytes."""
    with read_errors.explained(store, file):
        size = store.stat(file).size
        tail = read_bytes(store, file, max(0, size - _TAIL), min(size, _TAIL))
    return tail.rstrip().endswith(b"\n}")
