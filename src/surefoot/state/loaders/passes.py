"""What each kind of loader provides, and the `DataLoader` that does its work."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch

from surefoot.errors import MismatchError
from surefoot.state.loaders import draws
from surefoot.state.loaders.draws import Seeds

END: Any = object()

# Older releases of PyTorch lack some of these.
_OPTIONS = (
    "num_workers",
    "pin_memory",
    "pin_memory_device",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
)


class Passes(ABC):
    """Makes a loader's passes, each from any of its batches on."""

    kind: str  # It is stored, and one kind never loads another's state.

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.generators = draws.generators()

    def draw_seeds(self) -> Seeds:
        own = draws.handle(getattr(self.loader, "generator", None) or torch.default_generator)
        assert own
        return Seeds(own.draw_seed(), [each.draw_seed() for each in self.generators])

    def settings(self) -> dict[str, Any]:
        """What must be as it was for the same batches to follow, by the words for it."""
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        try:
            length = len(self.loader.dataset)
        except (AttributeError, TypeError, NotImplementedError):
            length = None
        return {
            "the number of ranks": torch.distributed.get_world_size() if is_distributed else 1,
            "the rank": torch.distributed.get_rank() if is_distributed else 0,
            "the dataset's length": length,
            "batch_size": getattr(self.loader, "batch_size", None),
            "drop_last": getattr(self.loader, "drop_last", False),
        }

    @abstractmethod
    def batches(self, seeds: Seeds, epoch: int, done: int) -> Iterator[Any]:
        """What follows the first `done` batches of a pass."""

    @abstractmethod
    def end_pass(self) -> None: ...

    @abstractmethod
    def state(self) -> Any:
        """What `batches` needs beyond its arguments, as of the last batch that was handed out."""

    @abstractmethod
    def load(self, state: Any) -> None: ...

    def stock_loader(self, dataset: Any, seed: int, **options: Any) -> Any:
        """Has the script's options, over a `dataset` whose items are whole batches."""
        loader = self.loader
        options |= {name: getattr(loader, name) for name in _OPTIONS if hasattr(loader, name)}
        if not loader.num_workers:
            del options["prefetch_factor"]
        generator = torch.Generator(loader.generator.device if loader.generator else "cpu")
        return torch.utils.data.DataLoader(
            dataset,
            batch_size=None,
            collate_fn=_unchanged,
            worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
            generator=generator.manual_seed(seed),
            **options,
        )


def has_state(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def other_data(epoch: int, reason: str, remedy: str) -> MismatchError:
    return MismatchError(
        f"Cannot go on with pass {epoch} over the data: {reason}.",
        remedy=f"{remedy} To start that pass again instead, set the Resumable's epoch = {epoch} "
        "after resuming.",
    )


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(start: Callable[[int], None] | None, number: int) -> None:
    """Scripts reach a worker's dataset through `get_worker_info`, and must find their own there."""
    info = torch.utils.data.get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if start:
        start(number)
