"""Goes back from a folder's newest checkpoint to the first that verifies."""

import contextlib
import logging
from collections.abc import Callable
from typing import TypeVar

from surefoot._logging import log
from surefoot._text import quoted
from surefoot.errors import DamagedError, NotFoundError
from surefoot.run.checkpoint import Checkpoint, Location
from surefoot.run.survey import Survey
from surefoot.storage import Store

T = TypeVar("T")

_LISTINGS = 50  # A reader that loses this many races with pruning gives up.


def use_newest(
    store: Store,
    use: Callable[[Checkpoint], T],
    on_damage: Callable[[Location], None] | None = None,
) -> tuple[Checkpoint, T] | None:
    """Calls `use` on each checkpoint from the newest back, until it raises no `DamagedError`.

    None if nothing was ever committed. `on_damage` is given by a writer that resumes, which also
    wants to hear of unfinished saves; to a reader they are merely in progress.
    """
    lost_before = None
    for attempt in range(_LISTINGS):
        survey = Survey(store)
        if attempt and not survey.candidates and not survey.lost:
            break
        if survey.lost != lost_before and survey.lost:  # It may be newer than the listing.
            lost_before = survey.lost
            continue
        with contextlib.suppress(_PrunedError):
            return _use_newest_listed(survey, use, on_damage)
    raise NotFoundError(
        f"The checkpoints in {quoted(store.locate())} vanish before they can be read. Check that "
        "the folder is still mounted, or have its writer keep more."
    )


class _PrunedError(Exception):
    """A listing went out of date while it was being used."""


def _use_newest_listed(
    survey: Survey, use: Callable[[Checkpoint], T], on_damage: Callable[[Location], None] | None
) -> tuple[Checkpoint, T] | None:
    store = survey.folder.store
    damage = []
    if survey.lost:
        damage.append(
            f"The last save was {quoted(store.locate(survey.lost))}, whose index is missing."
        )
        if on_damage:
            on_damage(Location(store, survey.lost))
    found = None
    for location, unfinished in reversed(survey.candidates):
        try:
            checkpoint = location.open()
            found = checkpoint, use(checkpoint)
            break
        except NotFoundError as error:
            if location.prefix in {c.location.prefix for c in Survey(store).candidates}:
                raise
            raise _PrunedError from error
        except DamagedError as error:
            if unfinished or survey.is_torn_first_save():
                level = logging.WARNING if on_damage or not unfinished else logging.INFO
                log.log(level, "The save %s never finished.", quoted(store.locate(location.prefix)))
                continue
            damage.append(str(error))
            if on_damage:
                on_damage(location)
    for warning in survey.passed_over(found[0]._location if found else None):
        log.log(logging.WARNING if on_damage else logging.INFO, "%s", warning)
    if found:
        for reason in damage:
            log.warning(
                "%s Falling back to step %d, %s.", reason, found[0].step, quoted(found[0].path)
            )
    elif damage:
        nothing_there = not on_damage and not survey.candidates and not survey.folder.saves
        raise (NotFoundError if nothing_there else DamagedError)(
            f"No checkpoint in {quoted(store.locate())} can be used, though something was saved "
            f"there. To start over, move its files away or use another folder.\n"
            + "\n".join(damage[:10])
        )
    return found
