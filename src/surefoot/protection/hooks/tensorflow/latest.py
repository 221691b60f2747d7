"""How TensorFlow finds "the latest" checkpoint, and prunes the others.

The catalog and the formats import NumPy, so they are imported only once TensorFlow has been.
"""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import functools
import os
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from surefoot.errors import DamagedError, NotFoundError, SurefootError
from surefoot.protection import calls, destinations, disposal, outage, patch
from surefoot.protection.hooks import flags
from surefoot.protection.hooks.tensorflow import gfile
from surefoot.protection.session import session
from surefoot.protection.stage import recovery, transaction
from surefoot.runtime import waits
from surefoot.runtime.wording import quoted
from surefoot.storage import find, retry

if TYPE_CHECKING:
    from surefoot.formats.base import Format, Listing, Reference
    from surefoot.formats.tensorflow.state import State

_MODULE = "tensorflow.python.checkpoint.checkpoint_management"
_USUAL, _OTHER = transaction.STATE_FILES


@patch.on_import(_MODULE, protects="the `checkpoint` state file and CheckpointManager")
def _management(module: ModuleType) -> None:
    patch.intercept(module, "_GetCheckpointFilename", _state_path)
    patch.intercept(module, "get_checkpoint_state", _read_state, "checkpoint_dir")
    patch.intercept(module, "update_checkpoint_state_internal", _write_state, "save_dir")
    patch.replace(module, "_delete_file_if_exists", _prune)
    patch.map_argument(module.CheckpointManager, "__init__", "directory", flags.run_folder)


def _state_path(call: patch.Call) -> Any:
    path = call()
    text = destinations.local_text(path)
    if not text or not session.disk.is_folder(destinations.absolute(text)):
        return path
    return text + _OTHER.removeprefix(_USUAL)


def _write_state(call: patch.Call) -> Any:
    return outage.outlast(call["save_dir"], lambda: _write_state_once(call), writing=True)


def _write_state_once(call: patch.Call) -> Any:
    folder = destinations.respelt(call["save_dir"])
    name = call["latest_filename"] or _USUAL
    usual = destinations.local_text(os.path.join(os.fsdecode(folder), name))
    if usual and session.disk.is_folder(destinations.absolute(usual)):
        other = name + _OTHER.removeprefix(_USUAL)
        session.report.warn(
            f"{quoted(usual)} is a folder, where TensorFlow's state file belongs. It is left alone "
            f"and the state goes in {quoted(other)}. Unprotected tools will not find the latest "
            f"checkpoint unless they are given latest_filename={quoted(other)}."
        )
        session.report.averted(f"Saved beside the folder {quoted(usual)}.")
    if folder is call["save_dir"]:
        return call()
    listed = call["all_model_checkpoint_paths"]
    return call(
        save_dir=folder,
        model_checkpoint_path=destinations.respelt(call["model_checkpoint_path"]),
        all_model_checkpoint_paths=listed and [*map(destinations.respelt, listed)],
    )


def _prune(original: Any, filespec: Any) -> None:
    """Only the shard numbers are a pattern. TensorFlow would take `run[1]` to mean `run1`."""
    text = destinations.local_text(filespec)
    if not text or not re.search(r"[\[*?]", text.replace("?????", "")):
        original(filespec)
        return
    folder, name = os.path.split(text)
    pattern = "?????".join(re.sub(r"[\[*?]", r"[\g<0>]", part) for part in name.split("?????"))
    for path in gfile.matching(folder, lambda each: fnmatch.fnmatchcase(each, pattern)):
        with contextlib.suppress(gfile.errors().NotFoundError):
            sys.modules[_MODULE].file_io.delete_file(path)


def _read_state(call: patch.Call) -> Any:
    given = destinations.respelt(call["checkpoint_dir"])
    if not (text := destinations.local_text(given)):
        return call()
    with recovery.as_path_error(text):
        return calls.load(text, lambda: _usable_state(call, given, text))


def _ask_tensorflow(call: patch.Call, given: Any) -> tuple[Any, ValueError | None]:
    """TensorFlow has no state where it fails to read the file, so that answer is checked."""
    try:
        state, failure = call(checkpoint_dir=given), None
    except ValueError as error:  # It is empty, or not UTF-8.
        state, failure = None, error
    if state is None:
        path = _path_of_state(given, call["latest_filename"])
        newest = recovery.staged_version(path, pin=False) or path
        if not disposal.is_deleted(newest) and _state_at(newest).suits_tensorflow:
            raise OSError(errno.EIO, "TensorFlow failed to read it", path)
    return state, failure


def _path_of_state(folder: Any, name: str | None) -> str:
    named = sys.modules[_MODULE]._GetCheckpointFilename(folder, name)
    return destinations.absolute(os.fsdecode(named))


def _state_at(path: str) -> State:
    from surefoot.formats.tensorflow import state

    folder, name = os.path.split(path)
    if (said := state.read(session.disk.child(folder), name)).error:
        raise said.error
    return said


def _usable_state(call: patch.Call, given: Any, text: str) -> Any:
    folder, name = destinations.absolute(text), call["latest_filename"] or _USUAL
    for _ in retry.attempts(waits.STATE_FILE, waits.STATE_FILE_POLLS):
        recovery.recover(folder, again=True)
        # A writer may put the file in place between the two looks, so tries are counted, not timed.
        state, failure = retry.again(lambda: _ask_tensorflow(call, given))
        latest = state.model_checkpoint_path if state else None
        if latest and _problem(latest) is None:
            return state
        # A state file under a name of the script's own may be about only some of the checkpoints.
        listed = list(state.all_model_checkpoint_paths) if state else []
        found = [os.path.join(text, n) for n in _prefixes_in(folder)] if name == _USUAL else []
        if not (found or listed):
            if failure:
                raise failure
            return state
    return _fall_back(text, state, listed, found)


def _fall_back(folder: str, state: Any, listed: list[str], found: list[str]) -> Any:
    from surefoot.catalog.scan import Catalog

    known = {os.path.normpath(prefix) for prefix in listed}
    unlisted = [prefix for prefix in found if os.path.normpath(prefix) not in known]
    listing_of = functools.cache(_listing)
    present = [p for p in [*unlisted, *listed] if _is_beyond_checking(p) or _resolve(p, listing_of)]
    # `Catalog.newest` knows nothing of this process's waiting saves and deletions, or of a state
    # file under another name, so the candidates are chosen here.
    newest, damaged = Catalog.newest_among(present, _verify)
    good = newest[0] if newest else None
    for prefix in dict.fromkeys([*([state.model_checkpoint_path] if state else []), *damaged]):
        if prefix == good:
            break
        instead = f"Falling back to {quoted(good)}." if good else "No earlier one is whole."
        session.report.warn(
            f"The checkpoint {quoted(prefix)} cannot be used: {_problem(prefix)}. {instead}"
        )
        if good:
            session.report.averted(f"Fell back from {quoted(prefix)} to {quoted(good)}.")
    if not present:
        return state
    # With nothing whole, name a damaged one: restoring it raises, where None would mean step 0.
    chosen = good or present[-1]
    result = sys.modules[_MODULE].CheckpointState(model_checkpoint_path=chosen)
    if chosen in listed:
        count = listed.index(chosen) + 1
        result.all_model_checkpoint_paths.extend(listed[:count])
        result.all_model_checkpoint_timestamps.extend(state.all_model_checkpoint_timestamps[:count])
        result.last_preserved_timestamp = state.last_preserved_timestamp
    else:
        result.all_model_checkpoint_paths.extend(present[: present.index(chosen) + 1])
    if state is None and good:
        _warn_of_state(folder, os.path.basename(good))
    return result


def _warn_of_state(folder: str, latest: str) -> None:
    """A reader changes nothing. The next save writes the file anew, as does `surefoot repair`."""
    old = _state_at(path := _path_of_state(folder, None))
    if old.data is None or disposal.is_deleted(path):
        # This is said only once, since `Checkpoint.write` never keeps a state file.
        problem, found = "missing", "the newest of those"
    elif old.suits_tensorflow:
        return  # A writer has made a new one meanwhile.
    else:
        problem, found = "broken", f"{quoted(latest)}, going by the files"
    session.report.warn(
        f"{quoted(path)} is {problem}, so the latest checkpoint is {found} beside it. To start "
        "over, use another folder."
    )
    session.report.averted(f"Found the latest checkpoint, though {quoted(path)} was {problem}.")


def _prefixes_in(folder: str) -> list[str]:
    """Oldest first."""
    from surefoot.catalog.scan import Catalog

    scan = Catalog(session.disk.child(folder)).scan(indexes=False, activity=False)
    if scan.state.error:
        raise scan.state.error
    return [
        entry.prefix
        for entry in scan.checkpoints
        if scan.is_here(entry)
        and entry.reference.format in _formats()
        and not _is_deleted(entry.reference)
        and (os.path.basename(folder), entry.prefix) != ("variables", "variables")  # a SavedModel's
    ]


def _formats() -> tuple[Format, ...]:
    """Those that TensorFlow can restore."""
    from surefoot.formats.native import NATIVE
    from surefoot.formats.tensorflow import TENSORFLOW

    return TENSORFLOW, NATIVE


def _is_deleted(reference: Reference) -> bool:
    return disposal.is_deleted(reference.store.locate(reference.index_file))


def _is_beyond_checking(prefix: str) -> bool:
    """A URL is left to TensorFlow, and a save that is waiting has just been flushed."""
    from surefoot.formats import bundle

    if not destinations.local_text(prefix):
        return True
    return bool(
        recovery.staged_version(destinations.absolute_prefix(prefix) + bundle.INDEX, pin=False)
    )


def _listing(folder: str) -> Listing:
    from surefoot.formats.base import Listing

    return Listing(session.disk.child(folder))


def _resolve(prefix: str, listing_of: Callable[[str], Listing] = _listing) -> Reference | None:
    """The checkpoint that TensorFlow would restore from that prefix, if it is there."""
    from surefoot.formats.base import Reference
    from surefoot.formats.tensorflow import TENSORFLOW, v1

    folder, base = os.path.split(destinations.absolute_prefix(prefix))
    listing = listing_of(folder)
    if not base:  # To `resolve`, the empty name would mean the folder.
        bare = TENSORFLOW.reference(listing, base)
        return bare if listing.has_file(bare.index_file) and not _is_deleted(bare) else None
    listing.find(v1.files_of(base)[0])  # `resolve` finds a V1 checkpoint only once it is listed.
    with contextlib.suppress(DamagedError):  # The prefix is the name of a stray data file.
        for found in (each.resolve(listing, base) for each in _formats()):
            # `resolve` also takes the name of one of a checkpoint's files. TensorFlow does not.
            if isinstance(found, Reference) and found.prefix in (base, v1.pattern_of(base)):
                return None if _is_deleted(found) else found
    return None


def _verify(prefix: str) -> None:
    """Raises `DamagedError`. A checkpoint's bytes are read once, unless its files change."""
    if _is_beyond_checking(prefix):
        return
    if not (reference := _resolve(prefix)):
        raise DamagedError("it is not there", path=prefix)
    whole = destinations.absolute_prefix(prefix)
    fingerprint = {name: find(reference.store, name) for name in reference.files}
    if whole not in session.verified or session.verified[whole][0] != fingerprint:
        damage = None
        try:
            reference.open().verify()
        except (DamagedError, NotFoundError) as error:
            damage = DamagedError(error.reason, path=error.path)
        except SurefootError:
            return  # Unreadable is not damaged. TensorFlow will say what it makes of it.
        session.verified[whole] = fingerprint, damage
    if damage := session.verified[whole][1]:
        raise damage.with_traceback(None)


def _problem(prefix: str) -> str | None:
    """Why a checkpoint cannot be restored."""
    try:
        _verify(prefix)
    except DamagedError as error:
        return error.reason.removesuffix(".")
    return None
