"""Which checkpoints an average takes: the last few that led up to one.

Each step counts once. A damaged checkpoint is passed over with a warning, unless it was named, and
one that cannot be read is an error. The final model in Trainer's output folder is not among them.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from surefoot.catalog import other_libraries
from surefoot.catalog.entries import Entry
from surefoot.catalog.scan import Catalog
from surefoot.commands.export.values import MemberDamagedError
from surefoot.commands.targets import resolve, use_entry
from surefoot.errors import DamagedError, NotFoundError, SurefootError
from surefoot.formats import foreign
from surefoot.formats.base import Reference
from surefoot.runtime.logging import log
from surefoot.runtime.wording import counted, quoted, some
from surefoot.storage import open_store

T = TypeVar("T")

_SCORE = re.compile(r"-?[0-9]+\.[0-9]+(e[-+]?[0-9]+)?")
_COUNTER = re.compile(r"(steps?|epochs?|ep|iter(ation)?|batch)[-_= ]?[0-9]+", re.IGNORECASE)


def use_last(source: str, count: int, use: Callable[[list[Entry]], T]) -> T:
    """Calls `use` on the last `count` in which it finds no damage, newest first."""
    head = use_entry(source, lambda entry: entry)
    is_named = isinstance(resolve(source), Reference)
    candidates = _others_up_to(head, source) if head.reference.format.is_foreign else _up_to(head)
    while True:
        taken = list(itertools.islice(_one_line(candidates), count))
        if len(taken) < count:
            names = some([entry.prefix for entry in taken], 10)
            raise NotFoundError(
                f"Cannot average {count}: the history of {quoted(source)} has only "
                f"{counted(len(taken), 'checkpoint')} to take: {names}.",
                path=head.path,
                remedy="Lower --average.",
            )
        _require_one_run(taken, candidates)
        try:
            if not (broken := next((entry for entry in taken if entry.error), None)):
                return use(taken)
            problem = broken.error
        except MemberDamagedError as error:
            broken, problem = next(e for e in taken if e.path == error.checkpoint), error
        assert problem
        is_asked_for = broken.path == open_store(source).locate() or (
            is_named and broken.path == head.path
        )
        if is_asked_for or not isinstance(problem, DamagedError):
            raise problem
        log.warning("%s The average goes without it.", problem.reason)
        candidates.remove(broken)


def require_one_series(head: Entry, source: str) -> None:
    """A script may save a model, its average and its optimizer at each step, a file for each."""
    is_named = isinstance(resolve(source), Reference) or head.path == open_store(source).locate()
    if is_named or not head.reference.format.is_foreign or "#" not in _series(head):
        return
    catalog = Catalog(head.reference.store)
    alike = [e for e in catalog.others(catalog.scan()) if e.about.step == head.about.step]
    if len(choices := {_series(e): e.prefix for e in alike if "#" in _series(e)}) > 1:
        raise SurefootError(
            f"{quoted(source)} has several checkpoints of step {head.about.step:,}: "
            f"{some(sorted(choices.values()), 10)}.",
            path=source,
            remedy="Give the path of the one to export.",
        )


def _up_to(head: Entry) -> list[Entry]:
    """Newest first, with those whose history cannot be read."""
    format = head.reference.format
    history = format.history(head.prefix, head.about)
    entries = reversed(Catalog(head.reference.store).scan().finished)
    earlier = list(itertools.dropwhile(lambda entry: entry.path != head.path, entries))[1:]
    return [head] + [
        entry
        for entry in earlier
        if entry.reference.format is format
        and (not entry.is_described or format.history(entry.prefix, entry.about) == history)
    ]


def _others_up_to(head: Entry, source: str) -> list[Entry]:
    """Other libraries record no history, so it goes by their names."""

    def stepped(catalog: Catalog) -> list[Entry]:
        entries = [e for e in catalog.others(catalog.scan()) if e.path != catalog.store.locate()]
        other_libraries.require_known(entries)
        return [entry for entry in reversed(entries) if entry.has_step and entry.path != head.path]

    # The final model in a run's own folder is no checkpoint: it may be a copy of the best.
    folder = open_store(source)
    is_folder = head.path == folder.locate() and head.prefix not in head.sizes
    if is_folder and (inside := stepped(Catalog(folder))):
        found = [e for e in inside if e.reference.format is inside[0].reference.format]
    elif head.has_step:
        beside = stepped(Catalog(head.reference.store))
        found = [head, *(e for e in beside if e.about.step <= head.about.step)]
    else:
        return [head]
    # A name with no number, such as `last.ckpt`, continues the series before it.
    series = next((each for each in map(_series, found) if "#" in each), None)
    return found[:1] + [entry for entry in found[1:] if _series(entry) == series]


def _series(entry: Entry) -> str:
    """A name without its step, epoch and scores. Another number, such as a seed, is the run's."""
    stem = foreign.stem(entry.prefix)
    name = _COUNTER.sub("#", _SCORE.sub("#", stem))
    # A number that ends the name is a step too, but not Lightning's `-v1`, which marks another run.
    return re.sub(r"(?<![0-9])(?<!-v)[0-9]+([-_]steps)?$", "#", name) + entry.prefix[len(stem) :]


def _require_one_run(taken: list[Entry], candidates: list[Entry]) -> None:
    """No run saves one step under two names of a series."""
    for entry, other in itertools.product(taken, candidates):
        is_twin = other.about.step == entry.about.step and _series(other) == _series(entry)
        if is_twin and other is not entry and entry.reference.format.is_foreign:
            raise SurefootError(
                f"{quoted(entry.path)} and {quoted(other.prefix)} have the same step, so the "
                "folder seems to hold two runs, and an average could mix them.",
                path=entry.path,
                remedy="Move one run's checkpoints to a folder of their own.",
            )


def _one_line(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Without those that a run left behind as it went back, repeated a step or started over."""
    later: Entry | None = None
    later_log: list[str] = []
    for entry in entries:
        if later and entry.about.step >= later.about.step:
            continue
        if not entry.error:
            own_log = _trainers_log(entry)
            if later and later_log[: len(own_log)] != own_log:
                continue
            later, later_log = entry, own_log
        yield entry


def _trainers_log(entry: Entry) -> list[str]:
    """Each of Trainer's checkpoints has all that its run had logged, as text so that NaNs match."""
    if "trainer_state.json" not in {file.rpartition("/")[2] for file in entry.sizes}:
        return []
    found: Any = entry.reference.open().tree.value
    for key in ("trainer_state", "log_history"):
        found = found.get(key) if isinstance(found, dict) else None
    return list(map(repr, found)) if isinstance(found, list) else []
