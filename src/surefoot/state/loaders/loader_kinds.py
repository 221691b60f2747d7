"""Which kind of passes a loader needs, or why it cannot be resumed."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from surefoot.errors import SurefootError
from surefoot.state.loaders.indexed import IndexedPasses
from surefoot.state.loaders.iterable import IterablePasses, OwnPasses
from surefoot.state.loaders.passes import Passes, has_state
from surefoot.state.places import UnsupportedError

# These iterate only as their options say, so a stock loader with those options can stand in.
_STOCK = ("torch.utils.data.", "torchdata.stateful_dataloader.")


class _OrderError(SurefootError, ValueError):
    pass


def passes_for(loader: Any) -> Passes:
    name = type(loader).__name__
    if not isinstance(loader, DataLoader):
        raise UnsupportedError(
            f"Resumable takes a PyTorch DataLoader, and was given a {name}.",
            remedy="Wrap a dataset in a DataLoader first. Anything else that has state_dict and "
            "load_state_dict can go in the state as it is.",
        )
    if not getattr(loader, "in_order", True):
        raise _OrderError(
            "A DataLoader with in_order=False cannot be resumed, since the order of its batches "
            "depends on which worker is faster.",
            remedy="Pass in_order=True. A larger prefetch_factor also hides slow batches.",
        )
    if isinstance(loader.dataset, IterDataPipe):
        raise UnsupportedError(
            "A DataLoader over an IterDataPipe cannot be resumed, since PyTorch shards and seeds "
            "a pipe in a way of its own.",
            remedy="Use an IterableDataset.",
        )
    is_iterable = isinstance(loader.dataset, IterableDataset)
    if type(loader).__iter__.__module__.startswith(_STOCK):
        return IterablePasses(loader) if is_iterable else IndexedPasses(loader)
    if is_iterable and has_state(loader):
        return OwnPasses(loader)
    raise UnsupportedError(
        f"A {name} cannot be resumed, since it iterates in a way of its own.",
        remedy="Give Resumable a plain DataLoader, with a DistributedSampler if there are several "
        "ranks, and do the rest to each batch in the loop.",
    )
