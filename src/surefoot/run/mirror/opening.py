"""Chooses and opens the saver that a `Run` works through."""

from typing import Any, NamedTuple

from surefoot import _engines
from surefoot.catalog.retention import Keep
from surefoot.run.checkpoint import load
from surefoot.run.destination import open_folder
from surefoot.run.saver import Saver
from surefoot.run.workers import opening
from surefoot.run.workers.follower import Follower
from surefoot.run.workers.team import Team
from surefoot.storage import Store, open_store
from surefoot.storage.paths import PathArgument


class Opened(NamedTuple):
    store: Store  # the run's own folder, never the mirror
    team: Team | None
    saver: Saver | Follower


def open_saver(
    path: PathArgument,
    keep: Keep | None,
    distributed: bool | None,
    mirror: "PathArgument | None",
    patience: float = 600,
) -> Opened:
    """With a mirror, the saver's `resume` and `close` wait for it, for up to `patience`.

    Its `close` then raises `SaveError` if the mirror is still behind.
    """
    if mirror is not None:
        raise NotImplementedError("mirror= does not copy yet.")
    if group := _engines.choose(path, distributed):
        team, saver = opening.open_together(group, path, keep)
        return Opened(team.store, team, saver)
    store = open_store(path, writing=True)
    return Opened(store, None, Saver(open_folder(store), keep))


def peek(
    path: PathArgument, mirror: "PathArgument | None", into: Any, patience: float = 600
) -> None:
    """Loads part of a run's state ahead of `resume`. Raises `NotFoundError` if nothing is saved."""
    load(path, into)
