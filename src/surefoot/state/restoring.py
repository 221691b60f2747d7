"""Loads a checkpoint in three passes, so that the first two can fail and change nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from surefoot._logging import log
from surefoot._text import quoted
from surefoot.codec import slices
from surefoot.codec.dtypes import Array
from surefoot.codec.tensors import Stored, Window, Windowed
from surefoot.errors import MismatchError
from surefoot.state import nodes, suggesting
from surefoot.state.fitting import Fitting, saved_tree
from surefoot.state.nodes import Tensor
from surefoot.state.options import EXACT, Options
from surefoot.state.places import Place
from surefoot.state.workers import ALONE, Worker


def restore(
    stored: Stored, into: Any = None, worker: Worker | None = None, options: Options = EXACT
) -> Any:
    """Matches, reads, then assigns. Returns the tree, which is `into` itself if that is mutable."""
    return prepare(stored, into, worker, options)()


def prepare(
    stored: Stored, into: Any, worker: Worker | None, options: Options
) -> Callable[[], Any]:
    """Matches and reads. What it returns does the assigning.

    `worker` is the one that resumes. Any other reader gets worker 0's own entries.
    """
    if into is None:
        root = saved_tree(stored, options.rename)
        arrays = _read(stored, [n for n in nodes.descendants(root) if isinstance(n, Tensor)])
        return lambda: nodes.build(
            root, lambda n: arrays[n.name].tobytes() if n.origin == "bytes" else arrays[n.name]
        )

    fitting = Fitting(stored, into, worker or ALONE)
    plan = fitting.plan(options)
    if plan.problems:
        raise MismatchError(
            f"Cannot load {quoted(stored.path)}: it does not fit the target.\n"
            + "".join(f"  {problem}\n" for problem in plan.problems)
            + "Nothing was changed.",
            path=stored.path,
            remedy=suggesting.remedy(fitting, options),
        )
    needed = {**_read(stored, plan.needed), **_read_windows(stored, plan.windows)}

    def assign() -> Any:
        for warning in plan.warnings:
            log.warning("%s", warning)
        if plan.other_counts and worker and worker.rank == 0:
            _warn_of_other_count(stored, plan.other_counts, worker.size)
        return plan.assign(needed)

    return assign


def _warn_of_other_count(stored: Stored, entries: list[tuple[Place, int]], size: int) -> None:
    count = max(count for _, count in entries)
    outcome = f"Workers from {count} on keep the values that they have."
    if count == 1:
        outcome = "Every worker gets the same values; reseed or move on those that should differ."
    elif count > size:
        outcome = f"What workers from {size} on saved is not used."
    log.warning(
        "%s holds %s for %d worker(s), and is being loaded by %d. %s",
        quoted(stored.path),
        ", ".join(str(place) for place, _ in entries[:10]),
        count,
        size,
        outcome,
    )


def _read_windows(stored: Stored, windows: dict[Window, Tensor]) -> dict[Any, Array]:
    if not windows:
        return {}
    if isinstance(stored, Windowed):
        arrays = stored.read_windows(windows)
    else:
        whole = stored.read(name for name, _ in windows)
        arrays = {(name, box): slices.crop(whole[name], box).copy() for name, box in windows}
    return {window: node.decode(arrays[window]) for window, node in windows.items()}


def _read(stored: Stored, needed: list[Tensor]) -> dict[str, Array]:
    by_name = {node.name: node for node in needed}
    arrays = stored.read(list(by_name))
    try:
        return {name: node.decode(arrays[name]) for name, node in by_name.items()}
    except ValueError as error:
        raise nodes.malformed(stored, error) from error
