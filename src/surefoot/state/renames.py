"""Gives a checkpoint's entries other names before they are matched. A name is a path joined by /.

Only the tree changes. A tensor is still read under the name that it was stored with, and so the
names that an optimizer recorded for its variables still find them.

The empty prefix adds to the keys of dicts of weights, or to every name if its replacement has a
`/`. A PyTorch optimizer moves as one, and the names inside it do not change.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from surefoot.errors import MismatchError
from surefoot.runtime.wording import quoted
from surefoot.state import containers, graphs, nodes
from surefoot.state.nodes import Branch, Object, Tensor
from surefoot.state.options import Rename
from surefoot.state.places import MAX_DEPTH, Place

Keys = tuple[Any, ...]


class Entry(NamedTuple):
    """What is renamed as one. `parents` are the nodes that hold it, from the root down."""

    keys: Keys
    node: Any
    parents: tuple[Any, ...]

    @property
    def name(self) -> str:
        return Place(self.keys).path


def entries(node: Any, keys: Keys = (), parents: tuple[Any, ...] = ()) -> Iterator[Entry]:
    branch = opened(node)
    if branch is None:
        yield Entry(keys, node, parents)
        return
    for key, child in branch.entries.items():
        yield from entries(child, (*keys, key), (*parents, node))


def opened(node: Any) -> Branch | None:
    """The branch whose keys may be renamed. Those of an optimizer or a scheduler are its own."""
    if isinstance(node, Object) and node.type in (None, "torch.Module", "keras.Layer"):
        node = node.state
    if not isinstance(node, Branch) or not node.entries or node.stand_in:
        return None
    if "param_groups" in node.entries:
        return None
    nests = any(isinstance(child, (Tensor, Branch, Object)) for child in node.entries.values())
    return node if nests or node.kind not in containers.SEQUENCES else None


class Renaming:
    """A prefix that starts some whole name is used only there. Any other is tried after each `/`.

    So `{"module.": ""}` reaches a model under any key, while `{"model": "net"}` renames that key,
    and leaves the `model.layers.0` inside it alone.
    """

    def __init__(self, rename: Rename, names: Iterable[str], path: str) -> None:
        self._path = path
        self._function = None if isinstance(rename, Mapping) else rename
        rules = dict(rename) if isinstance(rename, Mapping) else {}
        # A bare prefix to add is meant for weights, and not for the entry that holds them.
        self._added = rules.pop("") if "/" not in rules.get("", "/") else ""
        names = [name + "/" for name in names]
        self._outer: list[tuple[str, str]] = []
        self._inner: list[tuple[str, str]] = []
        for old in sorted(rules, key=len, reverse=True):
            is_outer = any(name.startswith(old) for name in names)
            (self._outer if is_outer else self._inner).append((old, rules[old]))

    def name(self, name: str, plain: str = "", is_weight: bool = False) -> str:
        """`plain` is the end of the name that lies inside a container with no tensors."""
        if self._function:
            new = self._function(name)
            if not isinstance(new, str):
                raise TypeError(f"rename must return a name, but gave {new!r} for {name!r}.")
            return new
        done, rest = "", name + "/"
        for old, new in self._outer:
            if rest.startswith(old):
                done, rest = new, rest[len(old) :]
                break
        starts = [0, *(n + 1 for n, character in enumerate(rest) if character == "/")]
        for start in (start for start in starts if start < len(rest) - len(plain) - 1):
            if rule := next((r for r in self._inner if rest.startswith(r[0], start)), None):
                rest = rest[:start] + rule[1] + rest[start + len(rule[0]) :]
                break
        else:
            # The prefix to add is the shortest, so any other that reaches the last key wins.
            if self._added and is_weight and len(rest) > len(name.rpartition("/")[2]):
                folder, slash, key = (done + rest)[:-1].rpartition("/")
                done, rest = folder + slash + self._added, key
        if done + rest == name + "/":
            return name
        return "/".join(filter(None, (done + rest).split("/")))

    def flat(self, names: Iterable[str]) -> dict[str, str]:
        """The stored name for each new one, in a checkpoint that has no tree."""
        renamed: dict[str, str] = {}
        for name in names:
            new = name if name == graphs.KEY else self.name(name, is_weight="/" not in name)
            if renamed.setdefault(new, name) != name:
                raise self._collision(renamed[new], name, new)
        return renamed

    def tree(self, root: Any) -> Any:
        top = _Folder(root, "")
        has_tensors: dict[int, bool] = {}
        holds_weights: dict[int, bool] = {}
        for entry in entries(root):
            for parent in entry.parents:
                if id(parent) not in has_tensors:
                    has_tensors[id(parent)] = any(nodes.descendants(parent))
                    holds_weights[id(parent)] = _holds_weights(parent)
            depth = sum(has_tensors[id(parent)] for parent in entry.parents)
            is_weight = bool(entry.parents) and holds_weights[id(entry.parents[-1])]
            name = self.name(entry.name, Place(entry.keys[depth:]).path, is_weight)
            keys = entry.keys if name == entry.name else _split(name, entry)
            if len(keys) > MAX_DEPTH:
                raise ValueError(f"rename nests {entry.name!r} more than {MAX_DEPTH} deep.")
            self._insert(top, keys, entry)
        return top.node()

    def graph(self, graph: graphs.Graph) -> graphs.Graph:
        """Moves the edges of TensorFlow's object graph. Every node keeps its number."""
        result = [node._replace(children=dict(node.children)) for node in graph]
        paths = dict(graphs.below(graph, 0))
        names = {n: self.name("/".join(path)) if path else "" for n, path in paths.items()}
        moves = []
        for number, path in paths.items():
            for key, child in graph[number].children.items():
                old = "/".join((*path, key))
                new = self.name(old)
                stays = new == "/".join(filter(None, (names[number], key)))
                if not stays:
                    del result[number].children[key]
                # An object that takes the root's name lends its children to the root.
                if not stays or (path and not names[number]):
                    moves.append((old, new, child))
        for old, new, child in moves:
            *folders, key = new.split("/")
            children = result[0].children
            for folder in folders:
                if children.setdefault(folder, len(result)) == len(result):
                    result.append(graphs.Node({}, {}, {}, []))
                children = result[children[folder]].children
            if key and children.setdefault(key, child) != child:
                raise self._collision("/".join(paths.get(children[key], (new,))), old, new)
        return result

    def _insert(self, folder: _Folder, keys: Keys, entry: Entry) -> None:
        for depth, key in enumerate(keys):
            if folder.entry:
                raise self._collision(folder.first, entry.name, Place(keys[:depth]).path)
            if key not in folder.children:
                folder.children[key] = _Folder(_model_for(keys, depth + 1, entry), entry.name)
            parent, folder = folder, folder.children[key]
        if folder.entry or folder.children:
            raise self._collision(folder.first, entry.name, Place(keys).path)
        folder.entry, folder.first = entry, entry.name
        if keys and entry.keys:
            parent.carry_metadata(entry, keys[-1])

    def _collision(self, first: str, second: str, name: str) -> MismatchError:
        return MismatchError(
            f"Cannot load {quoted(self._path)}: rename puts both {quoted(first)} and "
            f"{quoted(second)} at {quoted(name)}. Nothing was changed.",
            path=self._path,
            remedy="Give one of them another name.",
        )


class _Folder:
    """A node of the new tree. It is an `entry`, or else takes the form of the old node `model`."""

    def __init__(self, model: Any, first: str) -> None:
        self.model, self.first = model, first
        self.entry: Entry | None = None
        self.children: dict[Any, _Folder] = {}
        self._metadata: dict[Any, Any] = {}

    def carry_metadata(self, entry: Entry, key: Any) -> None:
        """PyTorch keeps each submodule's version under its name, so that follows the weights."""
        metadata = getattr(opened(entry.parents[-1]), "metadata", None)
        if isinstance(metadata, Branch):
            old, new = str(entry.keys[-1]), str(key)
            while old and new:
                old, new = old.rpartition(".")[0], new.rpartition(".")[0]
                if old in metadata.entries:
                    self._metadata.setdefault(new, metadata.entries[old])

    def node(self) -> Any:
        if self.entry:
            return self.entry.node
        children = {key: child.node() for key, child in self.children.items()}
        old = opened(self.model)
        if old and old.kind not in containers.MAPPINGS and children.keys() == old.entries.keys():
            branch = dataclasses.replace(old, entries={key: children[key] for key in old.entries})
        elif old and old.kind in containers.MAPPINGS:
            branch = dataclasses.replace(old, entries=children)
            if old.metadata is not None and children.keys() != old.entries.keys():
                branch.metadata = Branch("dict", self._metadata)
        else:
            branch = _list_or_dict(children)
        if isinstance(self.model, Object):
            return dataclasses.replace(self.model, state=branch)
        return branch


def _list_or_dict(children: dict[Any, Any]) -> Branch:
    by_text = {str(key): child for key, child in children.items()}
    if by_text.keys() != {str(n) for n in range(len(children))}:
        return Branch("dict", children)
    items = {n: by_text[str(n)] for n in range(len(children))}
    return Branch("list", items, containers.maker({"kind": "list"}, []))


def _holds_weights(node: Any) -> bool:
    branch = opened(node)
    if branch is None or branch.kind not in containers.MAPPINGS:
        return False
    items = branch.entries.items()
    return branch.metadata is not None or all(
        isinstance(key, str) and isinstance(child, Tensor) for key, child in items
    )


def _model_for(keys: Keys, depth: int, entry: Entry) -> Any:
    """The old node that `keys[:depth]` stands for: at the same path, or as far from the entry."""
    if depth < len(entry.keys) and keys[:depth] == entry.keys[:depth]:
        return entry.parents[depth]
    old_depth = len(entry.keys) - (len(keys) - depth)
    is_root = old_depth == 0 and not _holds_weights(entry.parents[0] if entry.parents else None)
    return entry.parents[old_depth] if 0 <= old_depth < len(entry.keys) and not is_root else None


def _split(name: str, entry: Entry) -> Keys:
    """The keys for a new name. Those that it shares with the old keep their types and slashes."""
    old, parts = list(entry.keys), name.split("/") if name else []
    head: list[Any] = []
    tail: list[Any] = []
    while old and parts[-len(own := Place((old[-1],)).path.split("/")) :] == own:
        tail.insert(0, old.pop())
        del parts[-len(own) :]
    while old and parts[: len(own := Place((old[0],)).path.split("/"))] == own:
        head.append(old.pop(0))
        del parts[: len(own)]
    # Keras has whole paths as keys.
    has_slashes = not tail and old and "/" in str(old[-1])
    if has_slashes and len(parts) > len(old):
        parts[len(old) - 1 :] = ["/".join(parts[len(old) - 1 :])]
    return (*head, *parts, *tail)
