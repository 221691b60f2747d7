"""Worker 0: a single writer, except that the others write most of the data."""

from __future__ import annotations

import contextlib
import errno
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from surefoot.catalog import collect, commit, names
from surefoot.catalog.entries import Scan
from surefoot.catalog.retention import Keep
from surefoot.codec.manifest import Manifest, encode_metrics
from surefoot.errors import SaveError
from surefoot.formats.base import Reference
from surefoot.formats.native import Name
from surefoot.run.checkpoint import Checkpoint
from surefoot.run.committer import Committer, HopelessError
from surefoot.run.workers import receipts, resume
from surefoot.run.workers.collectives import to_json
from surefoot.run.workers.team import IN_STEP, VERDICT, Found, Team, describe
from surefoot.runtime import threads
from surefoot.runtime.wording import printable, quoted
from surefoot.state import Captured, Options
from surefoot.storage import progress

_READERS = 8  # threads for receipts, each of which is a round trip to a bucket


class Leader(Committer):
    def __init__(self, team: Team, scan: Scan, keep: Keep | None) -> None:
        super().__init__(scan, keep, team.writer)
        self._workers = team.worker.size
        self._team = team
        self._attempts = 0  # in this turn
        self._calls: list[str] = []
        self._decided = False

    def resume(self, state: Any, given: Any, options: Options) -> tuple[Checkpoint, Any] | None:
        return resume.lead(self._team, state, given, options, lambda use: self._resume(given, use))

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        self._team.turn += 1
        self._attempts, self._decided = 0, False
        with self._telling_of_failure():
            yield

    def save(
        self, captured: Captured, about: Manifest, overtaken: Callable[[], bool]
    ) -> Checkpoint:
        with self._team.heartbeats(), self._telling_of_failure():
            # The others wait for a verdict, so the tries through an outage are all in this turn.
            checkpoint = self._team.wait_out(
                functools.partial(super().save, captured, about, overtaken)
            )
            self._collect_messages()
        return checkpoint

    @contextlib.contextmanager
    def _telling_of_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            progress.proceed()  # By now the turn may be a later save's.
            path, why = self._store.locate(), f"{self._team.named([0])} gave up ({describe(error)})"
            other = SaveError(f"Could not save to {quoted(path)}: {why}.", path=path)
            self._decide({"error": to_json(error if isinstance(error, SaveError) else other)})
            raise

    def _decide(self, verdict: Any) -> None:
        if not self._decided:
            self._decided = True
            if not self._team.tell(VERDICT, verdict) and "prefix" in verdict:
                with contextlib.suppress(OSError):  # The others find the index in the end.
                    self._team.wait_out(lambda: self._team.send(VERDICT, verdict))
            self._team.discard(self._calls)
            self._calls = []

    def _acknowledge(self, name: Name) -> None:
        super()._acknowledge(name)
        self._decide({"prefix": name.prefix})  # Now, so that nobody waits for the housekeeping.

    def _write(
        self, name: Name, target: Reference, captured: Captured, about: Manifest
    ) -> commit.Written:
        self._attempts += 1
        call: dict[str, Any] = {"prefix": name.prefix, "history": about.history, "time": about.time}
        call.update(metrics=encode_metrics(about.metrics), digests=receipts.digests(captured))
        self._calls.append(self._team.send(str(self._attempts), call))
        try:
            own = receipts.write_share(self._team, name, captured)
        except OSError:
            self._receipts()  # Files that are still being written could not be cleared away.
            raise
        return receipts.add_up(self._team, captured, [own, *self._receipts()])

    def _receipts(self) -> list[Any]:
        """Waits until each of the others has answered or is lost. Raises unless all wrote."""
        team, subject = self._team, (self._team.turn, str(self._attempts))
        waiting = set(range(1, team.worker.size))
        answers: dict[int, Any] = {}
        absent: dict[str, list[int]] = {}

        def read(found: Found) -> None:
            if (answer := team.read(found)) is not None:
                answers[found.message.rank] = answer

        for messages, lost in team.watch(waiting):
            new = [f for f in messages if f.message.rank in waiting and f.message[1::2] == subject]
            threads.for_each(read, new, _READERS)
            for rank in lost.keys() - answers.keys():
                absent.setdefault(lost[rank], []).append(rank)
            waiting -= answers.keys() | lost.keys()
            if not waiting:
                break
        failed = {rank: answer for rank, answer in sorted(answers.items()) if "error" in answer}
        for rank, answer in failed.items():
            if not answer["errno"]:
                absent.setdefault(printable(answer["error"]), []).append(rank)
        if absent:
            raise HopelessError(
                "; ".join(f"{team.named(ranks)} {why}" for why, ranks in list(absent.items())[:5]),
                IN_STEP,
            )
        for answer in failed.values():
            reason = f"on {team.named(failed)}, {printable(answer['error'])}"
            raise OSError(getattr(errno, answer["errno"], errno.EIO), reason)
        return [answers[rank] for rank in sorted(answers)]

    def _collect_messages(self) -> None:
        team = self._team
        found = {
            each.file: each.message for each in team.look(names.CALLS) + team.look(names.RECEIPTS)
        }
        by = collect.Collector(-math.inf, team.writer, self.housekeeper.is_shared)
        collect.apply(self._store, collect.spent_messages(found, team.turn, by))
