"""Which of a checkpoint's tensors are exported: a subtree, or the model."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from surefoot.codec.tensors import Stored
from surefoot.commands.contents import WEIGHTS, TypeName, frozen_in, plain_values, tensor_keys
from surefoot.errors import NotFoundError, SurefootError
from surefoot.runtime.wording import counted, natural, printable, quoted, some
from surefoot.state import graphs


def require_whole(stored: Stored, subtree: str | None) -> None:
    """Raises if a `Trainable` left out any tensor there."""
    root = (subtree or "").strip("/")
    starts = (f"{root}/", f"{root}.") if root else ""
    if lacking := [name for name in frozen_in(stored) if f"{name}/".startswith(starts)]:
        raise SurefootError(
            f"Cannot export {quoted(stored.path)}: it was saved without "
            f"{counted(len(lacking), 'frozen tensor')}: {some(lacking)}.",
            path=stored.path,
            remedy="Load it into the model that has that base, with surefoot.load, and save that "
            "model whole.",
        )


def model_in(stored: Stored) -> tuple[str, dict[str, str]]:
    """The subtree that is the model, and its `keys_under`. Raises unless there is just one."""
    keys = keys_under(stored, None)
    if root := _named_model(keys):
        return root, keys_under(stored, root)
    branches = _branches(keys, "")
    top = {key: name for key, name in keys.items() if key.partition("/")[0] not in branches}
    has_named = any(branch in WEIGHTS for branch in branches)
    # Names with dots are a `state_dict`'s, which some trainers save with the rest beside it.
    if not branches or (not has_named and any("." in key for key in top)):
        return "", top
    if len(branches) == 1 and not top and not _branches(keys, f"{branches[0]}/"):
        return branches[0], keys_under(stored, branches[0])
    choices = [_named_model(keys, f"{branch}/") or branch for branch in branches]
    raise SurefootError(
        f"Cannot tell which part of {quoted(stored.path)} is the model.",
        path=stored.path,
        remedy=f"Pass --only with one of {some(choices, 20)}, or with '/' for all of it.",
    )


def _named_model(keys: Collection[str], start: str = "") -> str | None:
    """The one branch that has a model's name. It may be wrapped, as `app/model` is."""
    branches = _branches(keys, start)
    named = [branch for branch in branches if branch in WEIGHTS]
    if len(named) != 1:
        return _named_model(keys, f"{start}{branches[0]}/") if len(branches) == 1 else None
    root = start + named[0]
    inner = {key[len(root) + 1 :].partition("/")[0] for key in keys if key.startswith(f"{root}/")}
    is_wrapper = len(inner) == 1 and inner <= set(WEIGHTS)
    return (is_wrapper and _named_model(keys, f"{root}/")) or root


def _branches(keys: Collection[str], start: str) -> list[str]:
    paths = (key[len(start) :].partition("/") for key in keys if key.startswith(start))
    found = {first for first, slash, _ in paths if slash}
    # An entry of a `state_dict` may be a tree of its own, as a quantized weight or extra state is.
    return sorted((each for each in found - {"_extra_state"} if "." not in each), key=natural)


def other_parts(stored: Stored, keys: dict[str, str], root: str) -> list[str]:
    """The subtrees and tensors beside `root`, or beside a branch that leads to it."""
    taken, path, found = set(keys.values()), root.split("/"), set()
    for key, name in tensor_keys(stored).items():
        if name not in taken:
            parts = key.split("/")
            depth = next((n for n, (a, b) in enumerate(zip(parts, path)) if a != b), len(path))
            found.add("/".join(parts[: depth + 1]))
    return sorted(found, key=natural)


def left_out(stored: Stored, keys: dict[str, str], subtree: str | None) -> Iterator[str]:
    if outside := sorted(stored.tensors.keys() - keys.values(), key=natural):
        yield f"Left out {counted(len(outside), 'other tensor')}: {some(outside)}."
    values = sorted(plain_values(stored).items(), key=lambda pair: pair[0].count("/"))
    if plain := [name for name, value in values if not isinstance(value, TypeName)]:
        yield f"Left out {counted(len(plain), 'plain value')}: {some(plain)}."
    if types := [value[1:-1] for _, value in values if isinstance(value, TypeName)]:
        classes = some(list(dict.fromkeys(types)))
        yield f"Left out {counted(len(types), 'object')}, but for any tensors inside: {classes}."
    tops = {key.partition("/")[0] for key in keys if "/" in key}
    if not subtree and (top := next((top for top in WEIGHTS if top in tops), None)):
        yield f"For a file that `load_state_dict` takes, pass --only {top}."


def keys_under(stored: Stored, subtree: str | None) -> dict[str, str]:
    """The name of the tensor to export under each key. Any format can hold the keys."""
    everything = tensor_keys(stored)
    root = (subtree or "").strip("/")
    chosen = _below(stored, everything, root) if root else list(everything.items())
    if root and not chosen:
        tops = sorted({key.partition("/")[0] for key in everything})
        raise NotFoundError(
            f"{quoted(stored.path)} has no tensors under {quoted(root)}.",
            path=stored.path,
            remedy=f"It has {some(tops, 10) or 'none'}.",
        )
    found: dict[str, str] = {}
    for key, name in chosen:
        key = printable(key)
        while key in found or key == "__metadata__":  # Safetensors reserves it.
            key += "~"
        found[key] = name
    return found


def _below(stored: Stored, everything: dict[str, str], root: str) -> list[tuple[str, str]]:
    """Pairs of a key and a name."""
    if in_graph := _below_in_graph(stored, root):
        everything = {name: name for name in everything.values() if graphs.ATTRIBUTES not in name}
    found = [(key, name) for name, key in in_graph.items()]
    # A module's own keys are joined by dots: `model/encoder` has `model/encoder.fc.weight`.
    for start in (f"{root}/", f"{root}."):
        if inside := [(k[len(start) :], n) for k, n in everything.items() if k.startswith(start)]:
            return found + inside
    return found or [(root.rpartition("/")[2], n) for key, n in everything.items() if key == root]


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
