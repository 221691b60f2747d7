"""Decides which of a folder's checkpoints retention may delete."""

from collections.abc import Collection

from surefoot._logging import log
from surefoot._text import quoted
from surefoot.codec import manifest
from surefoot.codec.manifest import Manifest
from surefoot.errors import DamagedError, SurefootError
from surefoot.run import names, reading, retention
from surefoot.run.folder import Save
from surefoot.run.names import Name
from surefoot.run.reports import Reports
from surefoot.run.retention import Keep, Scored
from surefoot.storage import Store


class Pruner:
    def __init__(self, store: Store, rule: Keep) -> None:
        self._store = store
        self._rule = rule
        self._manifests: dict[Name, Manifest | None] = {}  # An index never changes.
        self._warned_of_waiting = False

    def surplus(
        self, saves: Collection[Save], newest: Name, committed: Manifest, reports: Reports
    ) -> list[Name]:
        """Those of `saves` that are whole, in the history of `newest`, and not to be kept."""
        self._manifests = {
            s.name: self._manifests[s.name] for s in saves if s.name in self._manifests
        }
        found = {newest: committed}
        for save in saves:
            about = self._manifest(save.name) if save.index_size is not None else None
            if about and about.history == committed.history and save.has_all_data(about):
                found[save.name] = about
        self._manifests[newest] = committed
        history = [
            Scored(
                name,
                about.time,
                about.metrics | (reports.metrics(name.prefix) if self._rule.best else {}),
                about.nan,
            )
            for name, about in found.items()
        ]
        kept = retention.reasons_to_keep(history, self._rule)
        unscored = {each.name.step for each in retention.waiting(history, self._rule)}
        if len(unscored) > retention.MAX_WAITING and not self._warned_of_waiting:
            self._warned_of_waiting = True
            log.warning(
                "Over %d checkpoints in %s have no metric %s, so the oldest are no longer spared "
                "for it. Check its spelling, and that its evaluator keeps up.",
                retention.MAX_WAITING,
                quoted(self._store.locate()),
                quoted(self._rule.metric),
            )
        return sorted(set(found) - set(kept))

    def _manifest(self, name: Name) -> Manifest | None:
        if name not in self._manifests:
            try:
                index = name.prefix + names.INDEX
                self._manifests[name] = reading.from_table(self._store, index, manifest.read)
            except DamagedError as error:
                log.warning("%s It is left alone.", error)
                self._manifests[name] = None
            except SurefootError:
                return None  # Unreadable, or newer than this release.
        return self._manifests[name]
