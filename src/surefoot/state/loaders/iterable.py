"""Passes over an iterable dataset, which go on from its own state or else replay it.

Workers start afresh for each pass, so that a pass depends on nothing that only they remember.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import pickle
from collections.abc import Iterator
from typing import Any, cast

import torch

from surefoot.state.loaders import draws
from surefoot.state.loaders.draws import Seeds
from surefoot.state.loaders.passes import END, Passes, has_state, other_data


class IterablePasses(Passes):
    """A mark is a dict that says where one worker is, or the process itself if there are none."""

    kind = "iterable"

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._marks: dict[int, Any] = {}  # A worker's stays pickled until a save needs it.
        self._turn = 0  # the worker whose batch comes next
        self._local: _Share | None = None  # With no workers, this is asked for its mark at a save.

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "num_workers": self.loader.num_workers}

    def batches(self, seeds: Seeds, epoch: int, done: int) -> Iterator[Any]:
        loader, marks = self.loader, self._current_marks()
        order = seeds.of_pass(epoch, len(self.generators))
        shares = _Shares(loader, marks, self._turn, done > 0, order)
        to_replay = 0 if marks else done
        for worker, mark, batch in self.stock_loader(shares, draws.derive(seeds.samples, epoch)):
            self._local = shares.local
            if mark:
                self._marks[worker] = mark
            if not batch:
                continue
            if to_replay:
                to_replay -= 1
                continue
            self._turn = worker + 1
            yield batch[0]
        if to_replay:
            reason = f"the dataset ended after {done - to_replay:,} of the {done:,} batches done"
            raise other_data(epoch, reason, "Make the dataset as it was.")

    def end_pass(self) -> None:
        self._turn = 0
        if self.loader.num_workers and not self.loader.persistent_workers:
            self._marks = {}  # PyTorch would give the next workers new copies of the dataset.

    def state(self) -> Any:
        return {"marks": self._current_marks(), "turn": self._turn}

    def load(self, state: Any) -> None:
        self._marks, self._turn, self._local = dict(state["marks"]), state["turn"], None
        mark = None if self.loader.num_workers else self._marks.get(0)
        if mark and mark["dataset"] is not None:  # The script may change it before the next pass.
            self.loader.dataset.load_state_dict(copy.deepcopy(mark["dataset"]))

    def _current_marks(self) -> dict[int, Any]:
        if self._local:
            return {0: copy.deepcopy(mark)} if (mark := self._local.mark()) else {}
        return {n: m.unpack() if isinstance(m, _Packed) else m for n, m in self._marks.items()}


class _Packed:
    """A copy that is made at once, since a worker's queue would pickle it only later."""

    def __init__(self, mark: Any) -> None:
        self._bytes = pickle.dumps(mark)

    def unpack(self) -> Any:
        return pickle.loads(self._bytes)


class _Shares(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Yields a worker's number, its mark, and a list of one batch or none. It must pickle."""

    def __init__(
        self, loader: Any, marks: dict[int, Any], turn: int, is_midway: bool, seeds: list[int]
    ) -> None:
        self.dataset, self.collate = loader.dataset, loader.collate_fn
        self.batch_size, self.drop_last = loader.batch_size, loader.drop_last
        self.is_midway, self.seeds = is_midway, seeds
        self._marks, self._turn = marks, turn if marks else 0
        self.local: _Share | None = None

    def __iter__(self) -> Iterator[tuple[int, Any, list[Any]]]:
        info = torch.utils.data.get_worker_info()
        worker = info.id if info else 0
        share = _Share(self, copy.deepcopy(self._marks.get(worker)), is_local=not info)
        self.local = None if info else share
        if worker < self._turn:  # PyTorch always asks worker 0 first.
            yield worker, None, []
        while True:
            batch = share.take()
            mark = share.mark() if info else None
            yield worker, mark and _Packed(mark), batch
            if not batch:
                return


class _Share:
    """One process's part of a pass."""

    _items: Any

    def __init__(self, shares: _Shares, mark: Any, is_local: bool) -> None:
        self._shares, self._dataset = shares, shares.dataset
        self._generators = draws.generators()
        # A worker has the global generators to itself, and PyTorch has seeded them for this pass.
        self._stream = draws.Stream(self._generators, shares.seeds) if is_local else None
        self._has_ended = False
        # A dataset that was loaded with the end of a pass may have to finish that one first.
        self._may_restart = False
        goes_on = bool(mark) and shares.is_midway and mark["seeds"] == shares.seeds
        with self._drawing():
            self._first_draws = draws.states_of(self._generators)
            if mark and mark["dataset"] is not None:
                if goes_on or not is_local:
                    self._dataset.load_state_dict(mark["dataset"])
                self._may_restart = mark["has_ended"] and not goes_on
            self._has_ended = goes_on and mark["has_ended"]
            self._items = cast(Any, None if self._has_ended else iter(self._dataset))
            if goes_on and not self._has_ended:
                if mark["iterator"] is not None:
                    self._items.load_state_dict(mark["iterator"])
                draws.set_all(self._generators, mark["draws"])
        self._is_stateful = bool(mark) or has_state(self._dataset) or has_state(self._items)
        self._loaded = mark if self._has_ended else None

    def take(self) -> list[Any]:
        """A list of the next batch, which is empty at the end."""
        if self._has_ended:
            return []
        shares, size = self._shares, self._shares.batch_size or 1
        with self._drawing():
            items = list(itertools.islice(self._items, size))
            if self._may_restart and not items:
                draws.set_all(self._generators, self._first_draws)
                self._items = iter(self._dataset)
                items = list(itertools.islice(self._items, size))
            self._may_restart, self._has_ended = False, len(items) < size
            if not items or (self._has_ended and shares.drop_last):
                return []
            return [shares.collate(items if shares.batch_size else items[0])]

    def mark(self) -> Any:
        """None if neither the dataset nor its iterator has a state."""
        if self._loaded or not self._is_stateful:
            return self._loaded
        items: Any = None if self._items is self._dataset else self._items
        return {
            "dataset": self._dataset.state_dict() if has_state(self._dataset) else None,
            "iterator": items.state_dict() if has_state(items) else None,
            "draws": self._stream.states if self._stream else draws.states_of(self._generators),
            "has_ended": self._has_ended,
            "seeds": self._shares.seeds,  # These tell a mark of this pass from one of the last.
        }

    def _drawing(self) -> contextlib.AbstractContextManager[None]:
        return self._stream.drawing() if self._stream else contextlib.nullcontext()


class OwnPasses(Passes):
    """For a loader that iterates in a way of its own, and keeps its own position."""

    kind = "stateful"

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._stream: draws.Stream | None = None
        self._loaded: Any = None

    def batches(self, seeds: Seeds, epoch: int, done: int) -> Iterator[Any]:
        stream = draws.Stream(self.generators, seeds.of_pass(epoch, len(self.generators)))
        loaded, self._loaded, self._stream = self._loaded, None, stream
        with stream.drawing():
            if loaded:
                self.loader.load_state_dict(loaded["loader"])
            batches = iter(self.loader)
        if loaded and done:
            stream.states = loaded["draws"]
        while True:
            with stream.drawing():
                batch = next(batches, END)
            if batch is END:
                return
            yield batch

    def end_pass(self) -> None:
        self._stream = None

    def state(self) -> Any:
        states = self._stream and self._stream.states
        with draws.borrowing(self.generators):  # A loader may start a pass to give its state.
            return self._loaded or {"loader": self.loader.state_dict(), "draws": states}

    def load(self, state: Any) -> None:
        self._loaded = state
