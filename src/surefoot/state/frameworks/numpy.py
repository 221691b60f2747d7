"""NumPy's arrays and random generators."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from surefoot.codec.dtypes import BY_NAME, Array
from surefoot.codec.slices import Region
from surefoot.codec.tensors import SMALL, Dense, Source
from surefoot.state import elements
from surefoot.state.adapters import Leaf, Stateful
from surefoot.state.places import Refusal
from surefoot.state.sources import ArraySource, StringSource

# The types that have been met, and whose bytes are stored just as they lie in memory.
_NAMES: dict[np.dtype[Any], str] = {}
_GENERATORS = (np.random.Generator, np.random.BitGenerator)
# `spawn` makes its children from the seed sequence, which NumPy keeps apart from the state.
_SEEDS = "seed_seq"
_MAX_POOL_SIZE = 1 << 16


def adapt(value: Any) -> Leaf | Stateful | None:
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
            raise Refusal("is a masked array.", "Save its data and its mask as two arrays.")
        return ArrayLeaf(value)
    if isinstance(value, _GENERATORS):
        return _Generator(value)
    if isinstance(value, np.random.RandomState) or value is np.random:
        return _RandomState(value)
    return None


def _name_of(dtype: np.dtype[Any]) -> str:
    name = "string" if dtype.kind in "OSTU" else elements.name_of(dtype)
    if dtype.kind not in "OSTU" and name in BY_NAME and dtype.byteorder != ">":
        _NAMES[dtype] = name
    return name


def _dense(array: Array) -> Dense | None:
    name, size = _NAMES.get(array.dtype), array.nbytes
    if name and 0 < size <= SMALL and array.flags.c_contiguous:
        return tuple.__new__(Dense, (name, array.shape, size, array, array))
    return None


class ArrayLeaf(Leaf):
    def __init__(self, value: Array) -> None:
        self.value, self.shape = value, value.shape
        self.dtype = _NAMES.get(value.dtype) or _name_of(value.dtype)

    def source(self) -> Source:
        array = np.asarray(self.value)
        if self.dtype == "string":
            return StringSource(array)
        return ArraySource(array, self.dtype, array.itemsize)

    def annotations(self) -> dict[str, Any]:
        if self.dtype != "string":
            return {}
        if hasattr(self.value.dtype, "na_object"):
            raise Refusal("is an array of strings that may be missing.", "Use a list.")
        return {"strings": elements.string_style(self.value)}

    @property
    def in_place(self) -> bool:
        return self.dtype != "string" and self.value.flags.writeable

    def memory(self) -> Array | None:
        array = np.asarray(self.value)
        is_plain = array.dtype in _NAMES and array.flags.c_contiguous
        return array.reshape(-1).view(np.uint8) if is_plain else None

    def fill_region(self, region: Region, block: Array) -> None:
        np.asarray(self.value)[region] = block

    def fill(self, array: Array) -> Any:
        # Strings of another width would be cut short.
        own = self.value.dtype
        fits = self.dtype != "string" or own.kind == "O" or own.name == array.dtype.name
        if not (fits and self.value.flags.writeable):
            return array
        self.value[...] = array
        return self.value

    def like(self, array: Array) -> Any:
        return array


class _Random(Stateful):
    per_worker = True
    grows = False

    def differences(self, peek: Callable[[], Any], parameters: list[str] | None) -> Iterator[str]:
        saved, own = _algorithm(peek()), _algorithm(self.state())
        if saved != own:
            yield f"saved a {saved} generator, but the target is a {own}"


class _Generator(_Random):
    type = "numpy.Generator"

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._bits = getattr(value, "bit_generator", value)
        seeds = getattr(self._bits, "_seed_seq", None)
        self._seeds: Any = seeds if isinstance(seeds, np.random.SeedSequence) else None

    def state(self) -> Any:
        if not self._seeds:
            return self._bits.state
        entropy = np.asarray(self._seeds.entropy, object).tolist()
        return {**self._bits.state, _SEEDS: {**self._seeds.state, "entropy": entropy}}

    def differences(self, peek: Callable[[], Any], parameters: list[str] | None) -> Iterator[str]:
        yield from super().differences(peek, parameters)
        if isinstance(saved := peek(), dict) and (seeds := saved.get(_SEEDS)):
            if seeds["pool_size"] > _MAX_POOL_SIZE:
                raise ValueError("its pool is too large")
            np.random.SeedSequence(**seeds)  # A malformed one raises before anything is loaded.

    def excused(self, keys: Collection[Any]) -> Collection[Any]:
        return [_SEEDS]

    def template(self, parameters: list[str] | None, find: Callable[[str], Any]) -> Any:
        return {**self._bits.state, _SEEDS: None}

    def load(self, state: Any) -> Any:
        seeds = state.pop(_SEEDS)
        self._bits.state = state
        if seeds and self._seeds:
            self._seeds.__init__(**seeds)  # Its attributes cannot be set.
        return self.value


class _RandomState(_Random):
    type = "numpy.RandomState"

    def state(self) -> Any:
        state = self.value.get_state(legacy=False)
        # MT19937's state is given as a tuple, so that a saved `get_state()` fits it.
        return self.value.get_state() if _algorithm(state) == "MT19937" else state

    def load(self, state: Any) -> Any:
        self.value.set_state(state)
        return self.value


def _algorithm(state: Any) -> Any:
    return state["bit_generator"] if isinstance(state, dict) else state[0]


SHORTCUTS: dict[type, Any] = {np.ndarray: (_dense, ArrayLeaf, {})}
