"""Matches a target's TensorFlow objects against a saved graph, and loads them.

TensorFlow's own `restore` reads the file again whenever a variable appears. Here all is read and
verified first, and what has no variable yet waits in memory, where TensorFlow will look for it.

A Keras 2 optimizer's class is checked only if it is an entry of the state, and not inside a model.
An iterator refuses another pipeline's state only as it is loaded, which is before any variable.
"""

import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from surefoot.codec.dtypes import Array
from surefoot.codec.tensors import Stored
from surefoot.errors import MismatchError, SurefootError
from surefoot.runtime.wording import cause, printable, quoted
from surefoot.state import graphs
from surefoot.state.adapters import describe
from surefoot.state.frameworks.tensorflow import objects
from surefoot.state.frameworks.tensorflow.adapters import from_array, is_optimizer
from surefoot.state.places import Place

# Either side may lack these: a counter of saves, and the metrics that Keras resets every epoch.
_OPTIONAL = frozenset(
    ["save_counter", "keras_api", "_metrics", "_compile_metrics", "_compile_loss", "_loss_tracker"]
)


class _Pair(NamedTuple):
    number: int
    item: Any
    place: Place
    is_lazy: bool = False  # Whether it is in an object that makes its variables when first used.
    in_keras_3: bool = False  # A Keras 3 layer's variables begin with no value, and cannot wait.


class Loading:
    """`match`; then, if there are no `problems`, read the `needed` tensors and `assign` them."""

    def __init__(
        self, stored: Stored, graph: graphs.Graph, lenient: bool = False, optimizers: bool = True
    ) -> None:
        """If `lenient`, floats are cast, and `assign` loads whatever had no problem."""
        self.graph = graph
        self.cast: list[Place] = []
        self.optimizers_left: list[Place] = []
        self._lenient, self._takes_optimizers = lenient, optimizers
        self.problems: list[tuple[Place, str]] = []
        self.needed: set[str] = set()
        self.variables: dict[str, Any] = {}  # the target's variables, by tensor name
        self._path, self._infos = stored.path, stored.tensors
        self._arrays: dict[str, Array] = {}
        self._read: Callable[[str], Array] = lambda name: self._arrays[name]
        self._unused: set[str] = set()
        self._bound: dict[int, _Pair] = {}
        self._seen: dict[int, Any] = {}  # Holding the objects keeps their ids from being reused.
        self._waiting: dict[int, Waiting] = {}
        self._slots = [(n, slot) for n, node in enumerate(graph) for slot in node.slots]
        # These four hold what the walk has found since the last assignment.
        self._new: list[Any] = []
        self._loads: list[tuple[_Pair, objects.Value]] = []
        self._missing: list[tuple[_Pair, str]] = []
        self._extra: list[tuple[Any, Place]] = []

    def match(self, entries: list[tuple[int, Any, Place]]) -> None:
        self._walk([_Pair(*entry) for entry in entries])
        self._build_optimizers()
        self._match_slots()
        missing, self._missing = self._missing, []
        waiting: set[int] = set()
        for pair, name in missing:
            if name not in _OPTIONAL and name != "optimizer" and _can_wait(pair):
                self._missing.append((pair, name))
                waiting.update(n for n, _ in self._unbound_below(pair, name))
        for pair, name in missing:
            for number, path in self._unbound_below(pair, name, _OPTIONAL | {"optimizer"}):
                if self.graph[number].tensors and number not in waiting:
                    hint = "; call it on one batch first" if _is_unbuilt(pair.item) else ""
                    place = Place((*pair.place.keys, name, *path))
                    self.problems.append((place, f"saved, but not in the target{hint}"))
        for item, place in self._extra:
            for inner, inner_place in _with_values(item, place, self._seen):
                self._seen[id(inner)] = inner
                self.problems.append((inner_place, "not in the checkpoint"))
        present = waiting | self._bound.keys()
        self._slots = [(n, s) for n, s in self._slots if n in present and s.variable in present]
        waiting.update(slot.node for _, slot in self._slots)
        self.needed.update(name for n in waiting for name in self.graph[n].tensors.values())

    def assign(self, read: Callable[[str], Array]) -> None:
        """Each tensor is read as it is used. Those that wait for their variables are kept."""
        self._read, self._unused = read, set(self.needed)
        try:
            self._apply()
            self._arrays = {name: read(name) for name in self._unused}
        finally:
            self._read = lambda name: self._arrays[name]

    def load_new(self, number: int, item: Any) -> None:
        """Loads an object that has just been made, perhaps inside a `tf.function`."""
        if number in self._bound:
            return
        with tf.init_scope():
            self._walk([_Pair(number, item, self._waiting[number].place, is_lazy=True)])
            problems, self.problems = self.problems, []
            for pair, _ in self._missing:
                if pair.in_keras_3 and _is_unbuilt(pair.item):
                    problems.append((pair.place, "not built; call the model before loading"))
                    break
            if problems:
                self._loads.clear()
                raise MismatchError(
                    f"Cannot finish loading {quoted(self._path)}: a variable that was made since "
                    "does not fit it.\n"
                    + "".join(f"  {place}: {printable(text)}\n" for place, text in problems)
                    + "It was not loaded.",
                    path=self._path,
                    remedy="Build the state as it was when it was saved.",
                )
            self._apply()

    def item(self, number: int, place: Place) -> Any:
        """The object that a node was loaded into, or what stands for it until there is one."""
        if number in self._bound:
            return self._bound[number].item
        return self._waiting.setdefault(number, Waiting(self, number, place))

    def tensors(self, number: int) -> dict[str, Any]:
        return {
            ending: from_array(self._read(name), tf.as_dtype(self._infos[name].dtype))
            for ending, name in self.graph[number].tensors.items()
        }

    def has_more_below(self, number: int) -> bool:
        below = graphs.below(self.graph, number, lambda _, child: child not in self._bound)
        return number not in self._bound and any(self.graph[n].tensors for n, _ in below)

    def waiting_slots(self) -> Iterator[tuple[Any, Any, str, Any]]:
        for owner, (variable, name, number) in self._slots:
            optimizer, original, slot = (self.item(n, Place()) for n in (owner, variable, number))
            yield optimizer, original, name, slot

    def _walk(self, pairs: list[_Pair]) -> None:
        queue = collections.deque(pairs)
        while queue:
            number, item, place, is_lazy, in_keras_3 = pair = queue.popleft()
            if id(item) in self._seen:
                if number not in self._bound and self.graph[number].tensors:
                    self.problems.append((place, "shared in the target, but was saved apart"))
                continue
            if is_optimizer(item) and not self._takes_optimizers:
                self._seen[id(item)] = item
                self.optimizers_left.append(place)
                continue
            is_lazy = is_lazy or is_optimizer(item) or _is_unbuilt(item)
            in_keras_3 = (in_keras_3 or objects.is_keras_3(item)) and not is_optimizer(item)
            pair = pair._replace(is_lazy=is_lazy, in_keras_3=in_keras_3)
            self._seen[id(item)] = item
            self._bound.setdefault(number, pair)
            self._new.append(item)
            saved = self.graph[number].children
            with place.named_in_refusals():
                self._match_values(pair)
                own = objects.children(item)
            self._extra += [(own[n], place.child(n)) for n in own if n not in {*saved, *_OPTIONAL}]
            own.update(objects.generators(item))
            for name, child in saved.items():
                if name in own:
                    queue.append(_Pair(child, own[name], place.child(name), is_lazy, in_keras_3))
                else:
                    self._missing.append((pair, name))

    def _match_values(self, pair: _Pair) -> None:
        saved, values = self.graph[pair.number].tensors, objects.values(pair.item)
        dtypes = {ending: dtype for value in values for ending, dtype in value.dtypes.items()}
        if dtypes.keys() != saved.keys():
            kinds = [", ".join(side) or "no value" for side in (saved, dtypes)]
            self.problems.append((pair.place, f"saved {kinds[0]}, but the target has {kinds[1]}"))
            return
        variable = objects.variable_in(pair.item)
        shape = tf.TensorShape(None) if variable is None else variable.shape
        count = len(self.problems)
        for ending, dtype in dtypes.items():
            info = self._infos[saved[ending]]
            casts = self._lenient and dtype.is_floating and "float" in info.dtype
            if (info.dtype != dtype.name and not casts) or not shape.is_compatible_with(info.shape):
                own = dtype.name if shape.rank is None else describe(dtype.name, shape)
                self.problems.append(
                    (pair.place, f"saved {describe(*info)}, but the target is {own}")
                )
            elif info.dtype != dtype.name:
                self.cast.append(pair.place)
            self.variables[saved[ending]] = pair.item
        if len(self.problems) > count:
            return
        self.needed.update(saved.values())
        self._loads += [(pair, value) for value in values]

    def _build_optimizers(self) -> None:
        """Keras 3's cannot wait for values, but the graph says which variables it was built on."""
        for pair in list(self._bound.values()):
            optimizer, saved = pair.item, self.graph[pair.number].children
            if not (is_optimizer(optimizer) and objects.is_keras_3(optimizer)) or optimizer.built:
                continue
            listed = saved.get("_trainable_variables")
            numbers = [] if listed is None else list(self.graph[listed].children.values())
            if numbers and all(number in self._bound for number in numbers):
                with optimizer._distribution_strategy.scope():
                    optimizer.build([self._bound[number].item for number in numbers])
                # Building added variables, so the optimizer and its lists are walked again.
                inside = pair.place.keys
                stale = {n for n, p in self._bound.items() if p.place.keys[: len(inside)] == inside}
                for number in stale:
                    if not self.graph[number].tensors:
                        del self._seen[id(self._bound.pop(number).item)]
                self._missing = [(p, name) for p, name in self._missing if p.number not in stale]
                self._walk([pair])

    def _match_slots(self) -> None:
        numbers = {id(pair.item): number for number, pair in self._bound.items()}
        items = [pair.item for pair in self._bound.values()]
        for pair in list(self._bound.values()):
            saved = {(s.variable, s.name): s.node for s in self.graph[pair.number].slots}
            for variable, name, slot in objects.slots(pair.item, items):
                original = numbers[id(variable)]
                place = pair.place.child(name).child(self._bound[original].place.path)
                if (original, name) in saved:
                    self._walk([_Pair(saved[original, name], slot, place)])
                else:
                    self.problems.append((place, "not in the checkpoint"))
            if saved and not hasattr(pair.item, "_create_or_restore_slot_variable"):
                self.problems.append((pair.place, "saved a legacy optimizer; the target is not"))

    def _unbound_below(
        self, pair: _Pair, name: str, skipped: frozenset[str] = frozenset()
    ) -> Iterator[tuple[int, tuple[str, ...]]]:
        def follow(name: str, number: int) -> bool:
            return name not in skipped and number not in self._bound

        start = self.graph[pair.number].children[name]
        return graphs.below(self.graph, start, follow) if follow(name, start) else iter(())

    def _apply(self) -> None:
        new, loads, missing = self._new, self._loads, self._missing
        self._new, self._loads, self._missing, self._extra = [], [], [], []
        # Iterators and tables go first, since only they can still refuse.
        for pair, value in sorted(loads, key=lambda load: graphs.VALUE in load[1].dtypes):
            try:
                tensors = self.tensors(pair.number)
                value.load([_as_type(tensors[end], dtype) for end, dtype in value.dtypes.items()])
            except tf.errors.OpError as error:
                raise SurefootError(
                    f"The {type(pair.item).__name__} at {pair.place} refused its saved state: "
                    f"{cause(error)}.",
                    path=self._path,
                    remedy="Build it as it was when it was saved, or leave it out.",
                ) from error
        for pair, _ in loads:
            for name in self.graph[pair.number].tensors.values():
                self._arrays.pop(name, None)
                self._unused.discard(name)
        for item in new:
            getattr(item, "_self_unconditional_deferred_dependencies", {}).clear()
            if hasattr(type(item), "finalize_state") and getattr(item, "built", False):
                item.finalize_state()  # Keras's Normalization computes with copies.
        for pair, name in missing:
            number = self.graph[pair.number].children[name]
            if self.has_more_below(number):
                pair.item._deferred_dependencies[name] = [self.item(number, pair.place.child(name))]
        self._make_slots()

    def _make_slots(self) -> None:
        slots, self._slots = self._slots, []
        ready: list[tuple[int, graphs.Slot]] = []
        for owner, slot in slots:
            is_ready = owner in self._bound and slot.variable in self._bound
            (ready if is_ready else self._slots).append((owner, slot))
        for owner, (variable, name, number) in ready:
            if number in self._bound:
                continue
            optimizer = self._bound[owner]
            waiting = self.item(number, optimizer.place.child(name))
            waiting.is_slot = True
            made = optimizer.item._create_or_restore_slot_variable(
                slot_variable_position=waiting, slot_name=name, variable=self._bound[variable].item
            )
            if made is not None:  # Otherwise the optimizer keeps `waiting` until it has the slot.
                self.load_new(number, made)


class Waiting:
    """A saved object with no live one yet. To TensorFlow it is a `CheckpointPosition`."""

    restore_uid = 0
    is_slot = False

    def __init__(self, loading: Loading, number: int, place: Place) -> None:
        self.loading, self.number, self.place = loading, number, place
        self.node = loading.graph[number]
        self.checkpoint = self

    def children(self) -> dict[str, Any]:
        children = self.node.children.items()
        return {name: self.loading.item(n, self.place.child(name)) for name, n in children}

    def restore(self, trackable: Any) -> None:
        self.loading.load_new(self.number, trackable)

    def is_simple_variable(self) -> bool:
        """If so, TensorFlow makes the variable from the value, with no check of its shape."""
        return self.is_slot

    def value_tensors(self, shape_and_slices: Any = None) -> dict[str, Any]:
        return self.loading.tensors(self.number)

    def value_shape(self) -> Any:
        return self.value_tensors()[graphs.VALUE].shape


def waiting_in(item: Any) -> dict[str, Waiting]:
    deferred = getattr(item, "_self_unconditional_deferred_dependencies", {})
    return {
        name: position
        for name, positions in deferred.items()
        for position in positions
        if isinstance(position, Waiting) and position.loading.has_more_below(position.number)
    }


def _as_type(tensor: Any, dtype: Any) -> Any:
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)


def _is_unbuilt(item: Any) -> bool:
    return hasattr(type(item), "add_weight") and getattr(item, "built", True) is False


def _can_wait(pair: _Pair) -> bool:
    if (
        pair.in_keras_3
        or objects.is_keras_3(pair.item)
        or not hasattr(pair.item, "_deferred_dependencies")
    ):
        return False
    return pair.is_lazy or not any(_with_values(pair.item, pair.place, {}))


def _with_values(item: Any, place: Place, skipped: dict[int, Any]) -> Iterator[tuple[Any, Place]]:
    """The objects at or below `item` that have values."""
    queue, seen = collections.deque([(item, place)]), {}
    while queue:
        item, place = queue.popleft()
        if id(item) in seen or id(item) in skipped:
            continue
        seen[id(item)] = item
        with place.named_in_refusals():
            if objects.values(item):
                yield item, place
            children = objects.children(item).items()
        queue.extend((child, place.child(n)) for n, child in children if n not in _OPTIONAL)
