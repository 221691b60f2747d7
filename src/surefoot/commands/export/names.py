"""The names that exported tensors get."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence

from surefoot.errors import SurefootError
from surefoot.runtime.wording import printable, quoted, some

Names = dict[str, str]  # the key in the checkpoint, by the name to write

# torch.compile, FSDP and activation checkpointing wrap any layer, and DDP only the whole model.
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def unwrapped(name: str) -> str:
    """As the bare module's `state_dict` has it."""
    *path, last = re.split(r"[./]", name)
    path = [part for part in path if part not in _WRAPPERS]
    while path[:1] == ["module"]:
        del path[0]
    return ".".join([*path, last])


def shared_attribute(names: Collection[str]) -> str | None:
    """The first part of every name, with its dot, if they all have the same."""
    firsts = {name[: name.find(".") + 1] for name in names}
    return firsts.pop() or None if len(firsts) == 1 else None


def changed(names: Mapping[str, str], change: Callable[[str], str], path: str) -> Names:
    """Raises where a tensor would be lost."""
    result: Names = {}
    for name, key in names.items():
        new = change(name)
        if new in result:
            problem = f"{quoted(result[new])} and {quoted(key)} would both be named {quoted(new)}"
        elif new in ("", "__metadata__"):
            problem = f"{quoted(key)} would be named {quoted(new)}, which no tensor can be"
        else:
            result[new] = key
            continue
        remedy = "Change --rename, or take only one part with --only."
        raise SurefootError(f"In {quoted(path)}, {problem}.", path=path, remedy=remedy)
    return result


def renamed(names: Names, renames: Sequence[tuple[str, str]], path: str) -> Names:
    for old, new in renames:
        names = changed(names, _replacement(names, old, printable(new), path), path)
    return names


def _replacement(names: Names, old: str, new: str, path: str) -> Callable[[str], str]:
    """Once in a name, so that `model.=` leaves the second part of `model.model.norm.weight`."""
    # Only whole words and numbers match: `net.` is not in `resnet.`, nor `h.1` in `h.10`.
    before, after = r"(?<![^\W_])" * old[:1].isalnum(), r"(?![^\W_])" * old[-1:].isalnum()
    for start in ("^", before):
        pattern = re.compile(start + re.escape(old) + after)
        if any(map(pattern.search, names)):
            return lambda name: pattern.sub(lambda _: new, name, count=1)
    raise SurefootError(
        f"No name in {quoted(path)} has {quoted(old)} to rename.",
        path=path,
        remedy=f"By then the names are {some(list(names))}.",
    )
