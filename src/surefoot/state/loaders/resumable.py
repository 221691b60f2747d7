"""A `DataLoader` that knows where it is."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from surefoot.errors import MismatchError
from surefoot.runtime.arguments import whole_number
from surefoot.runtime.wording import printable
from surefoot.state import stops
from surefoot.state.adapters import Stateful


@dataclass
class _Position:
    epoch: int = 0
    done: int = 0  # batches of that pass that have been handed out


class Resumable:
    """Iterated in place of a PyTorch `DataLoader`, and put in the state.

    After a resume it yields the batches that an unbroken run would have, with the same draws from
    the global generators. A pass that was saved at its last batch resumes empty, so that the code
    after the inner loop still runs. `len` and attributes such as `dataset` are the loader's.
    A `break` ends the pass, except in a step where `Run.stop_requested` was true.

    For a dataset with indices, the global generators are seeded for each batch, which replaces any
    seed that `worker_init_fn` gave them. A generator that the sampler holds is covered.
    The workers of an iterable dataset start afresh for each pass. `persistent_workers=True` then
    carries only the dataset's `state_dict` from one pass to the next.

    Args:
        loader: A `DataLoader`, or torchdata's `StatefulDataLoader`. A subclass with its own
            `__iter__` is taken only if its dataset is iterable and the loader has a `state_dict`.

    Raises:
        SurefootError: The loader has `in_order=False`, or iterates in a way of its own.
        MismatchError: From a resume, if the number of ranks, the dataset's length or the batch size
            has changed. From iterating, if the batches to skip are not those that were done.

    >>> import torch
    >>> loader = torch.utils.data.DataLoader(range(6), batch_size=2)
    >>> with surefoot.Run("runs/a") as run:
    ...     data = surefoot.Resumable(loader)
    ...     for batch in data:
    ...         _ = run.save(1, {"data": data})
    ...         break
    ...     state, _ = run.resume({"data": surefoot.Resumable(loader)})
    >>> [batch.tolist() for batch in state["data"]]
    [[2, 3], [4, 5]]
    """

    def __init__(self, loader: Any) -> None:
        from surefoot.state.loaders.loader_kinds import passes_for

        self._loader, self._passes = loader, passes_for(loader)
        self._position = _Position()
        self._seeds: Any = None  # Drawn for the first pass, since a script may seed only by then.
        self._iterator: Callable[[], Generator[Any, None, None] | None] = lambda: None

    @property
    def epoch(self) -> int:
        """How many passes have ended, by running out or by `break`.

        Setting it makes that pass the next, from its first batch.
        """
        return self._position.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._position = _Position(whole_number("epoch", epoch, 0))
        self._passes.end_pass()

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True  # An iterable dataset may have no length.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"'Resumable' object has no attribute {name!r}")
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        if earlier := self._iterator():
            earlier.close()
        iterator = self._iterate()
        self._iterator = weakref.ref(iterator)  # So that `break` drops it, which ends its pass.
        return iterator

    def _iterate(self) -> Generator[Any, None, None]:
        position = None
        while position is not self._position:  # A resume inside the loop moves it.
            position = self._position
            self._seeds = self._seeds or self._passes.draw_seeds()
            for batch in self._passes.batches(self._seeds, position.epoch, position.done):
                position.done += 1
                stops_before = stops.count
                try:
                    yield batch
                except GeneratorExit:
                    # A script that leaves because it was told to stop has more of this pass to do.
                    if position is self._position and stops.count == stops_before:
                        self.epoch += 1
                    raise
                if position is not self._position:
                    break
        self.epoch += 1

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out, whatever workers have fetched."""
        return {
            "epoch": self._position.epoch,
            "done": self._position.done,
            "seeds": self._seeds and [self._seeds.samples, *self._seeds.order],
            "settings": self._settings(),
            "pass": self._passes.state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raises `MismatchError` unless the same batches would follow."""
        from surefoot.state.loaders.draws import Seeds

        if difference := self._difference(state):
            raise MismatchError(f"Cannot resume the loader: {difference}.")
        self._passes.load(state["pass"])
        self._position = _Position(state["epoch"], state["done"])
        self._seeds = state["seeds"] and Seeds(state["seeds"][0], list(state["seeds"][1:]))

    def _settings(self) -> dict[str, Any]:
        return {"the kind of loader": self._passes.kind, **self._passes.settings()}

    def _difference(self, state: Mapping[str, Any]) -> str | None:
        epoch, saved = whole_number("epoch", state["epoch"], 0), state["settings"]
        whole_number("done", state["done"], 0)
        changed = {name: own for name, own in self._settings().items() if saved.get(name) != own}
        if not changed:
            return None
        changes = (f"{name} was {saved.get(name)} and is {own}" for name, own in changed.items())
        remedy = "Change that back"
        if "the rank" in changed and "the number of ranks" not in changed:
            remedy = "Save from every rank, with distributed=True"
        return (
            f"{printable(', '.join(changes))}, so other batches would follow. {remedy}, or start "
            f"this pass again: resume with strict=False, then set the Resumable's epoch = {epoch}"
        )


class ResumableAdapter(Stateful):
    type = "surefoot.Resumable"
    per_worker = True

    def differences(self, peek: Callable[[], Any], parameters: list[str] | None) -> Iterator[str]:
        if difference := self.value._difference(peek()):
            yield difference

    def template(self, parameters: list[str] | None, find: Callable[[str], Any]) -> Any:
        return dict.fromkeys(("epoch", "done", "seeds", "settings", "pass"))
