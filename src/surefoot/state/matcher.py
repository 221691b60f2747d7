"""Matches a stored tree against a live target, and works out every assignment in advance.

docs/state.md has the general rules. These are the particular ones:

- An array is replaced, not filled, if it is read-only, expanded, sparse or quantized, or holds
  strings of another width. A number and a 0-d array match each other.
- `None` takes an object as its state, and PyTorch's tensors on the CPU.
- An enum is replaced by its class's member of the saved name.
- A dataclass needs the same fields. Its other attributes, and those of a container's subclass, take
  what was saved, and keep their values where nothing was.
- A `Namespace` takes the saved flags, and keeps those that it has gained since.
- An OmegaConf config is filled in place, even if it is read-only or structured.
- A container may leave out an optimizer.
- An object's `state_dict` may have gained entries, and its empty arrays may have grown.
- A PyTorch module's keys match with or without its wrappers' prefixes, and one name will do for
  tied weights. Lazy parameters and extra state take what was saved.
- A Keras 3 layer takes a vocabulary or bins if it was never adapted, and otherwise needs the same.
  A Keras optimizer is built first, and stays built if the load then fails.
- A JAX target may be a donated array, a `ShapeDtypeStruct`, or an NNX object from `nnx.eval_shape`.
- Another library's pickled object is a dict of its fields. Outside any object, it can fill a dict
  or a dataclass, or replace a `None`.
- With no target, a type that NumPy lacks comes back as `uint8`.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from surefoot.codec.dtypes import Array
from surefoot.codec.tensors import Stored, Window
from surefoot.errors import SurefootError
from surefoot.runtime.wording import cause, counted, printable, quoted, some
from surefoot.state import (
    containers,
    digests,
    elements,
    frameworks,
    graphs,
    nodes,
    records,
    scalars,
    second_pass,
    settings,
    worker_differences,
)
from surefoot.state.adapters import Leaf, ShardedLeaf, Stateful, describe
from surefoot.state.attributes import buildable_part, is_alike, is_buildable
from surefoot.state.capture import can_save
from surefoot.state.nodes import ABSENT, Branch, Frozen, Object, Tensor, WorkerItem
from surefoot.state.places import Place, Refusal
from surefoot.state.second_pass import Stream
from surefoot.state.workers import PerWorker, Scoped, Worker

# A step does the assignments under one node, and returns the value that goes in its place.
Step = Callable[[], Any]


class Plan:
    """If there are no `problems`, read the `needed` tensors and `windows`, and `assign` them.

    Below an object (the `owner`) nothing is filled in place: a new state is put together and handed
    to it. Its own state may be its live insides, which it is free to clear before it loads.
    """

    def __init__(
        self,
        root: Any,
        target: Any,
        stored: Stored,
        graph: Callable[[], graphs.Graph],
        worker: Worker,
        adapters: dict[int, Stateful],
    ) -> None:
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self.needed: list[Tensor] = []
        self.later: list[Tensor] = []  # those of `needed` that can be read as they are assigned
        self._stream: Stream | None = None
        self.windows: dict[Window, Tensor] = {}
        # These entries were saved by another number of workers than is loading them.
        self.other_counts: list[tuple[Place, int]] = []
        self._path, self._worker, self._adapters = stored.path, worker, adapters
        # This many workers saved it, if they were found to differ.
        self._count = stored.count if isinstance(stored, worker_differences.Own) else 1
        self._scope = ""  # The scope is set while the match is inside one worker's own entry.
        self._arrays: dict[Any, Array] = {}
        self._revive = nodes.sharing(lambda n, a: frameworks.revive_array(n.origin, n.info, a))
        self._state_of = functools.cache(lambda owner: owner.state())
        self._variables: dict[str, Any] = {}
        self._models: list[tuple[Stateful, Any, str]] = []  # each with its node and its scope
        self._leaves: list[tuple[Leaf, Place]] = []
        self._waiting: list[Callable[[], None]] = []
        self._tracked: list[tuple[str, tuple[int, Any, Place]]] = []  # Each has its scope.
        self._first: list[Callable[[], None]] = []
        self._root = self._match(root, target, Place(), None)
        for scope in dict.fromkeys(scope for scope, _ in self._tracked):
            view = Scoped(stored, scope)
            self._match_graph(view, graphs.read(view) if scope else graph(), scope)
        for match in self._waiting:
            match()
        for leaf, place in self._leaves:
            if obstacle := leaf.obstacle():
                self._problem(place, obstacle)

    def assign(self, arrays: dict[Any, Array], stream: Stream | None = None) -> Any:
        """`stream` reads those of `later` that `arrays` lacks."""
        self._arrays, self._stream = arrays, stream
        try:
            for load in self._first:
                load()
            result = self._root()
            self._flush()
            return result
        finally:
            arrays.clear()
            del self._root  # The steps and the plan form a cycle, which only the collector frees.

    def _flush(self) -> None:
        if self._stream:
            self._stream.flush()

    def _array(self, name: str) -> Array:
        is_here = name in self._arrays or not self._stream
        return self._arrays[name] if is_here else cast(Stream, self._stream).read(name)

    def _fill(self, node: Tensor, leaf: Leaf) -> Any:
        if self._stream and node.name not in self._arrays:
            self._stream.add(node, leaf)
            return leaf.value
        return leaf.fill(self._arrays[node.name])

    def _match(self, node: Any, target: Any, place: Place, owner: Stateful | None) -> Step:
        if type(node) is Tensor and node.number is None:  # The commonest case goes first.
            shortcut = frameworks.shortcuts.get(type(target))
            try:
                leaf = shortcut.leaf(target) if shortcut else target
            except Refusal as refusal:
                raise place.unsupported(refusal) from None
            if isinstance(leaf, Leaf):
                return self._leaf(node, leaf, place, owner)
        if node is ABSENT:
            return self._problem(place, "not in the checkpoint")
        if type(node) is Frozen:
            return self._frozen(node, target, place, owner)
        if isinstance(target, PerWorker) or isinstance(node, WorkerItem):
            return self._per_worker(node, target, place, owner)
        if scalars.is_scalar(target):
            return self._scalar(node, target, place, owner)
        adapter = self._adapters.get(id(target)) or adapted(target, place)
        if isinstance(adapter, Stateful) and adapter.value is target:
            self._adapters[id(target)] = adapter
        if isinstance(adapter, Stateful) and adapter.per_worker:
            self._note_count(1, place)
        if isinstance(node, Branch) and node.stand_in and (owner or not isinstance(adapter, str)):
            return self._pickled(node, place)
        in_graph = isinstance(node, (Tensor, Object)) and node.number is not None
        if in_graph and frameworks.is_trackable(target):
            return self._trackable(node, target, place)
        if isinstance(adapter, Leaf):
            return self._leaf(node, adapter, place, owner)
        if isinstance(adapter, str):
            return self._container(node, target, adapter, place.inside(target), owner)
        return self._stateful(node, adapter, place.inside(adapter.value))

    def _frozen(self, node: Frozen, target: Any, place: Place, owner: Stateful | None) -> Step:
        """There is nothing to assign, but the target must already hold what was left out."""
        if target is None and owner and owner.variables():
            target = self._state_of(owner).get(place.keys[-1])
        target = target.value if isinstance(target, Leaf) else target
        if not (own := digests.of_each({"": target}).get("")):
            self._other_base(place, "was frozen and left out, and the target has no values for it")
        elif own.info != node.info:
            saved, found = describe(*node.info), describe(*own.info)
            self._other_base(place, f"was a frozen {saved}, but the target is {found}")
        elif node.is_sharded or own.is_shard:
            if own.text not in node.digests:
                text = "was frozen and left out, and the target's has other values or other shards"
                self._other_base(place, text)
        else:
            rank = self._worker.rank if len(node.digests) > 1 else 0
            if own.text not in node.digests[rank : rank + 1]:
                self._other_base(place, "was frozen and left out, and the target's values differ")
        return lambda: target

    def _other_base(self, place: Place, text: str) -> None:
        self._problem(place, text)

    def _stateful(self, node: Any, adapter: Stateful, place: Place) -> Step:
        adapter.casts = False
        match = functools.partial(self._object, node, adapter, place)
        return self._later(match) if adapter.waits else match()

    def _later(self, match: Callable[[], Step]) -> Step:
        """Matches once the rest of the target has been."""
        steps: list[Step] = []
        scope = self._scope

        def run() -> None:
            self._scope = scope
            steps.append(match())

        self._waiting.append(run)
        return lambda: steps[0]()

    def _per_worker(self, node: Any, target: Any, place: Place, owner: Stateful | None) -> Step:
        marked = isinstance(target, PerWorker)
        if isinstance(node, WorkerItem) and node.marked:
            saved = node
        elif marked:
            alike = self._count > 1 and not nodes.unmarked_within(node)
            saved = WorkerItem(nodes.accepted(node), self._scope, self._count, alike)
        else:
            return self._unmarked(place)
        if not (saved.alike or self._scope):
            self._note_count(saved.count, place)
            if 1 < saved.count <= self._worker.rank:
                return lambda: target  # This worker is new, so nothing was saved for it.
        outer, self._scope = self._scope, saved.scope
        value, inside = (target.value, place.inside(target)) if marked else (target, place)
        step = self._match(saved.state, value, inside, owner)
        self._scope = outer

        def fill() -> Any:
            holder = PerWorker(None) if owner else target
            holder.value = step()
            return holder

        return fill if marked else step

    def _has_unmarked(self, node: Any) -> bool:
        return self._count not in (1, self._worker.size) and bool(nodes.unmarked_within(node))

    def _unmarked(self, place: Place) -> Step:
        return self._problem(
            place,
            f"differs among the {self._count} workers that saved it, and {self._worker.size} would "
            "resume; leave it out of the target, or wrap it in surefoot.PerWorker there",
        )

    def _note_count(self, count: int, place: Place) -> None:
        if count != self._worker.size and not self._scope:
            self.other_counts.append((place, count))

    def _trackable(self, node: Any, target: Any, place: Place) -> Step:
        from surefoot.state.frameworks.tensorflow.adapters import type_of

        if isinstance(node, Object) and node.type not in (None, type_of(target)):
            return self._differ(place, node, f"a {type_of(target)}")
        if self._has_unmarked(node):
            return self._unmarked(place)
        self._tracked.append((self._scope, (node.number, target, place)))
        return lambda: target

    def _match_graph(self, stored: Scoped, graph: graphs.Graph, scope: str) -> None:
        """TensorFlow's objects share variables, and so are matched together."""
        entries = [entry for own, entry in self._tracked if own == scope]
        if not all(0 <= number < len(graph) for number, _, _ in entries):
            raise nodes.malformed(stored, ValueError("it names a node that its graph lacks"))
        loading = self._loading(stored, graph, entries)
        for place, text in loading.problems:
            self._problem(place, text)
        needed = [Tensor(scope + name, stored.tensors[name]) for name in sorted(loading.needed)]
        self.needed += needed
        self.later += [node for node in needed if second_pass.size_of(node) >= second_pass.LARGE]
        self._variables.update(loading.variables)
        self._first.append(lambda: loading.assign(lambda name: self._array(scope + name)))

    def _loading(self, stored: Scoped, graph: graphs.Graph, entries: Any) -> Any:
        from surefoot.state.frameworks.tensorflow.loader import Loading

        loading = Loading(stored, graph)
        loading.match(entries)
        return loading

    def _scalar(self, node: Any, target: Any, place: Place, owner: Stateful | None) -> Step:
        if target is None and not owner:
            return self._new(node, place, as_stored=True)
        if isinstance(target, enum.Enum) and isinstance(node, enum.Enum):
            return self._member(node, type(target), place)
        if owner or _is_plain_node(node):
            return self._new(node, place)
        if not isinstance(node, Tensor) or node.info.shape:
            return self._differ(place, node, f"a value of type {type(target).__name__}")
        self.needed.append(node)
        if isinstance(target, np.generic):
            return lambda: self._arrays[node.name][()]
        return lambda: self._arrays[node.name].item()

    def _member(self, saved: Any, cls: type, place: Place) -> Step:
        """The target's class counts, if it has the same name as the saved one."""
        if type(saved) is cls or type(saved).__name__ != cls.__name__:
            return lambda: saved
        if (member := settings.member_of(cls, *settings.take_apart(saved)[1][2:])) is None:
            return self._problem(place, f"saved {saved}, which the target's enum lacks")
        return lambda: member

    def _leaf(self, node: Any, leaf: Leaf, place: Place, owner: Stateful | None) -> Step:
        # The array starts empty, and may have grown before it was saved.
        if owner and owner.grows and 0 in leaf.shape:
            return self._new(node, place)
        self._leaves.append((leaf, place))
        is_live = leaf.is_live or not owner
        is_same = type(node) is Tensor and node.info == (leaf.dtype, leaf.shape)
        if is_live and is_same and leaf.in_place and not node.as_bytes:
            if not leaf.is_live:
                self._variables[node.name.removeprefix(self._scope)] = leaf.value
            self.needed.append(node)
            self.later.append(node)
            return functools.partial(self._fill, node, leaf)
        load = leaf.fill if is_live else leaf.like
        if isinstance(node, Tensor):
            self._variables[node.name.removeprefix(self._scope)] = leaf.value
            convert = node.info.shape == leaf.shape and self._conversion(node, leaf, place)
            if convert and isinstance(leaf, ShardedLeaf):
                windows = [(node.name, region) for region in leaf.regions]
                self.windows.update(dict.fromkeys(windows, node))
                load_parts = leaf.like_parts if owner else leaf.fill_parts
                return lambda: load_parts([convert(self._arrays[window]) for window in windows])
            if convert:
                self.needed.append(node)
                is_copied = not leaf.keeps_array or (is_live and leaf.in_place)
                if (
                    is_copied
                    and not node.as_bytes
                    and second_pass.size_of(node) >= second_pass.LARGE
                ):
                    self.later.append(node)
                return lambda: load(convert(self._array(node.name)))
        elif not leaf.shape and (array := elements.from_scalar(node, leaf.dtype)) is not None:
            return functools.partial(load, array)
        return self._differ(place, node, describe(leaf.dtype, leaf.shape))

    def _conversion(self, node: Tensor, leaf: Leaf, place: Place) -> Any:
        """A function from the saved array to one of the leaf's type, or None."""
        return (lambda array: array) if node.info.dtype == leaf.dtype else None

    def _object(self, node: Any, adapter: Stateful, place: Place) -> Step:
        # What was saved as `x.state_dict()` loads into `x`.
        saved = node if isinstance(node, Object) and not adapter.transparent else Object(None, node)
        wanted = adapter.type or type(adapter.value).__name__
        if saved.type and adapter.type and saved.type != adapter.type:
            return self._differ(place, saved, f"a {wanted}")
        if adapter.follows:
            adapter.follow(self._variables_named(saved.trained))
        else:
            self._models.append((adapter, saved.state, self._scope))
        try:
            peek = functools.partial(nodes.build, saved.state, lambda tensor: tensor.info)
            for difference in adapter.differences(peek, saved.parameters):
                self._problem(place, difference)
        except nodes.MALFORMED:
            return self._problem(place, f"what was saved is not the state of a {wanted}")
        try:
            template = adapter.template(saved.parameters, self._variables.get)
        except Refusal as refusal:
            return self._problem(place, f"{refusal.reason} {refusal.remedy}".strip())
        if kind := containers.kind_of(template):
            state = self._container(saved.state, template, kind, place, adapter, whole=True)
        else:
            state = self._match(saved.state, template, place, adapter)

        def load() -> Any:
            adapter.make_room()
            value = state()
            self._flush()
            try:
                return adapter.load(value)
            except Exception as error:
                raise SurefootError(
                    f"The {wanted} at {place} refused its saved state: {cause(error)}.",
                    path=self._path,
                    remedy="What comes before it in the target has been loaded, so do not "
                    "train on.",
                ) from error

        return load

    def _variables_named(self, names: tuple[str, ...]) -> list[Any]:
        """The target's variables that these saved tensors go to, with None for any other."""
        found = dict(self._variables)
        for model, node, scope in self._models if names else ():
            for key, variable in model.variables().items() if isinstance(node, Branch) else ():
                if isinstance(tensor := node.entries.get(key), Tensor):
                    found[tensor.name.removeprefix(scope)] = variable
        return [found.get(name) for name in names]

    def _container(
        self,
        node: Any,
        target: Any,
        kind: str,
        place: Place,
        owner: Stateful | None,
        whole: bool = False,  # Whether the target is its owner's whole state.
    ) -> Step:
        if isinstance(node, Object):  # What was saved as `x` loads into `x.state_dict()`.
            node = node.state
        wanted = containers.entries(target, kind)
        sequence = kind in containers.SEQUENCES
        top = owner is None and not place.keys
        if not isinstance(node, Branch) or sequence != (node.kind in containers.SEQUENCES):
            if not (top or whole) and _is_plain_node(node) and _are_plain(wanted, place):
                return self._new(node, place)
            return self._differ(place, node, f"a {kind}")

        if owner is None and wanted.keys() == {"state", "param_groups"}:
            self.warnings.append(
                f"{place} is an optimizer's state_dict(), and loading into that does not reach the "
                "optimizer. Pass the optimizer itself, or call its load_state_dict afterwards."
            )
        saved = node.entries
        more = self._extras(node, target, wanted, place, owner) if kind == "dataclass" else {}
        if unused := (*node.extras, *(records.extras(target) if kind == "dataclass" else ())):
            saved = {key: saved[key] for key in saved if key in wanted or key not in unused}
        # Some containers take the saved entries, whichever keys they have now.
        fixed = kind in (*containers.RECORDS, "pytree") or (top and not sequence)
        if fixed or wanted.keys() == saved.keys():
            resizable = False
        elif kind in containers.NAMESPACES:  # A script gains flags, and loses some.
            resizable = True
        elif owner:
            # A PyTorch module, which marks its state so, would refuse entries that it lacks.
            is_module = self._is_lenient_here() and hasattr(target, "_metadata")
            resizable = owner.grows and not is_module
        else:
            resizable = _are_plain(wanted, place)

        absent = [key for key in wanted if key not in saved]
        if resizable and not (whole and self._is_lenient_here()):
            absent = [key for key in absent if not (sequence or is_plain(wanted[key], place))]
        excused = owner.excused(saved.keys()) if whole and owner and absent else ()
        for key in absent:
            if key not in excused:
                self._entry(ABSENT, wanted[key], place.child(key), owner)
        steps: dict[Any, Step | None] = {}  # An entry with no step stays as it is.
        for key, child in saved.items():
            if key in wanted:
                steps[key] = self._entry(child, wanted[key], place.child(key), owner)
            elif resizable:
                steps[key] = self._new(child, place.child(key))
            else:
                is_excused = not sequence and (top or _is_optimizer(child))
                self._unwanted(child, place.child(key), is_excused)
        steps.update(dict.fromkeys(absent))
        steps.update({key: step for key, step in more.items() if step})
        if whole and owner and owner.fills_gaps:
            steps = {key: step for key, step in steps.items() if step}
        is_subclass = kind in containers.SUBCLASSED and type(target) not in (dict, list, tuple)
        attributes = node.attributes or Branch("dict", {})
        added: dict[str, Step | None] = {}
        if is_subclass or node.attributes:
            added = self._extras(attributes, target, dict(enumerate(wanted.values())), place, owner)
        has_metadata = node.metadata is not None and kind == "OrderedDict"
        metadata = self._new(node.metadata, place) if has_metadata else None

        def fill() -> Any:
            # Entries load in the target's order, since one object's loading may affect another's.
            order = [key for key in {**wanted, **steps} if key in steps]
            loaded = {key: step() if (step := steps[key]) else wanted[key] for key in order}
            keeps_order = top and not (resizable or more)
            items = {key: loaded[key] for key in (wanted if keeps_order else steps)}
            if kind == "dataclass":
                items = records.with_aliases(items, node.aliases)
            if containers.may_copy(target, kind):
                self._flush()
            repeated = records.repeated_items(target) if is_subclass else []
            value = containers.refill(target, kind, items, in_place=owner is None)
            if node.attributes and isinstance(target, tuple):
                value = records.tuple_like(target, value)
            own = {
                name: dict.get(value, name) for name in repeated if dict.__contains__(value, name)
            }
            own |= {name: step() for name, step in added.items() if step}
            own |= {name: items[key] for name, key in attributes.aliases.items() if key in items}
            for name, item in own.items():
                if records.can_hold(value, name):
                    records.set_attribute(value, name, item)
            if metadata:
                value._metadata = metadata()
            return value

        return fill

    def _extras(
        self, node: Branch, target: Any, fields: Any, place: Place, owner: Stateful | None
    ) -> dict[str, Step | None]:
        """Attributes come and go as a program runs, so neither side need have the other's."""
        own, steps = records.extras(target), dict[str, "Step | None"]()
        for key, live in own.items():
            is_cache = key not in node.entries and records.is_cached(target, key)
            if is_cache and can_save(live, place.child(key)):
                steps[key] = lambda: records.STALE
        for key, child in node.entries.items():
            if key in fields or key in node.aliases or not (key in node.extras or key in own):
                continue
            live, inner = own.get(key), place.child(key)
            is_a_field = not scalars.is_scalar(live) and any(live is f for f in fields.values())
            if not records.can_hold(target, key):
                self.warnings.append(f"{inner} is not loaded, since the target cannot hold it.")
            elif not is_a_field and is_alike(child, live):  # So it stays on its device.
                steps[key] = self._entry(child, live, inner, owner)
            elif not is_buildable(child):
                self.warnings.append(f"{inner} is not loaded, since the target has no such object.")
            elif can_save(live, inner):
                steps[key] = self._new(child, inner)
            else:  # It may be an open file, or a list of hooks.
                self.warnings.append(
                    f"{inner} is not loaded, since it would replace a live object."
                )
        return steps

    def _entry(self, node: Any, target: Any, place: Place, owner: Stateful | None) -> Step | None:
        return self._match(node, target, place, owner)

    def _unwanted(self, node: Any, place: Place, is_excused: bool) -> None:
        if not is_excused:
            self._problem(place, f"saved {nodes.describe(node)}, not in the target")

    def _is_lenient_here(self) -> bool:
        """Whether entries may be left in the container that is being matched."""
        return False

    def _pickled(self, node: Branch, place: Place) -> Step:
        return self._problem(place, f"saved {nodes.describe(node)}, which is never rebuilt")

    def _new(self, node: Any, place: Place, as_stored: bool = False) -> Step:
        """For what has no counterpart in the target, and so comes back as it was saved.

        With `as_stored`, an object comes back as its state.
        """
        if self._has_unmarked(node):
            return self._unmarked(place)
        if warning := lacking(node, place, self._path):
            if not as_stored:
                return self._problem(
                    place, "was saved without a frozen base, which the target lacks"
                )
            self.warnings.append(warning)
        if not as_stored and (stand_in := nodes.stand_in_within(node)):
            return self._pickled(stand_in, place)
        if not as_stored:
            node = buildable_part(node, self._warn_of_attribute)
        for part in nodes.descendants(node):
            if isinstance(part, Tensor):
                self.needed.append(part)
            elif not (as_stored or frameworks.is_value(part.type)):
                return self._problem(place, f"saved {nodes.describe(part)}, which the target lacks")
        return lambda: nodes.build(
            node,
            lambda part: self._revive(part, self._arrays[part.name]),
            lambda part, state: frameworks.revive_value(part.type, state),
            own=True,
        )

    def _warn_of_attribute(self, name: str) -> None:
        text = (
            f"New records lack the attribute {quoted(name)}, since the target has no such object."
        )
        if text not in self.warnings:
            self.warnings.append(text)

    def _differ(self, place: Place, node: Any, wanted: str) -> Step:
        return self._problem(place, f"saved {nodes.describe(node)}, but the target is {wanted}")

    def _problem(self, place: Place, text: str) -> Step:
        self.problems.append(f"{place}: {printable(text)}")
        return lambda: None


def lacking(node: Any, place: Place, path: str) -> str | None:
    """The warning for a node that comes back without the frozen parameters that it left out."""
    if not (names := [place.path for place, _ in nodes.left_out(node, place)]):
        return None
    return (
        f"{quoted(path)} was saved without {counted(len(names), 'frozen tensor')}, which the "
        f"result lacks too: {some(names)}. To get a whole model, load it into one with that base."
    )


def adapted(target: Any, place: Place) -> Leaf | Stateful | str:
    try:
        return frameworks.adapt(target)
    except Refusal as refusal:
        raise place.unsupported(refusal) from None


def is_plain(target: Any, place: Place) -> bool:
    """Whether it holds no array and no object, so that replacing it loses nothing."""
    if scalars.is_scalar(target):
        return True
    kind = adapted(target, place)
    if not isinstance(kind, str):
        return False
    return _are_plain(containers.entries(target, kind), place.inside(target))


def _are_plain(entries: dict[Any, Any], place: Place) -> bool:
    return all(is_plain(item, place.child(key)) for key, item in entries.items())


def _is_plain_node(node: Any) -> bool:
    return all(isinstance(n, Tensor) and n.origin == "bytes" for n in nodes.descendants(node))


def _is_optimizer(node: Any) -> bool:
    return isinstance(node, Object) and ".optimizer." in (node.type or "")
