"""`prune`: first a plan, which can be shown, and then the deleting."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from surefoot.catalog import collect, lookup, names, retention
from surefoot.catalog.collect import Removal
from surefoot.catalog.entries import Entry, History, Scan
from surefoot.catalog.retention import Keep
from surefoot.catalog.scan import Catalog
from surefoot.commands import foreign_checkpoints
from surefoot.commands.progress import Progress
from surefoot.commands.targets import nothing_at
from surefoot.errors import DamagedError, PathError, SurefootError
from surefoot.formats.base import Reference
from surefoot.formats.native import NATIVE
from surefoot.formats.tensorflow import TENSORFLOW
from surefoot.runtime import clock
from surefoot.runtime.wording import quoted


class Pruning:
    """Plans when it is made. `changes` are arguments of `Keep`, which override each run's rule."""

    def __init__(
        self, path: str, changes: Mapping[str, Any], progress: Progress, *, tensorflow: bool
    ) -> None:
        store = lookup.resolve(path)
        if isinstance(store, Reference):
            if store.format.is_foreign:
                raise foreign_checkpoints.refusal(store.path, "prune")
            reason = f"{quoted(path)} is one checkpoint."
            raise PathError(reason, path=store.path, remedy="Pass the folder that it is in.")
        self.path = store.locate()
        self.notes: dict[str, None] = {}  # in order, each once
        self._catalog = Catalog(store)
        self._changes, self._tensorflow = changes, tensorflow
        self._verified: set[tuple[str, float]] = set()  # prefixes and times
        self.removals, self.kept = self._plan(progress)

    def carry_out(self, progress: Progress) -> tuple[list[Removal], list[str]]:
        """Returns what went, and why the rest did not.

        Only what a new plan agrees to goes: while the question waited for its answer, a reader may
        have come, a score been reported, or a name been saved again.
        """
        planned = {removal.name for removal in self.removals}
        self._catalog.catch_up(names.PRIVATE)  # A reader may just have taken a lease.
        removals, kept = self._plan(progress)
        agreed = [removal for removal in removals if removal.name in planned]
        with collect.announced(self._catalog.store, agreed):
            outcome = collect.apply(self._catalog.store, agreed, self._now())
        self.kept |= {name: why for name, why in kept.items() if name in planned}
        self.kept |= {removal.name: ["in use"] for removal in outcome.leased}
        return outcome.removed, list(map(str, outcome.errors))

    def _plan(self, progress: Progress) -> tuple[list[Removal], dict[str, list[str]]]:
        """The removals, and why each other checkpoint stays."""
        if not (scan := self._catalog.scan()).listing.entries:
            raise nothing_at(self._catalog.store)
        # What is ahead, and which rule holds, depend on the newest checkpoint.
        unread = [entry.error for entry in scan.checkpoints[-1:] if entry.condition == "unknown"]
        for error in filter(None, [scan.state.outage, *unread]):
            raise error
        if scan.checkpoints or not foreign_checkpoints.any_below(self._catalog.store):
            self._require_metric(scan)
        else:
            self.notes[f"{foreign_checkpoints.NEVER_CHANGED}, and only those are here."] = None
        by = collect.Collector(self._now(), tensorflow=self._tensorflow)
        by = by._replace(uploads_late=collect.uploads_late(self._catalog.store))
        rules, exempt = self._rules(scan)
        while not self._verify_kept(scan, plan := collect.plan(scan, rules, by), progress):
            pass  # Damage changes what the rules keep.
        going = {removal.name for removal in plan.removals}
        kept = {
            entry.prefix: plan.kept.get(entry) or [exempt.get(entry) or entry.trouble]
            for entry in scan.checkpoints
            if entry.prefix not in going and scan.is_here(entry)
        }
        for history, entries in scan.histories().items():
            is_scored = any(entry.metrics for entry in entries)
            is_thinned = any(entry.prefix in going for entry in entries)
            if is_scored and is_thinned and not any(rule.best for rule in rules[history]):
                self.notes["No rule says which is the best. To keep it, pass --best."] = None
        return plan.removals, kept

    def _now(self) -> float:
        try:
            return self._catalog.store.now()
        except OSError:
            return clock.now()  # A full disk is just when pruning is wanted.

    def _require_metric(self, scan: Scan) -> None:
        metric = self._changes.get("metric")
        known = sorted({name for entry in scan.checkpoints for name in entry.metrics})
        if metric is not None and metric not in known:
            raise SurefootError(
                f"No checkpoint in {quoted(self.path)} has the metric {quoted(metric)}, so nothing "
                "was pruned.",
                path=self.path,
                remedy=f"It has {', '.join(map(quoted, known)) or 'no metrics'}.",
            )

    def _rules(self, scan: Scan) -> tuple[dict[History, list[Keep]], dict[Entry, str]]:
        """The rules for each history that is to be pruned, and why the others are not."""
        rules, metric = {}, self._changes.get("metric")
        exempt: dict[Entry, str] = {}
        for history, entries in scan.histories().items():
            stored = retention.from_json(entries[-1].about.keep)
            format = entries[-1].reference.format
            if not (format is NATIVE or (format is TENSORFLOW and self._tensorflow)):
                when = "pruned only with --tensorflow" if format is TENSORFLOW else "never pruned"
                why = f"{format.name}'s", f"{format.name}'s own checkpoints are {when}."
            elif not (stored or self._changes):
                why = "no rule", "A run that had no retention rule is pruned only if you give one."
            elif metric and not any(metric in entry.metrics for entry in entries):
                why = "no score", f"A run that has no metric {quoted(metric)} is not pruned."
            else:
                rules[history] = [dataclasses.replace(stored or Keep(), **self._changes)]
                if stored and stored.best:  # Whatever is asked now, the run's own best stays.
                    rules[history].append(Keep(best=1, metric=stored.metric, mode=stored.mode))
                continue
            exempt |= dict.fromkeys(entries, why[0])
            self.notes[why[1]] = None
        return rules, exempt

    def _verify_kept(self, scan: Scan, plan: collect.Plan, progress: Progress) -> bool:
        """Nothing goes on the strength of a checkpoint that has not been verified."""
        going, is_sound = {removal.name for removal in plan.removals}, True
        for entries in scan.histories().values():
            for entry in entries if any(each.prefix in going for each in entries) else ():
                if entry in plan.kept and (entry.prefix, entry.about.time) not in self._verified:
                    try:
                        progress.verify(entry)
                        self._verified.add((entry.prefix, entry.about.time))
                    except DamagedError as error:
                        entry.condition, is_sound = "damaged", False
                        self.notes[str(error)] = None
        return is_sound
