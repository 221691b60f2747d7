"""What other libraries' formats have in common. Surefoot reads them, and never changes them."""

from __future__ import annotations

import functools
import re
import types
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from surefoot.codec import blocks
from surefoot.codec.dtypes import Array, TensorInfo, byte_count
from surefoot.codec.manifest import Manifest
from surefoot.codec.trees import Plain
from surefoot.errors import NotFoundError, PathError, SurefootError
from surefoot.formats import read_errors
from surefoot.formats.base import Format, Listing, Reference
from surefoot.runtime.wording import quoted
from surefoot.storage import Store, read_bytes

TORCH_SUFFIXES = (".pt", ".pth", ".pth.tar", ".pt.tar", ".ckpt", ".ptl", ".torchscript")
# Checkpoints go by these names, but so do many other files.
VAGUE_SUFFIXES = (".bin", ".pkl", ".tar")
# Each of these belongs to one format alone.
OWN_SUFFIXES = (".safetensors", ".npz", ".npy", ".keras", ".h5", ".hdf5")
SUFFIXES = (*TORCH_SUFFIXES, *OWN_SUFFIXES, ".msgpack")
FLAX_NAME = re.compile(r"checkpoint_[0-9]+")  # Flax's `save_checkpoint` adds no suffix.

_HEAD = 4096
_STEP_KEYS = ("global_step", "step")
# The digits in `resnet50` are part of a model's name, and those in `loss=0.25` are a score.
_STEP = re.compile(
    r"(?:^|[-_= ]|(?<![0-9])\.|steps?|epochs?|ep|iter|ckpt|checkpoint|model|weights|snapshot)"
    r"(?<!-of-)([0-9]{1,18})(?:[-_]steps)?$",
    re.IGNORECASE,
)
_NAMED_STEP = re.compile(
    r"(?:steps?|epochs?|(?<![a-z])ep|iter(?:ation)?|ckpt|checkpoint)[-_= .]?[0-9]+$"
    r"|[0-9][-_]steps$",
    re.IGNORECASE,
)


class Summary(NamedTuple):
    """What a checkpoint's headers say of it."""

    kind: str  # for people, such as "torch.save" or "Trainer"
    checksummed: bool  # whether `verify` proves every byte of its tensors, or only that they exist
    step: int | None = None  # the one recorded inside
    resume: str = ""  # how its library goes on from it, with `{}` for the path as Python spells it
    is_loadable: bool = True  # False for a format that is only checked
    metrics: Mapping[str, float] = types.MappingProxyType({})  # those that its library recorded
    omits_frozen: bool = False  # whether its library was told to leave frozen parameters out


class ForeignReader(ABC):
    """A `Reader`. Making one reads only headers, and raises `DamagedError` if it is incomplete."""

    summary: Summary
    tree: Plain
    tensors: Mapping[str, TensorInfo]
    data_files: Sequence[str] = ()

    def __init__(self, reference: Reference) -> None:
        self.reference, self.path = reference, reference.path

    @abstractmethod
    def read(self, names: Iterable[str]) -> dict[str, Array]:
        """Checked, writable, C-ordered arrays in native byte order, which share no bytes."""

    @abstractmethod
    def verify(self, copy: Store | None = None) -> None:
        """Reads every byte in bounded memory, and checks whatever has a checksum."""

    def stored_size(self, name: str) -> int:
        return byte_count(*self.tensors[name])

    def blocks(self, name: str) -> Iterator[Array]:
        return blocks.of_array(self.read([name])[name])


class CheckedOnly(ForeignReader):
    """The reader of a format that can be verified, but that only its own library can load."""

    remedy: str  # names that library's call

    def _refusal(self) -> SurefootError:
        reason = f"Surefoot checks {self.summary.kind} checkpoints, but does not load them: "
        return SurefootError(f"{reason}{quoted(self.path)}.", path=self.path, remedy=self.remedy)

    def __getattr__(self, name: str) -> Any:
        raise self._refusal() if name in ("tree", "tensors") else AttributeError(name)

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        raise self._refusal()


class Deferred(ForeignReader):
    """A reader that checks a checkpoint at once, and opens its contents when they are wanted."""

    @abstractmethod
    def open_contents(self) -> ForeignReader: ...

    @functools.cached_property
    def contents(self) -> ForeignReader:
        with read_errors.explained(self.reference.store, self.reference.prefix):
            return self.open_contents()

    @property
    def tree(self) -> Plain:  # type: ignore[override]
        return self.contents.tree

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:  # type: ignore[override]
        return self.contents.tensors

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        return self.contents.read(names)

    def blocks(self, name: str) -> Iterator[Array]:
        return self.contents.blocks(name)


class ForeignFormat(Format):
    """Its checkpoints are a scan's `others`, which no Run resumes from unasked, or deletes."""

    is_foreign = True

    @abstractmethod
    def open(self, reference: Reference) -> ForeignReader: ...

    def named_step(self, prefix: str) -> int | None:
        return step_in_name(prefix)

    def step_in(self, prefix: str) -> int:
        return self.named_step(prefix) or 0

    def describe(self, reference: Reference) -> Manifest:
        with read_errors.explained(reference.store, reference.index_file):
            summary = self.open(reference).summary
            modified = reference.store.stat(reference.index_file).modified
        return Manifest("", step_of(reference, summary) or 0, modified, {}, ())


class Sample(NamedTuple):
    """A file and its first bytes, by which a format knows its own."""

    store: Store
    name: str
    size: int
    head: bytes
    is_unreadable: bool = False

    def ends_with(self, *suffixes: str) -> bool:
        return self.name.lower().endswith(suffixes)


class FileFormat(ForeignFormat):
    """A format whose checkpoint is one file. The first in `FORMATS` to claim a file has it."""

    @abstractmethod
    def claims(self, sample: Sample) -> bool:
        """Whether the file is this format's, or was before it was damaged.

        A file that a user names may have any suffix.
        """

    def discover(self, listing: Listing) -> list[Reference]:
        found: list[Reference] = []
        for file in listing.derived(candidates):
            try:
                found += filter(None, [self.resolve(listing, file)])
            except PathError:
                # The last format takes it, so that it is reported and the rest are still found.
                listing.derived(_samples)[file] = Sample(listing.store, file, 0, b"", True)
        return found

    def resolve(self, listing: Listing, name: str) -> Reference | None:
        samples = listing.derived(_samples)
        try:
            if name not in samples and name and listing.has_file(name):
                samples[name] = sample_of(listing.store, name, listing.entries[name].size)
            if name in samples and self.claims(samples[name]):
                return Reference(self, listing.store, name, (name,))
        except NotFoundError:
            pass  # It has been deleted since the listing.
        return None


def candidates(listing: Listing) -> list[str]:
    """The files that are named like checkpoints. It takes no read to tell."""
    suffixes = (*SUFFIXES, *VAGUE_SUFFIXES)
    files = (file for file in listing.files if file[0] != ".")
    return [file for file in files if file.lower().endswith(suffixes) or FLAX_NAME.fullmatch(file)]


def _samples(listing: Listing) -> dict[str, Sample]:
    return {}


def sample_of(store: Store, name: str, size: int) -> Sample:
    with read_errors.explained(store, name):
        return Sample(store, name, size, read_bytes(store, name, 0, min(size, _HEAD)))


def stem(name: str) -> str:
    """A name without its folders and its checkpoint's suffix."""
    name = name.rpartition("/")[2]
    suffixes = (".weights.h5", *SUFFIXES, *VAGUE_SUFFIXES)
    return name[
        : len(name) - max((len(s) for s in suffixes if name.lower().endswith(s)), default=0)
    ]


def step_in_name(name: str) -> int | None:
    return int(match[1]) if (match := _STEP.search(stem(name))) else None


def says_step(name: str) -> bool:
    """Whether a word in the name says that its number is a step, as none in `vit_224.pth` does."""
    return bool(_NAMED_STEP.search(stem(name)))


def step_of(reference: Reference, summary: Summary) -> int | None:
    assert isinstance(reference.format, ForeignFormat)
    return reference.format.named_step(reference.prefix) if summary.step is None else summary.step


def recorded_step(value: Any) -> int | None:
    """The step at the top of a tree, if it has one."""
    steps = (value.get(key) for key in _STEP_KEYS) if isinstance(value, dict) else ()
    return next((step for step in steps if type(step) is int and 0 <= step < 1 << 63), None)


def recorded_metrics(values: Any) -> dict[str, float]:
    """The numbers at the top of a dict."""
    items = values.items() if isinstance(values, dict) else ()
    numbers = {k: v for k, v in items if type(v) is float or (type(v) is int and abs(v) < 1 << 63)}
    return {str(name): float(value) for name, value in numbers.items()}
