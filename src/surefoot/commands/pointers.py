"""Judges the `checkpoint` state file as stock TensorFlow would, and writes a new one."""

import os
import posixpath

from surefoot._text import quoted
from surefoot.codec import state_file
from surefoot.codec.wire import MalformedError
from surefoot.commands.inventory import Inventory, Item
from surefoot.errors import PathError
from surefoot.run import names, reading
from surefoot.run.checkpoint import Location
from surefoot.storage import is_bucket, read_bytes, write_bytes


def needs_none(inventory: Inventory) -> bool:
    """A SavedModel's variables are found by their name."""
    return [item.prefix for item in inventory.items] == ["variables"]


def listed(inventory: Inventory, prefixes: list[str]) -> list[str]:
    """Those that a new state file may list. A saver deletes what is listed, in its own time."""
    if not (state := inventory.state):
        return prefixes
    known = {names.stem(state_file.base_name(path)) for path in (state.latest, *state.all)}
    return [prefix for prefix in prefixes if names.stem(prefix) in known]


def fault(inventory: Inventory, latest: Item) -> str | None:
    """Why TensorFlow's `latest_checkpoint` would not give `latest`."""
    if (data := _read(inventory)) is None:
        renamed = f"{state_file.NAME}.txt"  # as Notepad does
        hint = f" (an editor may have saved it as {quoted(renamed)})"
        missing = "it is missing" + hint * inventory.folder.has_file(renamed)
        return None if needs_none(inventory) else missing
    try:
        inventory.folder.read_state_file()
        state = state_file.parse_as_tensorflow(data)
    except MalformedError as error:
        return str(error)
    if not _leads_to(inventory, state.latest, latest.location):
        if names.stem(state_file.base_name(state.latest)) == names.stem(latest.prefix):
            return f"it names {quoted(state.latest)}, which is not the checkpoint in this folder"
        return (
            f"it names {quoted(state.latest)}, but the newest checkpoint that can be used is "
            f"{quoted(latest.prefix)}"
        )
    here = {item.prefix: item.location for item in inventory.own_items}
    for path in state.all:
        location = here.get(state_file.base_name(path))
        if location and not _leads_to(inventory, path, location):
            return f"it lists {quoted(path)}, which is not the checkpoint in this folder"
    return None


def _leads_to(inventory: Inventory, path: str, location: Location) -> bool:
    store, wanted = inventory.store, location.store.locate(location.prefix)
    if is_bucket(store):
        return path in (wanted, location.prefix) or store.locate(posixpath.normpath(path)) == wanted
    folder, base = os.path.split(os.path.join(store.locate(), path))
    if base != location.prefix or "\0" in folder:
        return False
    if folder[:2] in ("//", "\\\\"):  # A file's contents never send Surefoot to another host.
        return os.path.normcase(os.path.normpath(folder)) == os.path.normcase(store.locate())
    ours = os.path.realpath(location.store.locate())
    return os.path.normcase(os.path.realpath(folder)) == os.path.normcase(ours)


def _read(inventory: Inventory) -> bytes | None:
    if not inventory.folder.has_file(state_file.NAME):
        return None
    size = min(inventory.folder.entries[state_file.NAME].size, state_file.MAX_SIZE + 1)
    with reading.explained(inventory.store, state_file.NAME):
        return read_bytes(inventory.store, state_file.NAME, 0, size)


def write(inventory: Inventory, prefixes: list[str], *, always_keep: bool = False) -> str | None:
    """Returns the name under which the old file is kept: it may be a person's work."""
    old, new, state = _read(inventory), state_file.render(prefixes), inventory.state
    if old == new:
        return None
    backup = None
    is_our_own = state and state.all and old == state_file.render(list(state.all))
    if old is not None and (always_keep or not is_our_own):
        backup = f"{state_file.NAME}.replaced-{os.urandom(2).hex()}"
        write_bytes(inventory.store, backup, old)
    with inventory.store.replace(state_file.NAME, len(new)) as sink:
        sink.write(new)
        if Inventory(inventory.store).state != state:
            where = inventory.store.locate(state_file.NAME)
            raise PathError(
                f"A run has saved meanwhile, so {quoted(where)} is left as that run wrote it.",
                path=where,
                remedy="If it needs mending, try again once the run has ended.",
            )
    return backup
