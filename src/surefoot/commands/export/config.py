"""The files that go beside a model's weights: its configuration and its tokenizer."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from surefoot.catalog.entries import Entry
from surefoot.codec import documents
from surefoot.commands.export import files
from surefoot.errors import DamagedError, NotFoundError, SurefootError
from surefoot.formats import read_errors
from surefoot.formats.base import Listing
from surefoot.formats.folders import FolderFormat, read_whole, subfolder, under
from surefoot.formats.huggingface.layout import ADAPTER_CONFIG, CONFIG, matching
from surefoot.runtime.wording import quoted
from surefoot.storage import Store, open_store, privacy

# Only these are published. Trainer's arguments are a pickle, and may hold a token.
_MODEL = re.compile(r"generation_config\.json|(configuration|modeling)_\w+\.py")
_TOKENIZER = re.compile(
    r"(tokenizer|(video_)?preprocessor|processor)_config\.json|chat_template\.(json|jinja)"
    r"|(tokenizer|special_tokens_map|added_tokens|normalizer|tekken|(\w+_)?vocab(-\w+)?)\.json"
    r"|(vocab|merges|dict)\.txt|bpe\.codes|.+\.(spm|tiktoken)"
    r"|(tokenizer|tiktoken|spiece|spm(_char)?|sentencepiece(\.bpe)?)\.model(\.v\w+)?"
    r"|(tokenization|(image_|video_)?processing|feature_extraction)_\w+\.py"
)
_TEMPLATES = "additional_chat_templates"
_TYPE_KEYS = ("dtype", "torch_dtype")  # transformers 5 reads the first, and others the second


class Document(NamedTuple):
    folder: Store
    data: bytes


class Config(NamedTuple):
    documents: dict[str, Document]
    file: str | None  # the one that says what the weights are for
    settings: dict[str, Any]  # from that file

    @property
    def is_adapter(self) -> bool:
        return self.file == ADAPTER_CONFIG

    @property
    def stem(self) -> str:
        """Of the files that its library loads the weights from."""
        if self.is_adapter:
            return "adapter_model"
        return "diffusion_pytorch_model" if "_diffusers_version" in self.settings else "model"

    def write(self, create: files.Create, dtype: str | None) -> None:
        for name, (folder, data) in self.documents.items():
            is_typed = dtype and name == CONFIG and self.stem == "model"
            typed = _retyped(self.settings, dtype) | dict.fromkeys(_TYPE_KEYS, dtype)
            with privacy.no_more_open_than(folder, [name]):
                files.write_whole(create, name, files.as_json(typed) if is_typed else data)


def _retyped(settings: dict[str, Any], dtype: str | None) -> dict[str, Any]:
    """The parts of a model, such as its `text_config`, may each name their type."""
    result = dict(settings)
    for key, value in settings.items():
        if key in _TYPE_KEYS and value is not None:
            result[key] = dtype
        elif key.endswith(("_config", "encoder", "decoder")) and isinstance(value, dict):
            result[key] = _retyped(value, dtype)
    return result


def given(path: str) -> Listing:
    """The folder that `--config` names."""
    store = open_store(path)
    if (above := store.parent())[1] in (CONFIG, ADAPTER_CONFIG):
        store = above[0]
    folder = Listing(store)
    if not (_describing_file(folder) or _tokenizer_files(folder)):
        raise _no_config(folder)
    return folder


def find(entry: Entry, root: str, named: Listing | None) -> Config:
    """The configuration and the tokenizer each come from `named`, or else from the checkpoint."""
    own = _own_folders(entry, root)
    folders = [named, *own] if named else own
    # An adapter is no whole model, whatever configuration it is given.
    adapters = [each for each in own[:1] if _describing_file(each) == ADAPTER_CONFIG]
    if adapters and not (named and _describing_file(named) == ADAPTER_CONFIG):
        model: Listing | None = adapters[0]
    else:
        model = next(filter(_describing_file, folders), None)
    if named and not model:
        raise _no_config(named)
    found: dict[str, Document] = {}
    file = _describing_file(model) if model else None
    if model and file:
        found |= _read(model, [file, *matching(_MODEL, model.files) * (file == CONFIG)])
    if tokenizer := next(filter(_tokenizer_files, folders), None):
        found |= _read(tokenizer, _tokenizer_files(tokenizer))
    return Config(found, file, documents.parse_object(found[file].data) if file else {})


def _own_folders(entry: Entry, root: str) -> list[Listing]:
    """The one that has the weights, such as a named adapter's, and then the checkpoint's."""
    store = entry.reference.store
    if isinstance(entry.reference.format, FolderFormat):
        folder = Listing(store.child(entry.prefix))
        inner = subfolder(folder, root.partition("/")[0])
        return [inner, folder] if inner and _describing_file(inner) else [folder]
    folder = Listing(store)
    if entry.prefix.startswith("adapter_model.") and folder.has_file(ADAPTER_CONFIG):
        return [folder]
    # Any project may have a `config.json`, which is not for publishing.
    if _describing_file(folder) == CONFIG:
        with read_errors.explained(store, CONFIG):
            is_models = store.stat(CONFIG).size and b'"model_type"' in read_whole(store, CONFIG)
        if is_models:
            return [folder]
    return []


def _describing_file(folder: Listing) -> str | None:
    return next(filter(folder.has_file, (ADAPTER_CONFIG, CONFIG)), None)


def _tokenizer_files(folder: Listing) -> list[str]:
    templates = inner.files if (inner := subfolder(folder, _TEMPLATES)) else []
    return [*matching(_TOKENIZER, folder.files), *under(_TEMPLATES, templates)]


def _read(folder: Listing, names: list[str]) -> dict[str, Document]:
    found = {}
    for name in names:
        try:
            with read_errors.explained(folder.store, name):
                is_empty = not (name.endswith(".json") or folder.store.stat(name).size)
                data = b"" if is_empty else read_whole(folder.store, name)
                if name.endswith(".json"):
                    documents.parse_object(data)
        except DamagedError as error:  # No earlier checkpoint would mend what `--config` names.
            remedy = "Restore it from a copy, or pass another folder as --config."
            raise SurefootError(error.reason, path=error.path, remedy=remedy) from None
        found[name] = Document(folder.store, data)
    return found


def _no_config(folder: Listing) -> NotFoundError:
    path = folder.store.locate()
    return NotFoundError(
        f"There is no {quoted(CONFIG)} in {quoted(path)}.",
        path=path,
        remedy="Pass --config a folder, such as one that `model.config.save_pretrained` and "
        "`tokenizer.save_pretrained` have written. Nothing is downloaded.",
    )
