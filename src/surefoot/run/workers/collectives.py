"""Agreement through the engine's collectives. Only the thread that trains may use these."""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from surefoot import errors
from surefoot.errors import DamagedError, SurefootError
from surefoot.runtime.distributed_engines import Group
from surefoot.runtime.wording import cause, printable

T = TypeVar("T")

_SHORT = 64  # bytes. What fits takes one collective, and the rest two.
_NAMED = 8
_LONGEST_REASON = 4000

# These errors already name the workers that they came from, and may be passed on again.
_attributed: weakref.WeakSet[SurefootError] = weakref.WeakSet()


def exchange(group: Group, topic: str, value: Any) -> list[Any]:
    """Every worker's JSON value, by rank."""
    text = json.dumps([topic, value]).encode()
    rows = _gather(group, text, _SHORT, topic)
    if (longest := max(length for length, _ in rows)) > _SHORT:
        # A power of two, since JAX compiles for each length.
        rows = _gather(group, text, 1 << (longest - 1).bit_length(), topic)
    parsed = {data: json.loads(data) for data in {data for _, data in rows}}
    topics = [parsed[data][0] for _, data in rows]
    if others := [rank for rank, other in enumerate(topics) if other != topics[0]]:
        raise SurefootError(
            f"The workers are out of step: worker 0 is at {topics[0]}, and {listed(others)} at "
            f"{topics[others[0]]}.",
            remedy="Every worker must open the Run, resume and read stop_requested at the same "
            "points.",
        )
    return [parsed[data][1] for _, data in rows]


def _gather(group: Group, text: bytes, room: int, topic: str) -> list[tuple[int, bytes]]:
    body = np.frombuffer(text[:room].ljust(room), "<i4")
    try:
        rows = np.asarray(group.gather(np.array([group.rank, len(text), *body], np.int32)))
    except Exception as error:
        raise SurefootError(
            f"Worker {group.rank} lost touch with the others at {topic}: {cause(error)}.",
            remedy="One has probably failed; see its output, then start them all again to resume.",
        ) from error
    return [(int(r[1]), r[2:].astype("<i4").tobytes()) for r in rows[np.argsort(rows[:, 0])]]


def together(
    group: Group, topic: str, work: Callable[[], T], say: Callable[[T], Any] = lambda _: None
) -> tuple[T, list[Any]]:
    """Does `work` on every worker, and raises on all if it raised on any.

    Returns this worker's result, and what each worker had to `say` of its own.
    """
    try:
        result = work()
        report = [None, say(result)]
    except Exception as error:
        _raise_the_gravest(group, exchange(group, topic, [to_json(error), None]), error)
        raise
    reports = exchange(group, topic, report)
    _raise_the_gravest(group, reports, None)
    return result, [said for _, said in reports]


def to_json(error: Exception) -> dict[str, Any]:
    """What another worker needs to raise the same error. Only Surefoot's own keep their class."""
    ours = [cls.__name__ for cls in type(error).__mro__ if cls.__module__ == errors.__name__]
    if not isinstance(error, SurefootError):
        error = SurefootError(f"{type(error).__name__}: {error}")
    return {
        "kind": ours[0] if ours else SurefootError.__name__,
        "reason": error.reason[:_LONGEST_REASON],
        "path": error.path,
        "remedy": error.remedy,
        "holders": error.holders,
        "attributed": error in _attributed,
    }


def from_json(sent: dict[str, Any]) -> SurefootError:
    kind: type[SurefootError] = getattr(errors, sent["kind"], SurefootError)
    holders = tuple(sent["holders"])
    return kind(sent["reason"], path=sent["path"], remedy=sent["remedy"], holders=holders)


def _raise_the_gravest(group: Group, reports: list[Any], own: Exception | None) -> None:
    failed = {rank: sent for rank, (sent, _) in enumerate(reports) if sent}
    if not failed:
        return
    # Damage leads on to an older checkpoint, and must not hide an error that does not.
    gravest = min(failed.values(), key=lambda sent: sent["kind"] == DamagedError.__name__)
    same = [rank for rank in failed if failed[rank] == gravest]
    if own and group.rank in same:
        raise own
    where = "" if gravest["attributed"] else f"On {listed(same)}: "
    _attributed.add(error := from_json({**gravest, "reason": where + gravest["reason"]}))
    raise error from own


def listed(ranks: Iterable[int], hosts: Sequence[str] = ()) -> str:
    """Such as "workers 1 (node-a), 2 (node-b)"."""
    ranks = sorted(ranks)
    each = [f"{rank} ({printable(hosts[rank])})" if hosts else str(rank) for rank in ranks[:_NAMED]]
    more = f" and {len(ranks) - _NAMED} more" if len(ranks) > _NAMED else ""
    return f"worker{'s' * (len(ranks) > 1)} {', '.join(each)}{more}"
