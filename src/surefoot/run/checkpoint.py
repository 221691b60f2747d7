"""One checkpoint, Surefoot's or TensorFlow's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from surefoot import state
from surefoot.formats import manifest
from surefoot.formats.dtypes import Array, TensorInfo
from surefoot.formats.manifest import Manifest
from surefoot.run import names, reading
from surefoot.run.bundle_reader import BundleReader
from surefoot.run.v1_reader import V1Reader
from surefoot.storage import Store


class Location(NamedTuple):
    """Where a checkpoint is. For V1, `prefix` is the file, or the `?????` pattern of several."""

    store: Store
    prefix: str
    is_v1: bool = False

    def reader(self) -> reading.Reader:
        return (V1Reader if self.is_v1 else BundleReader)(self.store, self.prefix)

    def open(self) -> "Checkpoint":
        """Reads just enough to describe the checkpoint."""
        file = names.v1_files(self.prefix)[0] if self.is_v1 else self.prefix + names.INDEX
        if found := reading.from_table(self.store, file, manifest.read):
            return Checkpoint(self, found)
        with reading.explained(self.store, file):
            modified = self.store.stat(file).modified
        return Checkpoint(self, Manifest("", names.step_in(self.prefix), modified, {}, ()))


class Checkpoint:
    """A saved state. It holds no file open. `checkpoints`, `Run.save` and `Run.resume` give these.

    Each read raises `DamagedError` if the bytes do not verify, and `NotFoundError` if the
    checkpoint has since been pruned.
    """

    def __init__(self, location: Location, described: Manifest) -> None:
        self._location = location
        self._manifest = described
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
        return dict(self._manifest.metrics)

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """Each tensor's `(dtype, shape)` by name."""
        return dict(self._reader().tensors)

    def load(self, into: Any = None) -> Any:
        """Returns the state. Nothing in `into` is assigned until all has verified and matched."""
        return state.restore(self._location.reader(), into)

    def read(self, name: str) -> Array:
        """One tensor, as NumPy. Strings and variants are object arrays of `bytes`."""
        return self._reader().read([name])[name]

    def verify(self) -> None:
        """Checks every byte against its checksum, in bounded memory. Raises `DamagedError`."""
        self._location.reader().verify()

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
