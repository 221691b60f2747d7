"""The leader proposes checkpoints, and no worker assigns anything until all have verified one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from surefoot import state
from surefoot.catalog import leases, lookup
from surefoot.errors import SurefootError
from surefoot.formats import FORMATS
from surefoot.formats.base import Reference
from surefoot.run.checkpoint import Checkpoint
from surefoot.run.committer import Resumed
from surefoot.run.workers.collectives import together
from surefoot.run.workers.team import Team
from surefoot.storage import Store, open_store
from surefoot.storage.outages import wait_out

Search = Callable[[Callable[[Reference], Any]], "Resumed | None"]

_TOPIC = "resume()"


def lead(
    team: Team, target: Any, given: Any, options: state.Options, search: Search
) -> Resumed | None:
    """`search` goes through the candidates as a single writer would."""
    home = _home(team, given)

    def propose(reference: Reference) -> Any:
        # Workers may have one folder under different paths.
        folder = None if reference.store.locate() == home.locate() else reference.store.locate()
        proposal = [reference.format.name, folder, reference.prefix, reference.files]
        lease.close()
        lease.enter_context(leases.while_reading(reference))
        together(team.group, _TOPIC, lambda: proposal, lambda said: said)
        return _verify(team, reference, target, options)[1]

    with contextlib.ExitStack() as lease:  # It is held until the last worker has read.
        found, _ = together(team.group, _TOPIC, lambda: wait_out(lambda: search(propose)), bool)
        return found and _assign(team, found)


def follow(team: Team, target: Any, given: Any, options: state.Options) -> Resumed | None:
    home, found = _home(team, given), None
    while isinstance(word := together(team.group, _TOPIC, lambda: None)[1][0], list):
        kind, folder, prefix, files = word
        found = None  # First, so that two checkpoints are never in memory at once.
        with contextlib.suppress(Exception):  # The leader has it too, and says what comes next.
            store = home if folder is None else open_store(folder)
            found = _verify(
                team, Reference(FORMATS[kind], store, prefix, tuple(files)), target, options
            )
    if word and found is None:
        raise SurefootError(
            "The workers are out of step in resume().", remedy="Start them all again."
        )
    return _assign(team, found) if word and found else None


def _home(team: Team, given: Any) -> Store:
    def find() -> Store:
        if given is None:
            return team.store
        place = given._reference if isinstance(given, Checkpoint) else lookup.resolve(given)
        return place.store if isinstance(place, Reference) else place

    return together(
        team.group, _TOPIC if given is None else "resume(checkpoint)", lambda: wait_out(find)
    )[0]


def _verify(team: Team, reference: Reference, target: Any, options: state.Options) -> Resumed:
    def prepare() -> Resumed:
        return Checkpoint(reference), state.prepare(reference.open(), target, team.worker, options)

    return together(team.group, "the reading in resume()", lambda: wait_out(prepare))[0]


def _assign(team: Team, found: Resumed) -> Resumed:
    checkpoint, assign = found
    return checkpoint, together(team.group, "the end of resume()", assign)[0]
