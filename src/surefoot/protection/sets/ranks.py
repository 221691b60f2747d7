"""The processes that save or load one set together."""

from __future__ import annotations

import collections
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from surefoot.errors import SurefootError
from surefoot.runtime import waits
from surefoot.storage import retry

T = TypeVar("T")


_calls: collections.Counter[tuple[str, str]] = collections.Counter()
_made_by_some: set[str] = set()


class Workers(NamedTuple):
    rank: int
    leads: bool  # True for rank 0, and for the first rank of each node that has its own disk
    gather: Callable[[Any], list[Any]]  # everyone's value, by rank, and so a barrier too

    def each(self, work: Callable[[], T]) -> list[T]:
        """Everyone's result. An error of storage on one is raised on all, so that none waits."""
        outcome: Any
        try:
            outcome = work()
        except (OSError, SurefootError) as error:
            outcome = error
        outcomes = self.gather(outcome)
        for failure in (outcome, *outcomes):
            if isinstance(failure, Exception):
                raise failure
        return outcomes

    def leaders(self, work: Callable[[], T | None]) -> list[T]:
        """Like `each`, but only leaders work, and None is left out."""
        results = self.each(lambda: work() if self.leads else None)
        return [result for result in results if result is not None]


ALONE = Workers(0, True, lambda value: [value])


def torch_workers(leads: bool | None = None, group: Any = None) -> Workers:
    """The ranks of a process group, if there is one. Rank 0 leads, unless `leads` is given."""
    dist: Any = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return ALONE
    if (size := dist.get_world_size(group)) == 1:
        return ALONE

    def gather(value: Any) -> list[Any]:
        values = [None] * size
        dist.all_gather_object(values, value, group=group)
        return values

    rank = dist.get_rank(group)
    return Workers(rank, rank == 0 if leads is None else leads, gather)


def is_one_of_several() -> bool:
    """Also true before the script has made its process group."""
    return torch_workers() is not ALONE or os.environ.get("WORLD_SIZE", "1") != "1"


def all_have_come(kind: str, subject: str) -> bool:
    """Whether every rank makes a call that a script is free to make on only some.

    A collective would hang a script that calls on rank 0 alone. So the ranks sign in at the store
    of their process group, and one verdict there holds for all, however late they come.
    """
    dist = sys.modules["torch.distributed"]
    store = dist.distributed_c10d._get_default_store()
    _calls[kind, subject] += 1
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun's store outlives its workers.
    key = f"surefoot/{restart}/{kind}/{subject!a}/{_calls[kind, subject]}"
    store.add(f"{key}/count", 1)
    for _ in retry.attempts(waits.RANKS_GLANCE if kind in _made_by_some else waits.RANKS):
        is_full = store.add(f"{key}/count", 0) >= dist.get_world_size()
        if is_full or store.check([key]):
            break
    if store.compare_set(key, "", "all" if is_full else "some") == b"all":
        _made_by_some.discard(kind)
        return True
    _made_by_some.add(kind)
    return False
