"""What a folder's `checkpoint` file says. Nothing else reads or writes that file."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Collection, Iterable

from surefoot.codec import state_file
from surefoot.codec.wire import MalformedError
from surefoot.errors import NotFoundError, PathError
from surefoot.formats import read_errors
from surefoot.formats.base import Listing, Reference
from surefoot.formats.tensorflow.v1 import stem
from surefoot.runtime.wording import quoted
from surefoot.storage import FileInfo, Store, read_bytes, retry

NAME = state_file.NAME


def series(prefix: str) -> str:
    """What the checkpoints of one saver have in common: the prefix without its step."""
    return re.sub(r"-\d+(\.ckpt)?$", "", stem(prefix))


@dataclasses.dataclass(frozen=True)
class State:
    """With no field set, there is no state file."""

    data: bytes | None = None
    paths: tuple[str, ...] = ()  # oldest first, and then the latest once more
    broken: str | None = None  # why a file that was read says nothing
    foreign: str | None = None  # what has the name instead: "folder" or "file of another kind"
    error: PathError | None = None  # why there is no telling what it says

    @property
    def latest(self) -> str | None:
        """The prefix that it names as the latest, without the folder."""
        return state_file.base_name(self.paths[-1]) if self.paths else None

    @property
    def stems(self) -> list[str]:
        """Every checkpoint that it lists, as `v1.stem` spells a prefix."""
        return [stem(state_file.base_name(path)) for path in self.paths]

    @property
    def outage(self) -> PathError | None:
        """The error, if the storage failed, where a holder or a permission would merely refuse."""
        return self.error if self.error and retry.is_passing(retry.origin(self.error)) else None

    @property
    def suits_tensorflow(self) -> bool:
        """Whether plain TensorFlow finds a latest checkpoint named in it."""
        try:
            return bool(self.data and state_file.parse_as_tensorflow(self.data))
        except MalformedError:
            return False

    def names(self, prefix: str) -> bool:
        """Whether that is the latest, or may be. Other programs then depend on the checkpoint."""
        return bool(self.error) or stem(self.latest or "") == stem(prefix)

    def may_have_named(self, prefix: str) -> bool:
        """Also true of a file that is torn, which its own saver is still to write again."""
        return self.names(prefix) or bool(self.broken and not self.foreign)

    def listed(self, prefixes: Iterable[str]) -> list[str]:
        """Those that a new state file may list. A saver deletes what is listed, in its own time."""
        known = set(self.stems)
        return [prefix for prefix in prefixes if not known or stem(prefix) in known]


def read(store: Store, name: str = NAME, listed: FileInfo | None = None) -> State:
    """Reads the file by its name. It never raises: `error` says that the storage could not tell."""
    try:
        with read_errors.explained(store, name):
            if (entry := listed or store.stat(name)).is_folder:
                return State(foreign="folder")
            # It may be replaced before it is read, so there is room for a longer one.
            data = read_bytes(store, name, 0, min(entry.size + (64 << 10), state_file.MAX_SIZE + 1))
    except NotFoundError:
        return State()
    except PathError as error:
        return State(error=error)
    foreign = None if state_file.resembles(data[:4096]) else "file of another kind"
    try:
        if len(data) > state_file.MAX_SIZE:
            raise MalformedError("it is over 16 MiB, so it is some other kind of file")
        parsed = state_file.parse(data)
    except MalformedError as error:
        return State(data, broken=str(error), foreign=foreign)
    return State(data, (*parsed.all, parsed.latest), foreign=foreign)


def of(listing: Listing) -> State:
    """The state file of a listed folder, which is read once."""
    return listing.derived(_read_beside)


def _read_beside(listing: Listing) -> State:
    listed = listing.entries.get(NAME)
    return State() if listing.store.is_remote and not listed else read(listing.store, NAME, listed)


def write(store: Store, prefixes: list[str]) -> None:
    """Names the last of `prefixes` as the latest."""
    with store.replace(NAME, len(data := state_file.render(prefixes))) as sink:
        sink.write(data)


def rewrite(
    store: Store, old: State, prefixes: list[str], *, keep_ours: bool = False
) -> str | None:
    """Like `write`, for someone who is not the folder's writer and has judged the file as `old`.

    Returns the name under which the old file is kept, since it may be a person's work. One that
    Surefoot wrote is kept only with `keep_ours`.
    """
    if old.error:
        raise old.error
    if old.data == (new := state_file.render(prefixes)):
        return None
    backup = None
    is_ours = old.paths[:-1] and old.data == state_file.render(list(old.paths[:-1]))
    if old.data is not None and (keep_ours or not is_ours):
        backup = back_up(store, old.data, "replaced")
    with store.replace(NAME, len(new)) as sink:
        sink.write(new)
        require_unchanged(store, old)
    return backup


def back_up(store: Store, data: bytes, label: str, name: str = NAME) -> str:
    """Keeps the file that was read as `data` under a new name, which it returns."""
    with store.create(backup := f"{name}.{label}-{os.urandom(2).hex()}") as sink:
        sink.write(data)
        offset = len(data)
        while (
            len(data) >= state_file.MAX_SIZE
        ):  # `read` stops there, and the rest must be kept too.
            sink.write(data := read_bytes(store, name, offset, state_file.MAX_SIZE))
            offset += len(data)
    return backup


def require_unchanged(store: Store, old: State, name: str = NAME) -> None:
    """The last thing to do before replacing a file that belongs to another writer."""
    if (now := read(store, name)) != old:
        path = store.locate(name)
        raise now.error or PathError(
            f"A run has saved meanwhile, so {quoted(path)} is left as that run wrote it.",
            path=path,
            remedy="If it needs mending, try again once the run has ended.",
        )


def is_needed(checkpoints: Collection[Reference]) -> bool:
    """A SavedModel's variables are found by their name."""
    return [each.prefix for each in checkpoints] != ["variables"]


def fault(listing: Listing, checkpoints: Collection[Reference], latest: Reference) -> str | None:
    """Why TensorFlow's own `latest_checkpoint` would not give `latest`."""
    state = of(listing)
    if state.error:
        raise state.error
    if state.data is None:
        renamed = f"{NAME}.txt"  # as Notepad does
        hint = f" (an editor may have saved it as {quoted(renamed)})" * listing.lists_file(renamed)
        return f"it is missing{hint}" if is_needed(checkpoints) else None
    try:
        strict = state.broken or state_file.parse_as_tensorflow(state.data)
    except MalformedError as error:
        return str(error)
    if isinstance(strict, str):
        return strict
    if not _leads_to(listing.store, strict.latest, latest):
        if state.names(latest.prefix):
            return f"it names {quoted(strict.latest)}, which is not the checkpoint in this folder"
        return (
            f"it names {quoted(strict.latest)}, but the newest checkpoint that can be used is "
            f"{quoted(latest.prefix)}"
        )
    here = {each.prefix: each for each in checkpoints if each.store is listing.store}
    for path in strict.all:
        reference = here.get(state_file.base_name(path))
        if reference and not _leads_to(listing.store, path, reference):
            return f"it lists {quoted(path)}, which is not the checkpoint in this folder"
    return None


def _leads_to(store: Store, path: str, reference: Reference) -> bool:
    there, prefix = store.follow(path) or (store, None)
    return prefix == reference.prefix and there.identity() == reference.store.identity()
