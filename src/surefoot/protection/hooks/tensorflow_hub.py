"""TF-Hub's cache: entries that a disk cleaner has half emptied, and locks of dead downloaders."""

import contextlib
import gc
import json
import os
import re
import socket
import sys
from types import ModuleType
from typing import Any

from surefoot.protection import destinations, disposal, failures, patch
from surefoot.protection.session import session
from surefoot.protection.stage import recovery, transaction
from surefoot.runtime import waits
from surefoot.runtime.wording import quoted
from surefoot.storage import private_names, processes, retry, staging

_MODULE = "tensorflow_hub.resolver"
_RECORD = b"\nFiles: "  # added to the hub's own description of an entry, which nothing else reads
_MAX_READ = 64 << 20
_resolved: set[str] = set()


@patch.on_import(_MODULE, protects="TF-Hub's cache")
def _resolver(module: ModuleType) -> None:
    patch.intercept(module, "_wait_for_lock_to_disappear", _wait, "lock_file")
    patch.intercept(module, "atomic_download", _download, "download_fn", "module_dir")


def _download(call: patch.Call) -> Any:
    if not (text := destinations.local_text(call["module_dir"])):
        return call()
    entry, sizes = destinations.absolute(text), {}
    if sys.platform == "win32" and entry in _resolved:
        # What is left of an earlier load holds the data file open until it is collected. A file
        # that was deleted meanwhile looks present until then, and would vanish under this load.
        gc.collect()
    _resolved.add(entry)
    with recovery.as_path_error(entry, unless_refused=True):
        if _is_incomplete(entry):
            _evict(entry, call["handle"])

    def download(handle: Any, folder: Any) -> Any:
        result = call["download_fn"](handle, folder)
        with contextlib.suppress(OSError):  # The entry is then judged by its shape.
            sizes.update(_sizes(destinations.absolute(os.fsdecode(folder)), complete=True))
        return result

    result = call(download_fn=download)
    if sizes:
        disk, path = session.disk, _descriptor(entry)
        with contextlib.suppress(OSError), transaction.staged(path, lone_file=True) as stage:
            description = disk.read(path, _MAX_READ).partition(_RECORD)[0]
            record = description + _RECORD + json.dumps(sizes).encode()
            disk.write(stage.staged(stage.subject), record, flush=False)
    return result


def _descriptor(entry: str) -> str:
    return f"{entry}.descriptor.txt"


def _sizes(folder: str, *, complete: bool) -> dict[str, int]:
    disk = session.disk
    names = (name for name, is_folder in disk.walk(folder, complete=complete) if not is_folder)
    found = {n: disk.find(disk.join(folder, n)) for n in names if not private_names.is_private(n)}
    return {name: entry.size for name, entry in found.items() if entry}


def _recorded(entry: str) -> dict[str, int]:
    """The sizes of its files as they were fetched. Empty if that was without protection."""
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError, RecursionError):
        description = session.disk.read(_descriptor(entry), _MAX_READ)
        return {**json.loads(description.partition(_RECORD)[2])}
    return {}


def _is_incomplete(entry: str) -> bool:
    disk = session.disk
    if not disk.names(entry):
        return False  # The hub sees that much for itself.
    if recorded := _recorded(entry):
        found = ((disk.find(disk.join(entry, name)), size) for name, size in recorded.items())
        return any(not file or file.size != size for file, size in found)
    return all(_is_misshapen(entry, _sizes(entry, complete=each)) for each in (False, True))


def _is_misshapen(entry: str, sizes: dict[str, int]) -> bool:
    from surefoot.formats import bundle

    disk = session.disk
    if not disk.is_folder(disk.join(entry, "variables")):
        return not sizes
    graph = next((name for name in staging.SAVED_MODEL_FILES if sizes.get(name)), None)
    if graph is None:
        return True
    index = "variables/variables" + bundle.INDEX
    shards = [name for name in sizes if bundle.split(name)[1].startswith(bundle.DATA)]
    if shards or index in sizes:
        return not (shards and sizes.get(index)) or len(shards) < int(shards[0].rpartition("-")[2])
    return bool(re.search(b"VarHandleOp|VariableV2", disk.read(disk.join(entry, graph), _MAX_READ)))


def _evict(entry: str, handle: Any) -> None:
    """Under the hub's own lock, or one process could delete what another has just fetched."""
    disk, resolver = session.disk, sys.modules[_MODULE]
    lock = resolver._lock_filename(entry)
    for _ in retry.attempts():
        if not _is_incomplete(entry):
            return
        try:
            disk.write(lock, resolver._lock_file_contents("repair").encode(), flush=False)
        except FileExistsError:
            resolver._wait_for_lock_to_disappear(handle, lock, waits.HUB_LOCK)
            continue
        except OSError as error:
            raise failures.refusal(entry, error) from error
        try:
            if _is_incomplete(entry):
                _clear(entry)
            return
        finally:
            disposal.delete(lock, patient=True)


def _clear(entry: str) -> None:
    """Only what is on record as the hub's own download is deleted. A shape is a guess."""
    outcome = ""
    if _sizes(entry, complete=True).items() <= _recorded(entry).items():
        disposal.delete_tree(entry)
    else:
        with failures.as_save_error(entry):
            outcome = f" What was there is in {quoted(disposal.set_aside(entry, disposal.KEPT))}."
    session.report.warn(f"Files are missing from {quoted(entry)}. Fetching it again.{outcome}")
    session.report.averted(f"Fetched the half-emptied cache entry {quoted(entry)} again.")


def _wait(call: patch.Call) -> Any:
    """The hub waits ten minutes or more to find out what this host can tell at once."""
    if not (text := destinations.local_text(call["lock_file"])):
        return call()
    disk, lock = session.disk, destinations.absolute(text)
    for _ in retry.attempts(call["lock_file_timeout_sec"] or 0, waits.HUB_LOCK_POLLS):
        try:
            content = disk.read(lock, 1000)
            owner = re.fullmatch(r"(.*)\.(\d+)\.\w+", content.decode(errors="replace"))
            if not owner or owner[1] != socket.gethostname():
                break
            if processes.is_alive(processes.with_id(int(owner[2]))) is False:
                if disk.read(lock, 1000) == content:  # Another waiter may have been quicker.
                    disposal.delete(lock, patient=True)
                    session.report.averted(f"Took over {quoted(lock)} from a dead downloader.")
                return None
        except FileNotFoundError:
            return None
        except OSError:
            break
    return call()
