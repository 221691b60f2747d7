"""Tells a checkpoint that has diverged from one whose masks have always held inf or NaN."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from surefoot._text import quoted, some
from surefoot.catalog import retention
from surefoot.catalog.entries import Scan
from surefoot.codec import dtypes
from surefoot.errors import SurefootError
from surefoot.formats.base import Reference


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


def not_finite_in(reference: Reference, tensors: Collection[str]) -> set[str]:
    """Those of `tensors` that hold inf or NaN there, as far as their values can be read."""
    found: set[str] = set()
    with contextlib.suppress(OSError, SurefootError), np.errstate(invalid="ignore"):
        reader = reference.open()
        for name in reader.tensors.keys() & set(tensors):
            is_numeric = dtypes.BY_NAME[reader.tensors[name].dtype].width
            if is_numeric and not all(np.isfinite(block).all() for block in reader.blocks(name)):
                found.add(name)
    return found
