"""A training run never dies, and never loses work, over a file."""

from surefoot.errors import (
    DamagedError,
    MismatchError,
    NotFoundError,
    PathError,
    SaveError,
    SurefootError,
)

TYPE_CHECKING = False  # Importing `typing` would slow the start of every protected process.
if TYPE_CHECKING:
    from surefoot import keras as keras
    from surefoot.catalog.retention import Keep
    from surefoot.protection import protect
    from surefoot.records.examples import read_examples
    from surefoot.records.reader import read_records
    from surefoot.records.writer import RecordWriter
    from surefoot.run.checkpoint import Checkpoint, checkpoints, load
    from surefoot.run.destination import Report, check
    from surefoot.run.run import Run
    from surefoot.run.watch import watch
    from surefoot.state.loaders.resumable import Resumable
    from surefoot.state.random_state import RandomState
    from surefoot.state.trainable import Trainable
    from surefoot.state.workers import PerWorker

__all__ = [
    "Checkpoint",
    "DamagedError",
    "Keep",
    "MismatchError",
    "NotFoundError",
    "PathError",
    "PerWorker",
    "RandomState",
    "RecordWriter",
    "Report",
    "Resumable",
    "Run",
    "SaveError",
    "SurefootError",
    "Trainable",
    "check",
    "checkpoints",
    "load",
    "protect",
    "read_examples",
    "read_records",
    "watch",
]

# Imported on first use: NumPy and protobuf take time, and read settings that a script may yet make.
_HOMES = {
    "Checkpoint": "run.checkpoint",
    "Keep": "catalog.retention",
    "PerWorker": "state.workers",
    "RandomState": "state.random_state",
    "RecordWriter": "records.writer",
    "Report": "run.destination",
    "Resumable": "state.loaders.resumable",
    "Run": "run.run",
    "Trainable": "state.trainable",
    "check": "run.destination",
    "checkpoints": "run.checkpoint",
    "load": "run.checkpoint",
    "protect": "protection",
    "read_examples": "records.examples",
    "read_records": "records.reader",
    "watch": "run.watch",
}

if not TYPE_CHECKING:  # A type checker would take every misspelt name for one of these.

    def __getattr__(name: str) -> object:
        import importlib

        if name == "keras":
            return importlib.import_module("surefoot.keras")
        if name not in _HOMES:
            raise AttributeError(f"module 'surefoot' has no attribute {name!r}")
        return getattr(importlib.import_module(f"surefoot.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
