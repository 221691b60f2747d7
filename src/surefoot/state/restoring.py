"""Loads a checkpoint in three passes, so that the first two can fail and change nothing."""

import functools
from collections.abc import Callable
from typing import Any

from surefoot._logging import log
from surefoot._text import quoted
from surefoot.codec import slices
from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.codec.tensors import Stored, Window, Windowed
from surefoot.errors import MismatchError
from surefoot.state import containers, frameworks, graphs, nodes
from surefoot.state.matching import Plan
from surefoot.state.nodes import ABSENT, Branch, Object, Tensor
from surefoot.state.places import Place
from surefoot.state.workers import ALONE, Worker


def restore(stored: Stored, into: Any = None, worker: Worker | None = None) -> Any:
    """Matches, reads, then assigns. Returns the tree, which is `into` itself if that is mutable."""
    return prepare(stored, into, worker)()


def prepare(stored: Stored, into: Any, worker: Worker | None) -> Callable[[], Any]:
    """Matches and reads. What it returns does the assigning.

    `worker` is the one that resumes. Any other reader gets worker 0's own entries.
    """
    if into is None:
        root = _flat_tree(stored) if stored.tree is None else nodes.parse(stored)
        arrays = _read(stored, [n for n in nodes.descendants(root) if isinstance(n, Tensor)])
        return lambda: nodes.build(
            root, lambda n: arrays[n.name].tobytes() if n.origin == "bytes" else arrays[n.name]
        )

    containers.check_size(into, Place())
    graph = functools.cache(lambda: graphs.read(stored))
    if stored.tree is None:
        root = _tree_like(into, stored, graph, Place())
    else:
        root = nodes.parse(stored, (worker or ALONE).rank)
    plan = Plan(root, into, stored, graph, worker or ALONE)
    if plan.problems:
        raise MismatchError(
            f"Cannot load {quoted(stored.path)}: it does not fit the target.\n"
            + "".join(f"  {problem}\n" for problem in plan.problems)
            + "Nothing was changed.",
            path=stored.path,
            remedy="Build the state as it was when it was saved, or load with no target to see "
            "what the checkpoint holds.",
        )
    needed = {**_read(stored, plan.needed), **_read_windows(stored, plan.windows)}

    def assign() -> Any:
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


def _flat_tree(stored: Stored) -> Branch:
    """A checkpoint of TensorFlow's has no tree, only tensor names and perhaps a graph."""
    return Branch("dict", {name: _tensor(stored, name) for name in stored.tensors})


def _tree_like(target: Any, stored: Stored, graph: Callable[[], graphs.Graph], place: Place) -> Any:
    """The target's own structure, with the tensor or object that each path names, or `ABSENT`."""
    kind = None if frameworks.is_trackable(target) else containers.kind_of(target)
    if kind is not None:
        place = place.inside(target)
        entries = containers.entries(target, kind).items()
        return Branch(kind, {k: _tree_like(v, stored, graph, place.child(k)) for k, v in entries})
    if place.path in stored.tensors:
        return _tensor(stored, place.path)
    if graphs.KEY not in stored.tensors:
        return ABSENT
    number = 0
    for key in place.keys:
        number = graph()[number].children.get(str(key), -1)
        if number < 0:
            return ABSENT
    if name := graph()[number].tensors.get(graphs.VALUE):
        return _tensor(stored, name, number)
    if not frameworks.is_trackable(target):
        return ABSENT
    return Object(None, None, number=number)


def _tensor(stored: Stored, name: str, number: int | None = None) -> Tensor:
    dtype, shape = stored.tensors[name]
    info = TensorInfo(dtype.removeprefix("q"), shape)  # Quantized types are read as integers.
    return Tensor(name, info, number=number)
