"""Loads a checkpoint in three passes, so that the first two can fail and change nothing."""

import functools
from typing import Any

from surefoot._text import quoted
from surefoot.errors import MismatchError
from surefoot.formats.dtypes import Array
from surefoot.formats.tensors import Stored
from surefoot.state import flat, graphs, nodes
from surefoot.state.matching import Plan
from surefoot.state.places import Place


def restore(stored: Stored, into: Any = None) -> Any:
    """Matches, reads, then assigns. Returns the tree, which is `into` itself if that is mutable."""
    if into is None:
        root = flat.by_name(stored) if stored.tree is None else nodes.parse(stored)
        arrays = _read(stored, [n for n in nodes.descendants(root) if isinstance(n, nodes.Tensor)])
        return nodes.build(
            root, lambda n: arrays[n.name].tobytes() if n.origin == "bytes" else arrays[n.name]
        )

    graph = functools.cache(lambda: graphs.read(stored))
    if stored.tree is None:
        root = flat.shaped_like(into, stored, graph, Place())
    else:
        root = nodes.parse(stored)
    plan = Plan(root, into, stored, graph)
    if plan.problems:
        raise MismatchError(
            f"Cannot load {quoted(stored.path)}: it does not fit the target.\n"
            + "".join(f"  {problem}\n" for problem in plan.problems)
            + "Nothing was changed. Build the state as it was when it was saved, "
            "or load with no target to see what the checkpoint holds."
        )
    return plan.assign(_read(stored, plan.needed))


def _read(stored: Stored, needed: list[nodes.Tensor]) -> dict[str, Array]:
    by_name = {node.name: node for node in needed}
    arrays = stored.read(list(by_name))
    try:
        return {name: node.decode(arrays[name]) for name, node in by_name.items()}
    except ValueError as error:
        raise nodes.malformed(stored, error) from error
