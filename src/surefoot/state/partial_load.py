"""`strict=False`: an entry that does not fit is left as it is, and the rest is loaded.

Only floats are cast, with a warning if a value overflows. A bare `state_dict()` of a PyTorch
optimizer is left if any array below the top level was. If any TensorFlow variable differs, every
optimizer in its graph is left, and a variable that is made later and does not fit still raises.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from surefoot.codec.dtypes import Array
from surefoot.codec.tensors import Stored
from surefoot.runtime.compatibility import zip_exactly
from surefoot.runtime.logging import log
from surefoot.runtime.wording import printable, quoted
from surefoot.state import containers, elements, graphs, nodes, scalars
from surefoot.state.adapters import Leaf, Stateful, describe
from surefoot.state.matcher import Plan, Step, adapted, is_plain
from surefoot.state.nodes import Branch, Object, Tensor
from surefoot.state.places import Place
from surefoot.state.second_pass import Stream
from surefoot.state.workers import PerWorker, Scoped

_MOST_LINES = 20


@dataclasses.dataclass
class _Tally:
    """What an attempt has found, beyond what a `Plan` holds. Each list only ever grows."""

    left: list[str] = dataclasses.field(default_factory=list)  # in the target
    unused: list[str] = dataclasses.field(default_factory=list)  # in the checkpoint
    cast: list[Place] = dataclasses.field(default_factory=list)
    taken: list[Place] = dataclasses.field(default_factory=list)
    random: list[Tensor] = dataclasses.field(default_factory=list)  # generators' tensors


class LenientPlan(Plan):
    """Each entry of a container is an attempt, which is taken back if it meets a problem.

    Inside what makes sense only as a whole, such as an optimizer, there are no such attempts.
    """

    def __init__(self, root: Any, target: Any, stored: Stored, *rest: Any) -> None:
        self._tally = _Tally()
        self._is_whole = False
        self._lacks_arrays = False  # Whether the target has arrays or objects that were left.
        self._changed_models = False  # Whether any of those is below the top level.
        self._unloaded: set[int] = set()  # the variables for which saved moments would be wrong
        self._moved: set[int] = set()  # those for which they would be, if they went by position
        self._optimizers_left: list[str] = []
        super().__init__(root, target, stored, *rest)
        tally = self._tally
        self.arrays_taken = len(self.needed) + len(self.windows) - len(tally.random)
        # A step count or a generator beside a model that got no weights is no match.
        saved_arrays = len(stored.tensors) > len(tally.random)
        no_weights = saved_arrays and self._lacks_arrays and not self.arrays_taken
        if (tally.left or tally.unused) and (no_weights or not (tally.taken or self.needed)):
            self.problems += tally.left + tally.unused

    def assign(self, arrays: dict[Any, Array], stream: Stream | None = None) -> Any:
        result = super().assign(arrays, stream)
        tally = self._tally
        # An optimizer's line matters most, and must not be cut off.
        left = sorted(tally.left, key=lambda line: line not in self._optimizers_left)
        lists = {"Left as it was in the target": left, "Left in the checkpoint": tally.unused}
        report = "".join(f"\n{title}:{_lines(items)}" for title, items in lists.items() if items)
        if tally.cast:
            report += f"\nCast to the target's float type: {len(tally.cast):,}, "
            report += f"such as {tally.cast[0]}"
        if report:  # Every worker reports, since each may have left something of its own.
            log.warning("Loaded what fits from %s.%s", quoted(self._path), report)
        return result

    def _entry(self, node: Any, target: Any, place: Place, owner: Stateful | None) -> Step | None:
        if self._is_whole:
            return super()._entry(node, target, place, owner)
        if not (isinstance(target, dict) and "param_groups" in target):
            return self._try(node, target, place, owner)

        # A bare `state_dict()` does not say whose moments it holds, so any model's may be in it.
        def match() -> Step:
            if not self._changed_models:
                return self._try(node, target, place, owner) or (lambda: target)
            self._leave_optimizer(place, "a model was loaded only in part")
            return lambda: target

        return self._later(match)

    def _try(self, node: Any, target: Any, place: Place, owner: Stateful | None) -> Step | None:
        with self._attempt() as problems, self._as_whole(_is_optimizer_state(target)):
            step = self._match(node, target, place, owner)
        if problems:
            self._leave(target, place, owner, problems)
            return None
        if not isinstance(node, (Branch, Object)) or is_plain(target, place):
            self._tally.taken.append(place)
        return step

    def _unwanted(self, node: Any, place: Place, is_excused: bool) -> None:
        if self._is_whole:
            super()._unwanted(node, place, is_excused)
        else:
            self._tally.unused.append(f"{place}: {nodes.describe(node)}")

    def _other_base(self, place: Place, text: str) -> None:
        """A frozen parameter has no moments, so an optimizer that lists it is still loaded."""
        if self._is_whole:
            super()._other_base(place, text)
        else:
            self._tally.left.append(f"{place}: {printable(text)}")
            self._lacks_arrays = True

    def _is_lenient_here(self) -> bool:
        return not self._is_whole

    def _stateful(self, node: Any, adapter: Stateful, place: Place) -> Step:
        adapter.casts = True
        if self._is_whole or not (adapter.waits or adapter.trained()):
            return self._object(node, adapter, place)

        # Whether an optimizer fits depends on what becomes of its variables.
        def match() -> Step:
            with self._attempt() as problems:
                step = self._object(node, adapter, place)
                if not problems and (reason := self._wrong_moments(node, adapter)):
                    self._problem(place, reason)
            if not problems:
                self._tally.taken.append(place)
                return step
            self._leave_optimizer(place, problems[0].removeprefix(f"{place}: "))
            return lambda: adapter.value

        return self._later(match)

    def _object(self, node: Any, adapter: Stateful, place: Place) -> Step:
        count = len(self.needed)
        with self._as_whole(not adapter.divisible):
            step = super()._object(node, adapter, place)
        if adapter.per_worker and not (adapter.trained() or self._is_whole):
            self._tally.random += self.needed[count:]
        state = node.state if isinstance(node, Object) else node
        if isinstance(state, Branch) and state.kind == "OrderedDict":
            # With no names, PyTorch's optimizers go by position, which these keys' order gives.
            own = adapter.variables()
            saved = [key for key in state.entries if key in own]
            pairs = zip_exactly(saved, (key for key in own if key in state.entries))
            self._moved.update(id(own[key]) for key, other in pairs if key != other)
        return step

    def _wrong_moments(self, node: Any, optimizer: Stateful) -> str | None:
        trained = optimizer.trained()
        named = self._variables_named(node.trained if isinstance(node, Object) else ())
        wrong = self._unloaded | (self._moved - set(map(id, named)))
        if any(id(variable) in wrong for variable in trained):
            return "it trains a variable that was not loaded, or was saved in another order"
        names = (node.parameters if isinstance(node, Object) else None) or ()
        for name, variable in zip(names, trained):
            if self._variables.get(name, variable) is not variable:
                return "it was saved for other variables"
        return None

    def _conversion(self, node: Tensor, leaf: Leaf, place: Place) -> Any:
        dtypes = [elements.find(name) for name in (node.info.dtype, leaf.dtype) if _is_float(name)]
        if node.info.dtype == leaf.dtype or len(dtypes) < 2 or any(d is None for d in dtypes):
            return super()._conversion(node, leaf, place)
        self._tally.cast.append(place)

        def convert(array: Array) -> Array:
            # The narrow types convert to and from float32, but not all to each other.
            wide = array if array.itemsize >= 4 else array.astype(np.float32)
            with np.errstate(all="ignore"):
                result: Array = wide.astype(dtypes[1])
                overflows = (np.isfinite(wide) & ~np.isfinite(result)).any()
            if overflows:
                wanted = describe(leaf.dtype, leaf.shape)
                log.warning("%s has values too large for %s, now not finite.", place, wanted)
            return result

        return convert

    def _loading(self, stored: Scoped, graph: graphs.Graph, entries: Any) -> Any:
        from surefoot.state.frameworks.tensorflow.loader import Loading

        loading = Loading(stored, graph, lenient=True)
        loading.match(entries)
        if loading.problems:  # A graph does not always say whose moments are whose.
            loading = Loading(stored, graph, lenient=True, optimizers=False)
            loading.match(entries)
        for place, text in loading.problems:
            lines = self._tally.unused if text.startswith("saved, but") else self._tally.left
            lines.append(f"{place}: {text}")
            self._lacks_arrays = True
        for place in loading.optimizers_left:
            self._leave_optimizer(place, "the variables differ")
        self._tally.cast += loading.cast
        loading.problems = []
        return loading

    def _leave(self, target: Any, place: Place, owner: Stateful | None, why: list[str]) -> None:
        if _is_optimizer_state(target):
            self._leave_optimizer(place, why[0].removeprefix(f"{place}: "))
        else:
            self._tally.left += why
        has_arrays = not is_plain(target, place)
        self._lacks_arrays |= has_arrays
        self._changed_models |= has_arrays and len(place.keys) > 1
        if owner and place.keys[-1] in owner.variables():
            self._unloaded.add(id(owner.variables()[place.keys[-1]]))
        else:
            self._unloaded.update(map(id, _variables_in(target, place)))

    def _leave_optimizer(self, place: Place, why: str) -> None:
        self._optimizers_left.append(f"{place}: none of it was loaded ({why})")
        self._tally.left.append(self._optimizers_left[-1])
        self._lacks_arrays = True

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[list[str]]:
        """Gives a list that afterwards holds the problems. With any, the attempt has no effect."""
        lists: list[list[Any]] = [self.problems, self.needed, self.other_counts, self.warnings]
        lists += [self.later, self._leaves, self._waiting, self._tracked]
        lists += vars(self._tally).values()
        lengths, windows = [len(each) for each in lists], len(self.windows)
        problems: list[str] = []
        yield problems
        problems += self.problems[lengths[0] :]
        if problems:
            for each, length in zip_exactly(lists, lengths):
                del each[length:]
            while len(self.windows) > windows:
                self.windows.popitem()

    @contextlib.contextmanager
    def _as_whole(self, is_whole: bool) -> Iterator[None]:
        outer, self._is_whole = self._is_whole, self._is_whole or is_whole
        yield
        self._is_whole = outer


def _is_float(name: str) -> bool:
    return name.startswith(("float", "bfloat"))


def _is_optimizer_state(target: Any) -> bool:
    """Whether it is what PyTorch's `state_dict()` gave, or Optax's nest of tuples."""
    if type(target) is tuple:
        return bool(target) and all(map(_is_optimizer_state, target))
    is_optax = type(target).__module__.startswith("optax")
    return is_optax or (isinstance(target, dict) and "param_groups" in target)


def _variables_in(target: Any, place: Place) -> Iterator[Any]:
    if isinstance(target, PerWorker):
        yield from _variables_in(target.value, place.inside(target))
    elif not scalars.is_scalar(target):
        adapter = adapted(target, place)
        if isinstance(adapter, Leaf):
            yield adapter.value
        elif isinstance(adapter, Stateful):
            yield from adapter.variables().values()
        else:
            for key, item in containers.entries(target, adapter).items():
                yield from _variables_in(item, place.inside(target).child(key))


def _lines(items: list[str]) -> str:
    more = [f"and {len(items) - _MOST_LINES:,} more"] * (len(items) > _MOST_LINES)
    return "".join(f"\n  {item[:300]}" for item in items[:_MOST_LINES] + more)
