"""Loads a checkpoint in three passes, so that the first two can fail and change nothing."""

import functools
from collections.abc import Callable
from typing import Any

from surefoot._logging import log
from surefoot._text import quoted
from surefoot.codec import slices
from surefoot.codec.dtypes import Array
from surefoot.codec.tensors import Stored, Window, Windowed
from surefoot.errors import MismatchError
from surefoot.state import flat, graphs, nodes
from surefoot.state.matching import Plan
from surefoot.state.personal import ALONE, Worker
from surefoot.state.places import Place


def restore(stored: Stored, into: Any = None, worker: Worker | None = None) -> Any:
    """Matches, reads, then assigns. Returns the tree, which is `into` itself if that is mutable."""
    return prepare(stored, into, worker)()


def prepare(stored: Stored, into: Any, worker: Worker | None) -> Callable[[], Any]:
    """Matches and reads. What it returns does the assigning.

    `worker` is the one that resumes. Any other reader gets worker 0's own entries.
    """
    if into is None:
        root = flat.by_name(stored) if stored.tree is None else nodes.parse(stored)
        arrays = _read(stored, [n for n in nodes.descendants(root) if isinstance(n, nodes.Tensor)])
        return lambda: nodes.build(
            root, lambda n: arrays[n.name].tobytes() if n.origin == "bytes" else arrays[n.name]
        )

    graph = functools.cache(lambda: graphs.read(stored))
    if stored.tree is None:
        root = flat.shaped_like(into, stored, graph, Place())
    else:
        root = nodes.parse(stored, (worker or ALONE).rank)
    plan = Plan(root, into, stored, graph, worker or ALONE)
    if plan.problems:
        raise MismatchError(
            f"Cannot load {quoted(stored.path)}: it does not fit the target.\n"
            + "".join(f"  {problem}\n" for problem in plan.problems)
            + "Nothing was changed. Build the state as it was when it was saved, "
            "or load with no target to see what the checkpoint holds."
        )
    needed = {**_read(stored, plan.needed), **_read_windows(stored, plan.windows)}

    def assign() -> Any:
        if plan.regrouped and worker and worker.rank == 0:
            _warn_of_regrouping(stored, plan.regrouped, worker.size)
        return plan.assign(needed)

    return assign


def _warn_of_regrouping(stored: Stored, entries: list[tuple[Place, int]], size: int) -> None:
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


def _read_windows(stored: Stored, windows: dict[Window, nodes.Tensor]) -> dict[Any, Array]:
    if not windows:
        return {}
    if isinstance(stored, Windowed):
        arrays = stored.read_windows(windows)
    else:
        whole = stored.read(name for name, _ in windows)
        arrays = {(name, box): slices.crop(whole[name], box).copy() for name, box in windows}
    return {window: node.decode(arrays[window]) for window, node in windows.items()}


def _read(stored: Stored, needed: list[nodes.Tensor]) -> dict[str, Array]:
    by_name = {node.name: node for node in needed}
    arrays = stored.read(list(by_name))
    try:
        return {name: node.decode(arrays[name]) for name, node in by_name.items()}
    except ValueError as error:
        raise nodes.malformed(stored, error) from error
