"""How TensorFlow finds "the latest" checkpoint, and prunes the others.

The catalog and the formats import NumPy, so they are imported only once TensorFlow has been.
"""

import contextlib
import errno
import fnmatch
import os
import re
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from surefoot._text import quoted
from surefoot.errors import DamagedError, NotFoundError, SurefootError
from surefoot.protection import deleting, destinations, patching, recovery, transaction
from surefoot.protection.hooks.tensorflow import gfile
from surefoot.protection.session import session
from surefoot.storage import retry

if TYPE_CHECKING:
    from surefoot.formats.tensorflow.state import State

_MODULE = "tensorflow.python.checkpoint.checkpoint_management"
_INDEX = ".index"
_USUAL, _OTHER = transaction.STATE_FILES
_SETTLING_SECONDS = 0.4  # for a writer that is replacing the state file, or pruning


@patching.on_import(_MODULE, protects="the `checkpoint` state file and CheckpointManager")
def _management(module: ModuleType) -> None:
    patching.intercept(module, "_GetCheckpointFilename", _state_path)
    patching.intercept(module, "get_checkpoint_state", _read_state, "checkpoint_dir")
    patching.intercept(module, "update_checkpoint_state_internal", _write_state, "save_dir")
    patching.replace(module, "_delete_file_if_exists", _prune)
    patching.map_argument(
        module.CheckpointManager, "__init__", "directory", destinations.run_folder
    )


def _state_path(call: patching.Call) -> Any:
    path = call()
    text = destinations.local_text(path)
    if not text or not session.disk.is_folder(destinations.absolute(text)):
        return path
    return text + _OTHER.removeprefix(_USUAL)


def _write_state(call: patching.Call) -> Any:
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


def _read_state(call: patching.Call) -> Any:
    given = destinations.respelt(call["checkpoint_dir"])
    if not (text := destinations.local_text(given)):
        return call()
    with recovery.as_path_error(text):
        return _usable_state(call, given, text)


def _ask_tensorflow(call: patching.Call, given: Any) -> tuple[Any, ValueError | None]:
    """TensorFlow has no state where it fails to read the file, so that answer is checked."""
    try:
        state, failure = call(checkpoint_dir=given), None
    except ValueError as error:  # It is empty, or not UTF-8.
        state, failure = None, error
    if state is None:
        path = _path_of_state(given, call["latest_filename"])
        newest = recovery.staged_version(path, lend=False) or path
        if not deleting.is_deleted(newest) and _state_at(newest).suits_tensorflow:
            raise OSError(errno.EIO, "TensorFlow failed to read it", path)
    return state, failure


def _path_of_state(folder: Any, name: str | None) -> str:
    named = sys.modules[_MODULE]._GetCheckpointFilename(folder, name)
    return destinations.absolute(os.fsdecode(named))


def _state_at(path: str) -> "State":
    from surefoot.formats.tensorflow import state

    folder, name = os.path.split(path)
    if (said := state.read(session.disk.child(folder), name)).error:
        raise said.error
    return said


def _usable_state(call: patching.Call, given: Any, text: str) -> Any:
    folder, name = destinations.absolute(text), call["latest_filename"] or _USUAL
    for _ in retry.attempts(_SETTLING_SECONDS, first=0.05, longest=0.2):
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
    present = [prefix for prefix in [*unlisted, *listed] if _is_present(prefix)]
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
        _rebuild(folder, [os.path.basename(p) for p in result.all_model_checkpoint_paths])
    return result


def _rebuild(folder: str, prefixes: list[str]) -> None:
    """Without timestamps, so that no manager prunes checkpoints that may not be its own."""
    from surefoot.codec import state_file

    disk = session.disk
    old = _state_at(path := _path_of_state(folder, None))
    if old.suits_tensorflow and not deleting.is_deleted(path):
        return  # A writer has made a new one meanwhile.
    condition = "missing" if old.data is None else "broken"
    session.report.warn(
        f"{quoted(path)} is {condition}. Going by the files beside it, the latest checkpoint is "
        f"{quoted(prefixes[-1])}. To start over, use another folder."
    )
    session.report.averted(f"Found {quoted(prefixes[-1])}, though {quoted(path)} was {condition}.")
    with contextlib.suppress(OSError):  # A reader may have no leave to write.
        if old.data and old.data.strip(b"\0"):  # It may be a person's work.
            disk.copy(path, f"{path}.broken-{os.urandom(2).hex()}")
        with transaction.staged(path, lone_file=True) as stage:
            disk.write(stage.staged(stage.subject), state_file.render(prefixes), flush=False)


def _prefixes_in(folder: str) -> list[str]:
    """Oldest first."""
    from surefoot.catalog.scan import Catalog
    from surefoot.formats import bundle

    scan = Catalog(session.disk.child(folder)).scan(indexes=False, activity=False)
    if scan.state.error:
        raise scan.state.error
    prefixes = [entry.prefix for entry in scan.checkpoints if scan.is_here(entry)]
    return [
        prefix
        for prefix in prefixes
        if not deleting.is_deleted(os.path.join(folder, prefix + bundle.INDEX))
        and (os.path.basename(folder), prefix) != ("variables", "variables")  # a SavedModel's
    ]


def _whole(prefix: str) -> str:
    whole = destinations.absolute(prefix)
    return os.path.join(whole, "") if prefix.endswith(("/", os.sep)) else whole


def _has_index(prefix: str) -> bool:
    index = _whole(prefix) + _INDEX
    return bool(session.disk.find(index)) and not deleting.is_deleted(index)


def _is_beyond_checking(prefix: str) -> bool:
    """A URL is left to TensorFlow, and a save that is waiting has just been flushed."""
    if not destinations.local_text(prefix):
        return True
    return bool(recovery.staged_version(_whole(prefix) + _INDEX, lend=False))


def _is_present(prefix: str) -> bool:
    from surefoot.formats.tensorflow import v1

    if _is_beyond_checking(prefix) or _has_index(prefix):
        return True
    folder, base = os.path.split(_whole(prefix))
    return bool(base and session.disk.find(os.path.join(folder, v1.files_of(base)[0])))


def _verify(prefix: str) -> None:
    """Raises `DamagedError`. A checkpoint's bytes are read once, unless its files change."""
    from surefoot.formats import bundle

    if _is_beyond_checking(prefix) or not _has_index(prefix):
        return
    folder, base = os.path.split(whole := _whole(prefix))
    store = session.disk.child(folder)
    listed = (name for name in store.names() if bundle.split(name)[0] == base)
    fingerprint = {name: store.find(name) for name in {base + _INDEX, *listed}}
    if whole not in session.verified or session.verified[whole][0] != fingerprint:
        damage = None
        try:
            bundle.BundleReader(store, base).verify()
        except (DamagedError, NotFoundError) as error:
            damage = DamagedError(error.reason, path=error.path)
        except SurefootError:
            return  # Unreadable is not damaged. TensorFlow will say what it makes of it.
        session.verified[whole] = fingerprint, damage
    if damage := session.verified[whole][1]:
        raise damage.with_traceback(None)


def _problem(prefix: str) -> str | None:
    """Why a checkpoint cannot be restored."""
    if not _is_present(prefix):
        return "it is not there"
    try:
        _verify(prefix)
    except DamagedError as error:
        return error.reason.removesuffix(".")
    return None
