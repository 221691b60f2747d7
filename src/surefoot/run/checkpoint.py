"""One checkpoint, Surefoot's or TensorFlow's."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from surefoot import state
from surefoot.codec import manifest
from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.codec.manifest import Manifest
from surefoot.run import arguments, leases, names, reading, reports
from surefoot.run.bundle_reader import BundleReader
from surefoot.run.reports import Reports
from surefoot.run.v1_reader import V1Reader
from surefoot.state.workers import Worker
from surefoot.storage import Store


class Location(NamedTuple):
    """Where a checkpoint is. For V1, `prefix` is the file, or the `?????` pattern of several."""

    store: Store
    prefix: str
    is_v1: bool = False

    def reader(self) -> reading.Reader:
        return (V1Reader if self.is_v1 else BundleReader)(self.store, self.prefix)

    @property
    def first_file(self) -> str:
        return names.v1_files(self.prefix)[0] if self.is_v1 else self.prefix + names.INDEX

    def modified(self) -> float:
        with reading.explained(self.store, self.first_file):
            return self.store.stat(self.first_file).modified

    def open(self, reported: Reports | None = None) -> "Checkpoint":
        """Reads just enough to describe the checkpoint."""
        found = reading.from_table(self.store, self.first_file, manifest.read)
        found = found or Manifest("", names.step_in(self.prefix), self.modified(), {}, ())
        return Checkpoint(self, found, reported)


class Checkpoint:
    """A saved state. It holds no file open. `checkpoints`, `Run.save` and `Run.resume` give these.

    Each read raises `DamagedError` if the bytes do not verify, and `NotFoundError` if the
    checkpoint has since been pruned.
    """

    def __init__(
        self, location: Location, described: Manifest, reported: Reports | None = None
    ) -> None:
        self._location = location
        self._manifest = described
        self._reported = reported
        self._kept_reader: reading.Reader | None = None

    @property
    def step(self) -> int:
        """For a checkpoint of TensorFlow's, the number that ends its name, or else 0."""
        return self._manifest.step

    @property
    def path(self) -> str:
        """The prefix, as TensorFlow and `surefoot.load` take it."""
        return self._location.store.locate(self._location.prefix)

    @property
    def time(self) -> float:
        """When it was saved, in Unix seconds; for one of TensorFlow's, its file's time."""
        return self._manifest.time

    @property
    def metrics(self) -> dict[str, float]:
        """Those given to `save`, and those reported before this was listed or first asked."""
        self._reported = self._reported or Reports(self._location.store).refresh()
        return self._manifest.metrics | self._reported.metrics(names.stem(self._location.prefix))

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """Each tensor's `(dtype, shape)` by name."""
        return dict(self._reader().tensors)

    def load(self, into: Any = None) -> Any:
        """Returns the state. Nothing in `into` is assigned until all has verified and matched."""
        return self._load(into, None)

    def _load(self, into: Any, worker: Worker | None) -> Any:
        with self._leased():
            return state.restore(self._location.reader(), into, worker)

    def read(self, name: str) -> Array:
        """One tensor, as NumPy. Strings and variants are object arrays of `bytes`."""
        with self._leased():
            return self._reader().read([name])[name]

    def verify(self) -> None:
        """Checks every byte against its checksum, in bounded memory. Raises `DamagedError`."""
        with self._leased():
            self._location.reader().verify()

    def report(self, metrics: Mapping[str, Any]) -> None:
        """Adds or overrides metrics, from any process. They count for `Keep(best=...)`."""
        plain = arguments.plain_metrics(metrics)
        self._location.modified()  # Raises if it is gone, since the score would be lost with it.
        reports.add(self._location.store, names.stem(self._location.prefix), plain)
        self._reported = None

    def _leased(self) -> AbstractContextManager[None]:
        return leases.while_reading(self._location.store, self._location.prefix)

    def _reader(self) -> reading.Reader:
        """Parsed once, so that reading tensors one by one does not parse the index for each."""
        self._kept_reader = self._kept_reader or self._location.reader()
        return self._kept_reader

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint(step={self.step}, path={self.path!r})"
