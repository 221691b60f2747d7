"""The names that tensors go by outside their checkpoint."""

from collections.abc import Collection

from surefoot._text import printable, quoted
from surefoot.codec.tensors import Stored
from surefoot.errors import NotFoundError
from surefoot.state import graphs

_VALUE = graphs.ATTRIBUTES + graphs.VALUE


def short_names(names: Collection[str]) -> dict[str, str]:
    """Without the ending that TensorFlow gives every variable, unless that name is taken."""
    taken = set(names)
    return {n: n if (short := n.removesuffix(_VALUE)) in taken else short for n in names}


def keys(stored: Stored, subtree: str | None) -> dict[str, str]:
    """The key that each tensor is exported under, by its name. Any format can hold them."""
    everything = short_names([name for name in stored.tensors if name != graphs.KEY])
    root = (subtree or "").strip("/")
    chosen = _below(stored, everything, root) if root else everything
    if root and not chosen:
        tops = sorted({name.partition("/")[0] for name in everything})
        raise NotFoundError(
            f"{quoted(stored.path)} has no tensors under {quoted(root)}. It has "
            f"{', '.join(map(quoted, tops[:10])) or 'none'}{' and more' * (len(tops) > 10)}."
        )
    found, taken = {}, {"__metadata__"}  # Safetensors reserves it.
    for name, key in chosen.items():
        found[name] = printable(key)
        while found[name] in taken:
            found[name] += "~"
        taken.add(found[name])
    return found


def _below(stored: Stored, everything: dict[str, str], root: str) -> dict[str, str]:
    if found := _below_in_graph(stored, root):
        everything = {name: name for name in everything if graphs.ATTRIBUTES not in name}
    # A module's own keys are joined by dots: `model/encoder` has `model/encoder.fc.weight`.
    for start in (f"{root}/", f"{root}."):
        if inside := {n: k[len(start) :] for n, k in everything.items() if k.startswith(start)}:
            return found | inside
    return found or {n: root.rpartition("/")[2] for n, key in everything.items() if key == root}


def _below_in_graph(stored: Stored, root: str) -> dict[str, str]:
    """TensorFlow names a variable by its shortest path, which may lead through the optimizer,
    and names the optimizer's moments after the model. Only the graph says whose each is."""
    if graphs.KEY not in stored.tensors:
        return {}
    graph, start, parts = graphs.read(stored), 0, root.split("/")
    for part in parts:
        if (start := graph[start].children.get(part, -1)) < 0:
            return {}
    found: dict[str, str] = {}
    own_first = graphs.below(graph, start, lambda name, _: name != "optimizer")
    for number, path in (*own_first, *graphs.below(graph, start)):
        for ending, name in graph[number].tensors.items():
            key = "/".join(path if ending == graphs.VALUE else (*path, ending))
            found.setdefault(name, key or parts[-1])
        for slot in graph[number].slots:
            for name in graph[slot.node].tensors.values():
                variable = name.partition("/.OPTIMIZER_SLOT/")[0]
                found.setdefault(name, "/".join((*path, slot.name, variable)))
    return found
