"""Random draws that depend on a seed alone, and do not disturb the training loop's own."""

from __future__ import annotations

import contextlib
import hashlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from surefoot.runtime.compatibility import zip_exactly

_SEEDS = 1 << 62


class Generator(NamedTuple):
    """One way to handle every library's generators."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    seed: Callable[[int], Any]
    draw_seed: Callable[[], int]


def handle(source: Any) -> Generator | None:
    """None for anything but a generator that can be seeded."""
    if isinstance(source, torch.Generator):

        def draw() -> int:
            return int(torch.randint(_SEEDS, (), generator=source, device=source.device))

        # `set_state` ignores a view's offset.
        return Generator(
            source.get_state, lambda s: source.set_state(s.clone()), source.manual_seed, draw
        )
    if source is random or type(source) is random.Random:
        return Generator(
            source.getstate, source.setstate, source.seed, lambda: source.randrange(_SEEDS)
        )
    if source is np.random or isinstance(source, np.random.RandomState):
        return Generator(
            lambda: source.get_state(legacy=False),
            lambda state: source.set_state(_with_plain_key(state)),
            lambda seed: source.seed(divmod(seed, 1 << 32)),
            lambda: int(source.randint(_SEEDS, dtype=np.int64)),
        )
    if isinstance(source, np.random.Generator):
        bits: Any = source.bit_generator
        return Generator(
            lambda: bits.state,
            lambda state: setattr(bits, "state", state),
            lambda seed: setattr(bits, "state", type(bits)(seed).state),
            lambda: int(source.integers(_SEEDS)),
        )
    return None


def _with_plain_key(state: Any) -> Any:
    """NumPy reads the key one number at a time, which is much faster from a list."""
    if state["bit_generator"] != "MT19937":
        return state
    return {**state, "state": {**state["state"], "key": state["state"]["key"].tolist()}}


def generators(others: Iterable[Any] = ()) -> list[Generator]:
    """The global ones, then any that are among `others`."""
    sources = {id(each): each for each in (random, np.random, torch.default_generator, *others)}
    return [found for found in map(handle, sources.values()) if found]


def derive(*numbers: int) -> int:
    """A seed that has nothing in common with that of any other numbers."""
    digest = hashlib.blake2b(ascii(numbers).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") % _SEEDS


class Seeds(NamedTuple):
    """All that is random about a loader follows from these, which are drawn once and saved."""

    samples: int  # for what a dataset draws, from the generator that PyTorch seeds workers from
    # One from each generator, so that ranks which seeded it alike still shuffle alike.
    order: list[int]

    def of_pass(self, epoch: int, count: int) -> list[int]:
        return [derive(self.order[n % len(self.order)], n, epoch) for n in range(count)]


def seed_all(all_: list[Generator], seeds: Iterable[int]) -> None:
    for generator, seed in zip_exactly(all_, seeds):
        generator.seed(seed)


def states_of(all_: list[Generator]) -> list[Any]:
    return [generator.get_state() for generator in all_]


def set_all(all_: list[Generator], states: list[Any]) -> None:
    for generator, state in zip_exactly(all_, states):
        generator.set_state(state)


@contextlib.contextmanager
def borrowing(all_: list[Generator]) -> Iterator[None]:
    states = states_of(all_)
    try:
        yield
    finally:
        set_all(all_, states)


class Stream:
    """A private state of some generators, which they take on inside each `drawing` block."""

    def __init__(self, all_: list[Generator], seeds: list[int]) -> None:
        self._all = all_
        with borrowing(all_):
            seed_all(all_, seeds)
            self.states = states_of(all_)

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        with borrowing(self._all):
            set_all(self._all, self.states)
            yield
            self.states = states_of(self._all)
