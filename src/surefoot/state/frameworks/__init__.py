"""Finds the adapter for a value. A framework's module is imported only once the framework is."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.codec.tensors import Dense
from surefoot.state import containers
from surefoot.state.adapters import Leaf, Stateful, Wrapper
from surefoot.state.loaders.resumable import Resumable, ResumableAdapter
from surefoot.state.places import Refusal
from surefoot.state.random_state import RandomState, RandomStateAdapter
from surefoot.state.workers import PerWorker

# Each framework's module here, with an `adapt(value)`. Keras comes before its backends, since a
# Keras layer is also a PyTorch module or a TensorFlow trackable.
_FRAMEWORKS = {
    "numpy": "numpy",
    "random": "random",
    "keras": "keras.adapters",
    "torch": "torch.adapters",
    "tensorflow": "tensorflow.adapters",
    "flax": "flax",
    "jax": "jax",
    "omegaconf": "omegaconf",
}


class Shortcut(NamedTuple):
    """For a plain class of arrays, of which a state may hold many thousands."""

    dense: Callable[[Any], Dense | None]  # None unless it is small, and lies whole in memory
    leaf: Callable[[Any], Leaf | None]  # None unless it is an ordinary array
    annotations: dict[str, Any]


# Each framework's module has `SHORTCUTS` of its own, which join these once it is imported.
shortcuts: dict[type, Shortcut] = {}


def adapt(value: Any) -> Leaf | Stateful | str:
    """An adapter, or else the kind of container that the value is. Not for scalars."""
    if type(value) in (dict, list, tuple):
        return type(value).__name__
    # If it counted as a container, a saved value could replace it.
    if isinstance(value, PerWorker):
        return Stateful(value)
    if isinstance(value, Resumable):
        return ResumableAdapter(value)
    if isinstance(value, RandomState):
        return RandomStateAdapter(value)
    if isinstance(value, Wrapper):
        return value._adapter()
    for name in _FRAMEWORKS:
        if sys.modules.get(name):
            adapter: Leaf | Stateful | None = _import(name).adapt(value)
            if adapter:
                return adapter
    if isinstance(value, (Leaf, Stateful)):  # An adapter may put adapters in its state.
        return value
    cls = type(value)
    # A dict that serves its keys as attributes may raise anything when asked for another.
    holder = cls if isinstance(value, (dict, type)) else value
    if all(callable(getattr(holder, name, None)) for name in ("state_dict", "load_state_dict")):
        adapter = Stateful(value)
        adapter.per_worker = hasattr(cls, "_is_per_worker")  # Record readers have this mark.
        return adapter
    if kind := containers.kind_of(value):
        return kind
    raise Refusal(
        f"is a {cls.__module__}.{cls.__qualname__}, and nothing is ever pickled.",
        "Convert it to arrays, numbers or strings, give it state_dict and load_state_dict, or "
        "leave it out.",
    )


def is_trackable(value: Any) -> bool:
    """Whether TensorFlow's object graph can hold it, as it can Keras 3's on that backend."""
    module = _module("tensorflow")
    return bool(module and module.is_trackable(value))


def is_value(type_: str | None) -> bool:
    """Whether an object of this stored type can be made from its state alone."""
    return type_ is not None and type_.partition(".")[2].startswith("value.")


def revive_value(type_: str | None, state: Any) -> Any:
    module = _module((type_ or "").partition(".")[0])
    can_revive = is_value(type_) and hasattr(module, "revive_value")
    return module.revive_value(type_, state) if can_revive else state


def revive_array(origin: str | None, info: TensorInfo, array: Array) -> Any:
    """An array of the framework that saved it if that is imported, and otherwise of NumPy."""
    if origin == "bytes":
        return array.tobytes()
    module = _module(origin or "")
    return module.revive_array(info, array) if hasattr(module, "revive_array") else array


def _module(name: str) -> Any:
    return _import(name) if name in _FRAMEWORKS and sys.modules.get(name) else None


@functools.cache
def _import(name: str) -> Any:
    module = importlib.import_module(f"{__name__}.{_FRAMEWORKS[name]}")
    shortcuts.update({k: Shortcut(*v) for k, v in getattr(module, "SHORTCUTS", {}).items()})
    return module


_import("numpy")
