"""Matches a checkpoint, verifies it, and only then assigns, so that a fault changes nothing."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from surefoot.codec import dtypes, slices
from surefoot.codec.dtypes import Array
from surefoot.codec.tensors import Stored, Streamed, Window, Windowed
from surefoot.errors import MismatchError
from surefoot.runtime import resources
from surefoot.runtime.logging import log
from surefoot.runtime.wording import quoted
from surefoot.state import nodes, second_pass, suggestions, worker_differences
from surefoot.state.load_plan import Fitting, saved_tree
from surefoot.state.matcher import Plan, lacking
from surefoot.state.nodes import Tensor
from surefoot.state.options import EXACT, Options
from surefoot.state.places import Place
from surefoot.state.workers import ALONE, Worker

_HELD_BYTES = 32 << 20  # So little is read only once.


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
        if warning := lacking(root, Place(), stored.path):
            log.warning("%s", warning)
        make = nodes.sharing(lambda n, array: array.tobytes() if n.origin == "bytes" else array)
        return lambda: nodes.build(root, lambda node: make(node, arrays[node.name]))

    stored = worker_differences.as_seen_by(stored, worker) if worker else stored
    fitting = Fitting(stored, into, worker or ALONE)
    plan = fitting.plan(options)
    if plan.problems:
        raise MismatchError(
            f"Cannot load {quoted(stored.path)}: it does not fit the target.\n"
            + "".join(f"  {problem}\n" for problem in plan.problems)
            + "Nothing was changed.",
            path=stored.path,
            remedy=suggestions.remedy(fitting, options),
        )
    stream, later = None, _to_stream(stored, plan)
    if isinstance(stored, Streamed) and later:
        stored.check(later)
        stream = second_pass.Stream(stored, [node.name for node in plan.needed])
    now = [node for node in plan.needed if node.name not in later] if later else plan.needed
    needed = {**_read(stored, now), **_read_windows(stored, plan.windows)}

    def assign() -> Any:
        for warning in plan.warnings:
            log.warning("%s", warning)
        if plan.other_counts and worker and worker.rank == 0:
            _warn_of_other_count(stored, plan.other_counts, worker.size)
        result = plan.assign(needed, stream)
        second_pass.note_loaded(plan.needed)
        return result

    return assign


def _to_stream(stored: Stored, plan: Plan) -> dict[str, None]:
    """The tensors that are verified now and read again later, rather than held in memory."""
    infos = collections.Counter(node.info for node in plan.later)
    size = sum(dtypes.byte_count(*info) * count for info, count in infos.items())
    if size <= _HELD_BYTES or not isinstance(stored, Streamed):
        return {}
    if stored.is_slow and resources.fits(sum(map(second_pass.size_of, plan.needed))):
        return {}
    # A tensor may be named twice, and be wanted whole in one of its places.
    held = collections.Counter(node.name for node in plan.needed)
    held.subtract(node.name for node in plan.later)
    return {node.name: None for node in plan.later if not held[node.name]}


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
        for name, node in by_name.items():
            if node.as_bytes or node.info[0] == "string":
                arrays[name] = node.decode(arrays[name])
        return arrays
    except ValueError as error:
        raise nodes.malformed(stored, error) from error
