"""Tells a checkpoint that has diverged from one whose masks have always held inf or NaN."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from surefoot.catalog import lookup, retention
from surefoot.catalog.entries import Scan
from surefoot.codec.finite import is_finite
from surefoot.errors import PathError, SurefootError
from surefoot.formats.base import Reader, Reference
from surefoot.runtime.wording import quoted, some
from surefoot.storage import Store

_SHARD = re.compile(r"-[0-9]{5}-of-[0-9]{5}")


class Divergence(NamedTuple):
    step: int
    tensors: list[str]
    finite_step: int
    finite_path: str

    @property
    def reason(self) -> str:
        return (
            f"Step {self.step} has inf or NaN in {some(self.tensors)}, where none was found at "
            f"step {self.finite_step}."
        )

    @property
    def remedy(self) -> str:
        call = f"run.resume(state, {self.finite_path!r})"
        return f"That checkpoint is spared; to go back to it, call {call}."

    @property
    def note(self) -> str:
        """For whoever reads the checkpoint, and does not go on from it."""
        return f"{self.reason} To use that one, pass {quoted(self.finite_path)}."


def of(scan: Scan, prefix: str) -> Divergence | None:
    """It names the last checkpoint before the first of those tensors turned."""
    for history in scan.histories().values():
        for position, entry in enumerate(history):
            if entry.prefix == prefix:
                earlier = [e for e in history[: position + 1] if e.about.step <= entry.about.step]
                if spared := retention.before_nan(earlier):
                    finite = min(spared.values(), key=earlier.index)
                    tensors = [name for name in spared if spared[name] is finite]
                    return Divergence(entry.about.step, tensors, finite.about.step, finite.path)
    return None


def finiteness(folder: Store, files: Iterable[str]) -> dict[str, bool]:
    """Whether each tensor in these files is finite. Raises `PathError` if the storage cannot tell.

    A file that is damaged, or that only its own library can load, says nothing.
    """
    found: dict[str, bool] = {}
    for file in files:
        try:
            reference = lookup.resolve(folder.locate(file))
            if isinstance(reference, Reference) and not file.endswith(".json"):
                # Two models may name their tensors alike, and the next save may cut other shards.
                reader, model = reference.open(), _SHARD.sub("", file)
                found |= {f"{model}:{n}": _is_finite(reader, n) for n in reader.tensors}
        except PathError:
            raise
        except SurefootError:
            continue
    return found


def _is_finite(reader: Reader, name: str) -> bool:
    dtype = reader.tensors[name].dtype
    if not dtype.startswith(("float", "bfloat", "complex")):
        return True
    blocks = map(np.ascontiguousarray, reader.blocks(name))
    return all(is_finite(block.view("u1").data, dtype) for block in blocks)


def not_finite_in(reference: Reference, tensors: Collection[str]) -> set[str]:
    """Those of `tensors` that hold inf or NaN there, as far as their values can be read."""
    found: set[str] = set()
    with contextlib.suppress(OSError, SurefootError):
        reader = reference.open()
        for name in reader.tensors.keys() & set(tensors):
            if not _is_finite(reader, name):
                found.add(name)
    return found
