"""Finds the arguments that would mend a mismatch. Each guess is tried before it is suggested."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterator
from typing import Any

from surefoot.errors import SurefootError
from surefoot.state import containers, frameworks, graphs, nodes, renames, scalars
from surefoot.state.adapters import Leaf, Stateful
from surefoot.state.load_plan import Fitting
from surefoot.state.nodes import Branch, Tensor
from surefoot.state.options import Options
from surefoot.state.partial_load import LenientPlan
from surefoot.state.places import Place, Refusal

# These bound the time that an error takes to raise.
_MOST_RULES = 4
_MOST_VOTERS = 40
_MOST_TRIALS = 40

Shapes = dict[str, "tuple[int, ...] | None"]


def remedy(fitting: Fitting, given: Options) -> str:
    try:
        guesses = list(_guesses(fitting))
    except (SurefootError, Refusal):  # A part of the target that was never reached is unusable.
        guesses = []
    instead = " instead" if given.rename else ""
    for rules in guesses:
        if _try(fitting, Options(True, rules)) is not None:
            return f"The names differ: pass rename={rules!r}{instead}."
    taken = _try(fitting, Options(False, given.rename)) if given.strict else None
    for rules in guesses:
        if (_try(fitting, Options(False, rules)) or 0) > (taken or 0):
            return f"To load what fits, pass strict=False and rename={rules!r}{instead}."
    usual = (
        "Build the state as it was when it was saved, or load with no target to see what the "
        "checkpoint holds."
    )
    return usual if taken is None else f"{usual} To load only what fits, pass strict=False."


def _try(fitting: Fitting, options: Options) -> int | None:
    """How many arrays a lenient load would take, or None if the load would fail."""
    try:
        plan = fitting.plan(options)
    except SurefootError:
        return None
    if plan.problems:
        return None
    return plan.arrays_taken if isinstance(plan, LenientPlan) else 0


def _guesses(fitting: Fitting) -> Iterator[dict[str, str]]:
    """The shorter way to write a guess comes first."""
    saved: Shapes = {
        entry.name.partition(graphs.ATTRIBUTES)[0]: entry.node.info.shape
        for entry in renames.entries(fitting.root)
        if isinstance(entry.node, Tensor)
    }
    if graphs.KEY in fitting.stored.tensors:
        for name, info in fitting.stored.tensors.items():
            saved[name.partition(graphs.ATTRIBUTES)[0]] = info.shape
    rules = _prefixes(saved, dict(_shapes(fitting, fitting.target, Place())))
    moves = _moves(fitting, rules)
    if rules:
        yield dict(_short(*rule) for rule in rules.items()) | moves
    if rules or moves:
        yield rules | moves


def _shapes(fitting: Fitting, target: Any, place: Place) -> Iterator[tuple[str, Any]]:
    """The target's weights, by name."""
    if scalars.is_scalar(target):
        return
    adapter = fitting.adapters.get(id(target)) or frameworks.adapt(target)
    if isinstance(adapter, Leaf):
        yield place.path, adapter.shape
        return
    if isinstance(adapter, Stateful):
        items = adapter.variables() if adapter.divisible else {}
    else:
        items = containers.entries(target, adapter)
    for key, item in items.items():
        if hasattr(item, "materialize"):  # A lazy parameter has no shape yet.
            continue
        yield from _shapes(fitting, item, place.inside(target).child(key))


def _prefixes(saved: Shapes, wanted: Shapes) -> dict[str, str]:
    """Names that end alike vote for the change of prefix that would make them one."""
    missing = [name for name in wanted if name not in saved]
    spare = collections.defaultdict(list)
    for name in saved:
        if name not in wanted:
            spare[_parts(name)[-1], saved[name]].append(name)
    rules: dict[str, str] = {}
    while missing and len(rules) < _MOST_RULES:
        votes = collections.Counter(
            _difference(old, new)
            for new in missing[:: -(-len(missing) // _MOST_VOTERS)]
            for old in spare[_parts(new)[-1], wanted[new]][:2000]
            if not any(old.startswith(prefix) for prefix in rules)
        )
        # A rule keeps more of the names than its rivals, or it would be a matter of chance.
        ranked = sorted(votes, key=lambda rule: (-votes[rule], len("".join(rule))))[:2]
        if len({(votes[rule], len("".join(rule))) for rule in ranked}) < max(1, len(ranked)):
            break
        old, new = ranked[0]
        rules[old] = new
        mended = {new + name[len(old) :] for name in saved if name.startswith(old)}
        missing = [name for name in missing if name not in mended]
    return rules


def _parts(name: str) -> list[str]:
    return re.split(r"(?<=[./])", name)


def _difference(old: str, new: str) -> tuple[str, str]:
    first, second = _parts(old), _parts(new)
    while first and second and first[-1] == second[-1]:
        del first[-1], second[-1]
    return "".join(first), "".join(second)


def _short(old: str, new: str) -> tuple[str, str]:
    while (shared := old[: old.find("/") + 1]) and new.startswith(shared):
        old, new = old.removeprefix(shared), new.removeprefix(shared)
    return (old[:-1], new[:-1]) if old.endswith("/") and new.endswith("/") else (old, new)


def _moves(fitting: Fitting, rules: dict[str, str]) -> dict[str, str]:
    """For each top-level entry that is still missing, the one unused entry that would fit it."""
    saved, target = fitting.top_level(), fitting.target
    if not isinstance(target, dict):
        return {}
    unused = {}
    renamed = {
        key: new + str(key)[len(old) :]
        for key in saved
        for old, new in rules.items()
        if str(key).startswith(old)
    }
    present = {*saved, *renamed.values()}
    for key, node in saved.items():
        if key in target or key in renamed:
            continue
        if not any(old.startswith(f"{key}/") for old in rules):
            unused[str(key)] = node
            if isinstance(node, Branch) and node.kind == "list" and len(node.entries) == 1:
                unused[f"{key}/0"] = node.entries[0]  # Lightning keeps its optimizers in a list.
    moves = {}
    trials = itertools.count()
    for key, item in itertools.islice(target.items(), _MOST_TRIALS):
        if key in present or any(new.startswith(f"{key}/") for new in rules.values()):
            continue
        # Any number fits any other, so without arrays to compare the names must agree.
        alike = [name for name in unused if str(key) in name or name in str(key)]
        others = [] if scalars.is_scalar(item) else [n for n in unused if _has_arrays(unused[n])]
        for names in (alike, others):
            tried = (name for name in names if next(trials) < _MOST_TRIALS)
            if found := [name for name in tried if fitting.fits(unused[name], item)]:
                break
        if len(found) == 1:
            moves[found[0]] = str(key)
            del unused[found[0]]
    return moves


def _has_arrays(node: Any) -> bool:
    return any(nodes.descendants(node))
