"""TF-Hub's cache: entries that a disk cleaner has half emptied, and locks of dead downloaders."""

import contextlib
import json
import os
import re
import socket
import sys
import time
from types import ModuleType
from typing import Any

from surefoot._text import quoted
from surefoot.protection import destinations, disposal, failures, patching
from surefoot.protection.session import session
from surefoot.protection.stage import recovery, transaction
from surefoot.storage import processes, retry, staging

_MODULE = "tensorflow_hub.resolver"
_RECORD = b"\nFiles: "  # added to the hub's own description of an entry, which nothing else reads
_MAX_READ = 64 << 20


@patching.on_import(_MODULE, protects="TF-Hub's cache")
def _resolver(module: ModuleType) -> None:
    patching.intercept(module, "_wait_for_lock_to_disappear", _wait, "lock_file")
    patching.intercept(module, "atomic_download", _download, "download_fn", "module_dir")


def _download(call: patching.Call) -> Any:
    if not (text := destinations.local_text(call["module_dir"])):
        return call()
    entry, sizes = destinations.absolute(text), {}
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
    found = {n: disk.find(disk.join(folder, n)) for n in names if not staging.is_private(n)}
    return {name: entry.size for name, entry in found.items() if entry}


def _is_incomplete(entry: str) -> bool:
    disk = session.disk
    if not disk.names(entry):
        return False  # The hub sees that much for itself.
    with contextlib.suppress(FileNotFoundError, ValueError, AttributeError, RecursionError):
        recorded = json.loads(disk.read(_descriptor(entry), _MAX_READ).partition(_RECORD)[2])
        found = ((disk.find(disk.join(entry, name)), size) for name, size in recorded.items())
        return any(not file or file.size != size for file, size in found)
    # An entry that was cached without protection has only its shape to go by.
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
            resolver._wait_for_lock_to_disappear(handle, lock, 600)
            continue
        except OSError as error:
            raise failures.refusal(entry, error) from error
        try:
            if _is_incomplete(entry):
                session.report.warn(f"Files are missing from {quoted(entry)}. Fetching it again.")
                session.report.averted(
                    f"Fetched the half-emptied cache entry {quoted(entry)} again."
                )
                disposal.delete_tree(entry)
            return
        finally:
            disposal.delete(lock, patient=True)


def _wait(call: patching.Call) -> Any:
    """The hub waits ten minutes or more to find out what this host can tell at once."""
    if not (text := destinations.local_text(call["lock_file"])):
        return call()
    disk, lock = session.disk, destinations.absolute(text)
    start = time.monotonic()
    for _ in retry.attempts(call["lock_file_timeout_sec"] or 0, first=0.1, longest=0.1):
        try:
            entry, content = disk.find(lock), disk.read(lock, 1000)
            owner = re.fullmatch(r"(.*)\.(\d+)\.\w+", content.decode(errors="replace"))
            if owner and entry and owner[1] == socket.gethostname():
                if not processes.was_running_at(int(owner[2]), entry.modified):
                    if disk.find(lock) == entry:
                        disposal.delete(lock, patient=True)
                        session.report.averted(f"Took over {quoted(lock)} from a dead downloader.")
                    return None
            elif content or time.monotonic() - start > 5:  # If empty, it is just being written.
                break
        except FileNotFoundError:
            return None
        except OSError:
            break
    return call()
