"""Passes over a dataset with indices, which skip batches by running the sampler alone.

Each batch is loaded under a seed of its own, so it is the same whichever process loads it.
"""

from __future__ import annotations

import array
import collections
import contextlib
import copy
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler, Sampler

from surefoot.state.loaders import draws
from surefoot.state.loaders.draws import Seeds
from surefoot.state.loaders.passes import END, Passes, has_state, other_data


class IndexedPasses(Passes):
    kind = "indexed"

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._is_batched = loader.batch_sampler is not None
        self._sampler = loader.batch_sampler if self._is_batched else loader.sampler
        self._samplers = _nested(self._sampler, {})
        held = (item for each in self._samplers for item in _attributes(each).values())
        self.generators = draws.generators(held)
        # A DistributedSampler's order follows from its epoch. Its state would only be a position.
        self._stateful = [
            each for each in self._samplers if has_state(each) and not _is_distributed(each)
        ]
        self._checksum = 0  # of the indices that this pass has handed out
        self._start: list[Any] | None = None  # the states of the samplers when the pass began
        self._is_loaded = False
        self._tasks = _Tasks()
        self._persistent: Any = None

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        for each in self._samplers:
            if _is_distributed(each):
                settings |= {"the number of ranks": each.num_replicas, "the rank": each.rank}
            elif isinstance(each, BatchSampler):
                settings |= {
                    name: getattr(each, name, None) for name in ("batch_size", "drop_last")
                }
        return settings

    def batches(self, seeds: Seeds, epoch: int, done: int) -> Iterator[Any]:
        stream, indices, checksum = self._skip(seeds, epoch, done)
        checksums: collections.deque[int] = collections.deque()  # of the batches that are underway

        def tasks(checksum: int) -> Iterator[tuple[int, Any]]:
            for number in itertools.count(done):
                with stream.drawing():
                    batch = next(indices, END)
                if batch is END:
                    return
                checksums.append(checksum := _extended(checksum, batch))
                # Through the checksum, ranks with other indices also get other draws.
                yield draws.derive(seeds.samples, epoch, number, checksum), batch

        self._tasks.current = tasks(checksum)
        loader = (
            self._persistent
            if self._persistent is not None
            else self.stock_loader(
                _Batches(self.loader.dataset, self.loader.collate_fn, self._is_batched),
                draws.derive(seeds.samples, epoch),
                sampler=self._tasks,
                persistent_workers=self.loader.persistent_workers,
            )
        )
        self._persistent = loader if loader.persistent_workers else None
        for batch in loader:
            self._checksum = checksums.popleft()
            yield batch

    def _skip(self, seeds: Seeds, epoch: int, done: int) -> tuple[draws.Stream, Iterator[Any], int]:
        """The sampler's draws and indices after `done` batches, and the checksum of those."""
        if done:
            self._rewind_samplers()
        self._start = self._sampler_states()
        for sampler in self._samplers:
            if callable(getattr(sampler, "set_epoch", None)):
                sampler.set_epoch(epoch)
        # A sampler that was saved at the end of a pass may have to finish that one first.
        for _ in range(2 if self._is_loaded and self._stateful else 1):
            stream = draws.Stream(self.generators, seeds.of_pass(epoch, len(self.generators)))
            with stream.drawing():
                indices = iter(self._sampler)
                if first := list(itertools.islice(indices, 1)):
                    break
        self._is_loaded = False
        indices, count, checksum = itertools.chain(first, indices), 0, 0
        with stream.drawing():
            for batch in itertools.islice(indices, done):
                count, checksum = count + 1, _extended(checksum, batch)
        if (count, checksum) != (done, self._checksum):
            raise other_data(
                epoch,
                f"the sampler's first {done:,} batches are not those that were trained on",
                "Make the sampler as it was. If its order depends on earlier passes, give it "
                "set_epoch, or state_dict and load_state_dict.",
            )
        return stream, indices, checksum

    def end_pass(self) -> None:
        self._checksum, self._start = 0, None

    def state(self) -> Any:
        return {"checksum": self._checksum, "samplers": self._start or self._sampler_states()}

    def load(self, state: Any) -> None:
        self._checksum, self._start, self._is_loaded = state["checksum"], state["samplers"], True
        self._rewind_samplers()

    def _rewind_samplers(self) -> None:
        for sampler, state in zip(self._stateful, self._start or ()):
            sampler.load_state_dict(copy.deepcopy(state))

    def _sampler_states(self) -> list[Any]:
        return [copy.deepcopy(each.state_dict()) for each in self._stateful]


def _is_distributed(sampler: Any) -> bool:
    return isinstance(sampler, DistributedSampler)


def _attributes(sampler: Any) -> dict[str, Any]:
    return getattr(sampler, "__dict__", {})


def _nested(sampler: Any, found: dict[int, Any]) -> list[Any]:
    """A sampler, and those that it draws from."""
    found[id(sampler)] = sampler
    for name, item in _attributes(sampler).items():
        is_sampler = isinstance(item, Sampler) or name in ("sampler", "batch_sampler")
        if is_sampler and id(item) not in found:
            _nested(item, found)
    return list(found.values())


def _extended(checksum: int, batch: Any) -> int:
    """Only whole numbers count, since other keys may have no form that is the same in every run."""
    batch = batch.tolist() if hasattr(batch, "tolist") else batch
    with contextlib.suppress(TypeError, OverflowError):
        return zlib.crc32(array.array("q", batch if type(batch) is list else [batch]), checksum)
    return checksum


class _Tasks:
    """A sampler that is given each pass in turn, so that persistent workers can stay."""

    current: Iterator[tuple[int, Any]]

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return self.current


class _Batches:
    """A dataset whose key is a seed and a batch's indices. Workers get it by pickle."""

    def __init__(self, dataset: Any, collate: Any, is_batched: bool) -> None:
        self.dataset, self._collate, self._is_batched = dataset, collate, is_batched

    def __getitem__(self, task: tuple[int, Any]) -> Any:
        seed, indices = task
        generators = draws.generators()
        with draws.borrowing([] if torch.utils.data.get_worker_info() else generators):
            draws.seed_all(generators, range(seed, seed + len(generators)))
            if not self._is_batched:
                return self._collate(self.dataset[indices])
            if load_many := getattr(self.dataset, "__getitems__", None):
                return self._collate(load_many(indices))
            return self._collate([self.dataset[index] for index in indices])
