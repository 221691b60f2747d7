"""The public ways to read: `Checkpoint`, `checkpoints` and `load`."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Mapping
from typing import Any

from surefoot import state
from surefoot.catalog import leases, lookup, sidecars
from surefoot.catalog.scan import Catalog
from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.codec.manifest import Manifest
from surefoot.formats import read_errors
from surefoot.formats.base import Reader, Reference
from surefoot.runtime import garbage
from surefoot.runtime.logging import log
from surefoot.state import Options, Rename
from surefoot.state.workers import Worker
from surefoot.storage import outages
from surefoot.storage.paths import PathArgument

_BRIEF_ELEMENTS = 100_000_000


class Checkpoint:
    """A saved state. It holds no file open. `checkpoints`, `Run.save` and `Run.resume` give these.

    Each read raises `DamagedError` if the bytes do not verify, `NotFoundError` if the checkpoint
    has since been pruned, and `PathError` if the storage cannot be read just now.
    """

    def __init__(
        self,
        reference: Reference,
        about: Manifest | None = None,
        metrics: dict[str, float] | None = None,
    ) -> None:
        self._reference = reference
        self._about = about or reference.describe()
        self._metrics = metrics
        self._kept_reader: Reader | None = None

    @property
    def step(self) -> int:
        """For another library's, the one recorded inside, else the number ending its name, or 0."""
        return self._about.step

    @property
    def path(self) -> str:
        """What `surefoot.load` takes: a prefix, as in TensorFlow, or another library's path."""
        return self._reference.path

    @property
    def time(self) -> float:
        """When it was saved, in Unix seconds; for another library's, its file's time."""
        return self._about.time

    @property
    def metrics(self) -> dict[str, float]:
        """Those given to `save`, and those reported before this was listed or first asked."""
        if self._metrics is None:
            reports = sidecars.Reports(self._reference.store).refresh()
            self._metrics = self._about.metrics | reports.metrics(self._reference.prefix)
        return dict(self._metrics)

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """Each tensor's `(dtype, shape)` by name."""
        return dict(self._reader().tensors)

    def load(self, into: Any = None, *, strict: bool = True, rename: Rename | None = None) -> Any:
        """Returns the state. The arguments are those of `surefoot.load`."""
        return restore(self._reference, into, Options(strict, rename))

    def read(self, name: str) -> Array:
        """One tensor, as NumPy. Strings and variants are object arrays of `bytes`."""
        with leases.while_reading(self._reference):
            return self._reader().read([name])[name]

    def verify(self) -> None:
        """Checks every byte against its checksum, in bounded memory. Raises `DamagedError`."""
        with leases.while_reading(self._reference):
            self._reference.open().verify()

    def report(self, metrics: Mapping[str, Any]) -> None:
        """Adds or overrides metrics, from any process. They count for `Keep(best=...)`."""
        plain, store, index = (
            plain_metrics(metrics),
            self._reference.store,
            self._reference.index_file,
        )
        with read_errors.explained(store, index):
            store.stat(index)  # This raises if it is gone, since the score would be lost with it.
        sidecars.report(self._reference, plain)
        self._metrics = None

    def _reader(self) -> Reader:
        """The index is parsed once, so that reading tensors one by one stays fast."""
        self._kept_reader = self._kept_reader or self._reference.open()
        return self._kept_reader

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint(step={self.step}, path={self.path!r})"


def checkpoints(path: PathArgument) -> list[Checkpoint]:
    """The checkpoints in a folder, oldest first, TensorFlow's own before Surefoot's.

    In a folder with neither, they are other libraries' checkpoints that have a step. Their data is
    not verified. One whose index or header shows damage is left out, with a warning.

    Args:
        path: A folder, which may be absent, or one checkpoint.

    Raises:
        PathError: The folder or an index cannot be read just now.

    Example:
        >>> with surefoot.Run("runs/a") as run:
        ...     _ = run.save(500, {"lr": 0.1}, metrics={"loss": 0.25})
        >>> [(each.step, each.metrics) for each in surefoot.checkpoints("runs/a")]
        [(500, {'loss': 0.25})]
    """
    target = lookup.resolve(path)
    if isinstance(target, Reference):
        return [Checkpoint(target)]
    found, scan = [], (catalog := Catalog(target)).scan()
    scan.require_state()
    for entry in scan.checkpoints or catalog.other_series(scan):
        if entry.condition == "unknown" and entry.error:
            raise entry.error
        if entry.is_described:
            found.append(Checkpoint(entry.reference, entry.about, entry.metrics))
        elif entry.condition == "damaged":
            log.warning("%s", entry.error)
    return found


def load(
    path: PathArgument, into: Any = None, *, strict: bool = True, rename: Rename | None = None
) -> Any:
    """Loads one checkpoint, or a folder's newest that verifies.

    Args:
        path: A folder, a prefix, any one file of a checkpoint, or a SavedModel's folder.
        into: Objects to fill. Nothing in them is assigned until all has verified and matched.
            A large state is then read again, straight into them, and so needs no second copy.
        strict: If false, takes what fits, casts between float types, and logs what it left.
        rename: Maps the start of a saved name to another, as `{"module.": ""}` does, or is a
            function from a whole name, such as `model/fc.weight`, to a new one.

    Raises:
        NotFoundError: Nothing was saved there.
        DamagedError: Something was, and none of it verifies.
        MismatchError: What was saved does not fit `into`, or none of it does if not `strict`.
        PathError: The storage cannot be read just now.

    Example:
        >>> with surefoot.Run("runs/a") as run:
        ...     _ = run.save(500, {"lr": 0.1})
        >>> surefoot.load("runs/a")
        {'lr': 0.1}
        >>> surefoot.load("runs/a", {"rate": 0, "decay": 2}, strict=False, rename={"lr": "rate"})
        {'rate': 0.1, 'decay': 2}
    """
    options = Options(strict, rename)
    with state.one_target():
        return lookup.use_path(path, lambda reference: restore(reference, into, options))


def restore(reference: Reference, into: Any, options: Options, worker: Worker | None = None) -> Any:
    with leases.while_reading(reference), contextlib.ExitStack() as quiet:
        # Other threads may be making garbage, so the collector waits only for a load that is brief.
        if not (reference.store.is_remote or outages.may_hang(reference.path)):
            quiet.enter_context(garbage.paused())
        reader = reference.open()
        if sum(math.prod(info.shape) for info in reader.tensors.values()) > _BRIEF_ELEMENTS:
            quiet.close()
        result = state.restore(reader, into, worker, options)
        del reader  # The collector would go through all that it holds.
        return result


def plain_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Python numbers by name, from numbers or one-element tensors of any framework."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise TypeError(
            f"metrics must map names to numbers, like {{'loss': 0.3}}, not {metrics!r}."
        )
    plain: dict[str, float] = {}
    for name, value in metrics.items():
        try:
            if not isinstance(name, str) or isinstance(value, (str, bytes)):
                raise TypeError
            # `item` spares the warning that `float` draws from a tensor that needs gradients.
            number = value.item() if hasattr(value, "item") else value
            plain[name] = float(number)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise TypeError(
                f"Metric {name!r} must have a text name and a single number, not {value!r}. "
                "Put anything else in the state."
            ) from None
        if isinstance(number, numbers.Integral):
            plain[name] = int(number)
    return plain
