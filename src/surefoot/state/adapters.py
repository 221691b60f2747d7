"""What a framework's module provides: a `Leaf` for an array, a `Stateful` for an object.

To add a framework, write a module in `frameworks/` whose `adapt(value)` returns one of these, or
None for a value that is not the framework's, and add its name to `frameworks._FRAMEWORKS`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from typing import Any

from surefoot.codec import slices
from surefoot.codec.dtypes import Array
from surefoot.codec.slices import Extents, Region
from surefoot.codec.tensors import Memory, Source
from surefoot.runtime.wording import printable


class Leaf(ABC):
    """A live array. `dtype` is its real type, which may be one that is stored as bytes."""

    value: Any
    dtype: str
    shape: tuple[int, ...]
    tracked = False  # Whether it is saved in TensorFlow's object graph.
    is_live = False  # Whether it is to be filled, even though it is part of an object's state.
    keeps_array = True  # Whether what `like` returns may go on using the array's memory.

    @property
    def in_place(self) -> bool:
        """Whether `fill` writes into `value`. If so, `memory` and `fill_region` can too."""
        return False

    def memory(self) -> Memory | None:
        """Its own bytes, about to be overwritten, if they lie in a row."""
        return None

    def fill_region(self, region: Region, block: Array) -> None:
        raise NotImplementedError

    @abstractmethod
    def source(self) -> Source:
        """Asked for once the whole state has been walked. May raise `Refusal`."""

    def annotations(self) -> dict[str, Any]:
        """What its node needs, beyond the tensor, for the array to come back as it was."""
        return {}

    def obstacle(self) -> str | None:
        """Why it cannot be loaded into. Asked once the whole target has been walked."""
        return None

    def fill(self, array: Array) -> Any:
        """Loads in place where that is possible, and returns what goes in the tree."""
        return self.like(array)

    @abstractmethod
    def like(self, array: Array) -> Any:
        """Returns what an object that gave this leaf in its state expects to be handed back."""


class ShardedLeaf(Leaf):
    """An array that is spread over workers. Only its `regions` are read, one array for each."""

    regions: list[Extents]

    def fill_parts(self, arrays: list[Array]) -> Any:
        return self.like_parts(arrays)

    @abstractmethod
    def like_parts(self, arrays: list[Array]) -> Any: ...

    def fill(self, array: Array) -> Any:
        return self.fill_parts([slices.crop(array, region) for region in self.regions])

    def like(self, array: Array) -> Any:
        return self.like_parts([slices.crop(array, region) for region in self.regions])


class Stateful:
    """A live object. As it stands, this adapts any with `state_dict` and `load_state_dict`."""

    type: str | None = None  # The type is stored, and two different types never match.
    grows = True  # Whether its state can gain entries as it is used.
    waits = False  # Whether it is matched only after the rest of the target.
    tracked = False  # Whether it is saved in TensorFlow's object graph.
    once = False  # Whether its tensors are stored once, however many paths lead to it.
    per_worker = False  # Whether every worker saves its own, as if it were in a `PerWorker`.
    transparent = False  # Whether it is stored as its state alone, with no node of its own.
    fills_gaps = False  # Whether `load` takes a state that lacks entries, and keeps its own there.
    follows = False  # Whether the names of the variables that it trains are stored, for `follow`.
    is_pytree = False  # Whether JAX's libraries save it as its `state`.
    casts = False  # This is set before matching, if another float type will do.

    def __init__(self, value: Any) -> None:
        self.value = value

    def state(self) -> Any:
        return self.value.state_dict()

    @property
    def divisible(self) -> bool:
        """Whether a part of its state is worth loading without the rest."""
        return self.type is None and not self.per_worker and not hasattr(self.value, "param_groups")

    def variables(self) -> dict[Any, Any]:
        """A model's live variables, by their keys in its state."""
        return {}

    def trained(self) -> list[Any]:
        """The live variables that an optimizer keeps moments for."""
        groups = getattr(self.value, "param_groups", ())
        return [parameter for group in groups for parameter in group["params"]]

    def replicated(self) -> Iterable[Any]:
        """The arrays that its engine keeps equal on all workers, both live and in `state`."""
        return ()

    def kept_for(self, variables: Collection[int]) -> Iterable[Any]:
        """The arrays in an optimizer's `state` that belong to the variables with these `id`s."""
        return ()

    def buffers(self) -> Iterable[Any]:
        """The arrays in a model's `state` that are not trained, such as batch statistics."""
        return ()

    def frozen(self) -> list[list[str]]:
        """For each parameter that is not trained, the keys in `state` that hold it."""
        return []

    def follow(self, variables: list[Any]) -> None:
        """Gives the target's variable for each that it trained when saved, or None if unknown."""

    def excused(self, keys: Collection[Any]) -> Collection[Any]:
        """The keys that a checkpoint with `keys` may lack, such as those of tied weights."""
        return ()

    def parameters(self, name_of: Callable[[Any], str]) -> list[str] | None:
        """What an optimizer was made for. `name_of` gives a saved variable's tensor name, or ''."""
        return None

    def differences(self, peek: Callable[[], Any], parameters: list[str] | None) -> Iterable[str]:
        """Checks of its own. `peek` gives the saved state with a `TensorInfo` for each array."""
        return ()

    def template(self, parameters: list[str] | None, find: Callable[[str], Any]) -> Any:
        """What the saved state is matched against; a None in it takes whatever was saved.

        `find` gives the target's variable for a tensor name, or None. May raise `Refusal`.
        """
        return self.state()

    def make_room(self) -> None:
        """Lets go of what `load` will replace. By then all that was saved has verified."""

    def load(self, state: Any) -> Any:
        """Returns what goes in the tree."""
        self.value.load_state_dict(state)
        return self.value


class Wrapper(ABC):
    """One of Surefoot's own objects, which a user puts in a state around a framework's."""

    @abstractmethod
    def _adapter(self) -> Stateful: ...


def describe(dtype: str, shape: Iterable[int]) -> str:
    return f"{printable(dtype)}{list(shape)}"


def library_class(value: Any, package: str | tuple[str, ...]) -> str:
    """The name of the nearest class from `package`, which survives renaming one's own subclass."""
    return next(cls.__name__ for cls in type(value).__mro__ if cls.__module__.startswith(package))
