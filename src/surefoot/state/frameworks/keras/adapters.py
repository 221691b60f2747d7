"""Keras 3, on any backend.

A variable is named by the attributes that lead to it. Its own `name` and `path` hold counters that
change when a model is built twice in one process.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import keras
import numpy as np

from surefoot.codec.dtypes import Array
from surefoot.codec.tensors import Source
from surefoot.state import elements
from surefoot.state.adapters import Leaf, Stateful, library_class
from surefoot.state.frameworks.keras import adapted_state
from surefoot.state.places import Refusal
from surefoot.state.sources import ArraySource, StringSource

_KERAS_3 = hasattr(keras, "ops")
_NO_VALUE = "has no value just now."
_ADD_MODEL = "During fit on JAX the model holds the values: put the model in the state too."


def adapt(value: Any) -> Leaf | Stateful | None:
    if not _KERAS_3:
        return None
    if isinstance(value, keras.Variable):
        return _Variable(value)
    if isinstance(value, keras.random.SeedGenerator):
        return _Variable(value.state, widen=True)
    if isinstance(value, keras.Layer):
        return _Layer(value)
    if isinstance(value, keras.optimizers.Optimizer):
        return _Optimizer(value)
    if isinstance(value, keras.Metric):
        return _Metric(value)
    return None


class _Variable(Leaf):
    """Seeds and counters are stored as int64 (`widen`), since each backend picks its own type."""

    keeps_array = False

    def __init__(self, value: Any, widen: bool = False) -> None:
        self.value, self.shape = value, tuple(value.shape)
        self.dtype = "int64" if widen else value.dtype

    def source(self) -> Source:
        tensor = self.value._value  # Keras's `value` would make a value up from the initializer.
        if tensor is None:
            raise Refusal(_NO_VALUE, _ADD_MODEL)
        if self.dtype == "string":
            return StringSource(np.asarray(tensor.numpy(), object))
        if self.dtype != self.value.dtype:
            return ArraySource(keras.ops.convert_to_numpy(tensor).astype(np.int64), "int64", 8)
        backend = keras.backend.backend()
        if backend == "torch":
            from surefoot.state.frameworks.torch.tensors import TensorLeaf

            return TensorLeaf(tensor).source()
        if backend == "tensorflow":
            from surefoot.state.frameworks.tensorflow.adapters import read, source_of

            return source_of(read(tensor))
        if backend == "jax" and not isinstance(tensor, np.ndarray):
            from surefoot.state.frameworks.jax import leaf_of

            return leaf_of(tensor).source()
        return ArraySource(tensor, self.dtype, np.dtype(elements.find(self.dtype)).itemsize)

    def obstacle(self) -> str | None:
        return f"the target {_NO_VALUE} {_ADD_MODEL}" if self.value._value is None else None

    def like(self, array: Array) -> Any:
        if self.dtype != self.value.dtype:
            array = array.astype(self.value.dtype)
        elif keras.backend.backend() == "torch":
            from surefoot.state.frameworks.torch.tensors import TensorLeaf

            array = TensorLeaf(self.value._value).on_host(array)  # Keras cannot convert float8.
        self.value.assign(array)
        return self.value


class _Variables(Stateful):
    """An object whose state is its variables, which are filled in place as they are matched."""

    grows = False

    def load(self, state: Any) -> Any:
        return self.value


class _Layer(_Variables):
    type = "keras.Layer"
    divisible = True
    unsaved: Collection[Any] | None = None  # what a file of Keras's own may lack, if it is one

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        # During `fit` on JAX the variables are empty. This fills them, and `fit` reads them back.
        sync = getattr(value, "state_sync", None) or getattr(value, "jax_state_sync", None)
        if sync:
            sync()

    def state(self) -> Any:
        return dict(_contents(self.value, "", set()))

    def variables(self) -> dict[Any, Any]:
        return self._variables

    @functools.cached_property
    def _variables(self) -> dict[Any, Any]:
        return {key: part for key, part in self.state().items() if isinstance(part, keras.Variable)}

    def buffers(self) -> list[Any]:
        parts = self.state().values()
        seeds = [part.state for part in parts if isinstance(part, keras.random.SeedGenerator)]
        return seeds + [each for each in self._variables.values() if not each.trainable]

    def excused(self, keys: Collection[Any]) -> Collection[Any]:
        """The first release did not save what a layer had been adapted to."""
        if self.unsaved is not None:
            return self.unsaved
        return [key for key, part in self.state().items() if type(part) is adapted_state.Adapted]

    def differences(self, peek: Callable[[], Any], parameters: list[str] | None) -> Iterator[str]:
        if not self.value.built and peek().keys() - self.state().keys():
            yield "the target is not built; call it on one batch first"

    def load(self, state: Any) -> Any:
        for layer in self.value._flatten_layers():
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()  # This layer computes with copies of its variables.
        return self.value


class _Metric(_Variables):
    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.type = f"keras.metric.{library_class(value, 'keras.')}"

    def state(self) -> Any:
        return dict(_named(self.value, self.value.variables, "variables"))


class _Optimizer(_Variables):
    once = True  # A compiled model holds its optimizer too.
    waits = True  # An optimizer is built on variables that must be matched first.

    def __init__(self, value: Any, model: Any = None) -> None:
        super().__init__(value)
        self.type = f"keras.optimizer.{library_class(value, 'keras.')}"
        self._model = model
        # An optimizer that trains TensorFlow's own variables is saved with them, in the graph.
        in_graph = any(not isinstance(v, keras.Variable) for v in value._trainable_variables)
        # So is one that was loaded from a graph, and has yet to make its variables.
        in_graph |= bool(getattr(value._variables, "_self_unconditional_deferred_dependencies", 0))
        self.tracked = in_graph and model is None and keras.backend.backend() == "tensorflow"

    def state(self) -> Any:
        state: dict[str, Leaf | Stateful] = {}
        for name, variable in _named(self.value, self.value._variables, "variables"):
            state[name] = _Variable(variable, widen="int" in variable.dtype and not variable.shape)
        if inner := getattr(self.value, "inner_optimizer", None):
            state["inner_optimizer"] = _Optimizer(inner)
        return state

    def trained(self) -> list[Any]:
        return list(self.value._trainable_variables)

    def parameters(self, name_of: Callable[[Any], str]) -> list[str]:
        return [name_of(variable) for variable in self.value._trainable_variables]

    def template(self, parameters: list[str] | None, find: Callable[[str], Any]) -> Any:
        # The optimizer was saved before its first step, when it had no moments.
        if parameters == []:
            state = self.state()
            count = self.value._iterations._value
            if count is not None and keras.ops.convert_to_numpy(count) == 0:
                early = ("iterations", "learning_rate", "inner_optimizer")
                return {name: state[name] for name in early if name in state}
        elif not self.value.built:
            if self._model is not None:
                variables = self._model.trainable_variables
            else:
                variables = [find(name) for name in parameters or ()]
            if not variables or any(not isinstance(v, keras.Variable) for v in variables):
                raise Refusal(
                    "the target optimizer is not built, and its variables are not in the target; "
                    "add the built model, or call optimizer.build(variables) first"
                )
            # Only the TensorFlow backend has a strategy.
            strategy = getattr(self.value, "_distribution_strategy", None)
            with strategy.scope() if strategy else contextlib.nullcontext():
                self.value.build(variables)
        return self.state()


def _contents(layer: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Everything to save under a layer. What is shared goes under the first path that finds it."""
    if isinstance(layer, keras.layers.TorchModuleWrapper):
        yield f"{prefix}module", layer.module  # A PyTorch module's buffers are not Keras variables.
        return
    if adapted_state.is_adapted(layer):
        yield prefix + adapted_state.NAME, adapted_state.Adapted(layer)
    variables = layer._trainable_variables + layer._non_trainable_variables
    layers = layer._flatten_layers(include_self=False, recursive=False)
    if isinstance(layer, (keras.Sequential, keras.Function)):
        children = [(f"layers/{i}", child) for i, child in enumerate(layer.layers)]
        children += _named(layer, [c for c in layers if c not in layer.layers], "others")
    else:
        children = _named(layer, layers, "layers")
    optimizers = [v for v in vars(layer).values() if isinstance(v, keras.optimizers.Optimizer)]
    for name, part in (
        *_named(layer, variables, "variables"),
        *_named(layer, layer._seed_generators, "seed_generators"),
        *children,
        *_named(layer, optimizers, "optimizers"),
    ):
        if id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, keras.Layer):
            yield from _contents(part, f"{prefix}{name}/", seen)
        elif name == "optimizer" and isinstance(part, keras.optimizers.Optimizer):
            yield prefix + name, _Optimizer(part, layer)
        else:
            yield prefix + name, part


def _named(owner: Any, parts: list[Any], fallback: str) -> list[tuple[str, Any]]:
    """Names each part by the owner's attribute that holds it, or else by its position."""
    if not parts:
        return []
    # On PyTorch, sublayers are kept apart from the other attributes.
    attributes = {**vars(owner), **vars(owner).get("_modules", {})}
    order = sorted(attributes, key=lambda name: (name.startswith("_"), name))
    paths = [(name, attributes[name]) for name in order]
    for name in order:
        # A layer's private lists are Keras's or the backend's own, and differ between backends.
        private = name.startswith("_") and (isinstance(owner, keras.Layer) or name == "_variables")
        held = attributes[name]
        if not private and isinstance(held, (list, tuple, dict)):
            items = held.items() if isinstance(held, dict) else enumerate(held)
            paths += [(f"{name}/{key}", item) for key, item in items]

    wanted = {id(part) for part in parts}
    names: dict[int, str] = {}
    taken: set[str] = set()
    for path, item in paths:
        if id(item) in wanted and id(item) not in names:
            names[id(item)] = path if path.lstrip("_") in taken else path.lstrip("_")
            taken.add(names[id(item)])
    # The '#' keeps a position from clashing with an attribute's path.
    return [(names.get(id(part), f"{fallback}/#{i}"), part) for i, part in enumerate(parts)]
