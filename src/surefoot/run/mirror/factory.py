"""Chooses and opens the committer that a `Run` works through."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from surefoot.catalog.retention import Keep
from surefoot.errors import DamagedError, NotFoundError
from surefoot.run.checkpoint import load
from surefoot.run.committer import Committer
from surefoot.run.destination import check_store, open_folder
from surefoot.run.mirror.committers import MirroredCommitter, MirroredLeader
from surefoot.run.workers import handshake
from surefoot.run.workers.collectives import together
from surefoot.run.workers.follower import Follower
from surefoot.run.workers.team import Team
from surefoot.runtime import distributed_engines, waits
from surefoot.runtime.logging import log
from surefoot.storage import Store, open_store
from surefoot.storage.outages import Waiter
from surefoot.storage.paths import PathArgument


class Opened(NamedTuple):
    store: Store  # the run's own folder, never the mirror
    team: Team | None
    committer: Committer | Follower


def open_committer(
    path: PathArgument,
    keep: Keep | None,
    distributed: bool | None,
    mirror: PathArgument | None,
    patience: float = waits.PATIENCE,
    is_preempted: Callable[[], bool] = lambda: False,
) -> Opened:
    """With a mirror, the committer's `resume` and `close` wait for it, for up to `patience`.

    Its `close` then raises `SaveError` if the mirror is still behind.
    """
    if group := distributed_engines.choose(path, distributed):
        team, worker = handshake.open_together(group, path, keep)

        def add_mirror() -> Committer | Follower:
            if mirror is None or isinstance(worker, Follower):
                return worker
            worker.close()  # It has done nothing yet.
            assert worker._catalog.last_scan
            leader = MirroredLeader(team, worker._catalog.last_scan, keep)
            leader.open_mirror(mirror, keep, patience, is_preempted)
            return leader

        # If worker 0 refuses the mirror, all do.
        chosen = worker if mirror is None else together(group, "Run()", add_mirror)[0]
        return Opened(team.store, team, chosen)
    store = open_store(path, writing=True)
    if mirror is None:
        return Opened(store, None, Committer(open_folder(store), keep))
    checked = check_store(store)
    for concern in checked.concerns:
        if concern.topic != "temporary folder":  # That is what the mirror is for.
            log.warning("%s", concern)
    committer = MirroredCommitter(checked.scan, keep)
    committer.open_mirror(mirror, keep, patience, is_preempted)
    return Opened(store, None, committer)


def peek(
    path: PathArgument, mirror: PathArgument | None, into: Any, patience: float = waits.PATIENCE
) -> None:
    """Loads part of a run's state ahead of `resume`. Raises `NotFoundError` if nothing is saved."""
    try:
        load(path, into)
    except (NotFoundError, DamagedError):
        if mirror is None:
            raise
        Waiter(os.fsdecode(mirror), patience).run(lambda: load(mirror, into), abandonable=False)
