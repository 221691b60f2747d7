"""The path rules, for paths that belong to someone else's script."""

from __future__ import annotations

import contextlib
import json
import ntpath
import os
import re
from typing import Any

from surefoot.errors import PathError
from surefoot.protection.session import session
from surefoot.runtime.wording import cause, quoted, remedy
from surefoot.storage import local, paths

_FORBIDDEN = re.compile(r'[<>:"|?*\x00-\x1f]')
_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|\[?::1\]?|0\.0\.0\.0")


def local_text(path: object) -> str | None:
    """None for a URL, an open file or anything else that passes through untouched."""
    if not isinstance(path, (str, bytes, os.PathLike)):
        return None
    text = os.fsdecode(path)
    if not text or "\0" in text or paths.url_scheme(text):
        return None
    try:
        os.path.abspath(text)
    except FileNotFoundError:  # The working directory is gone, and everything in it.
        return None
    return text


def absolute(text: str) -> str:
    """Where the script's own library would go, which does not expand `~`."""
    if not local.SYSTEM.windows and ".." in text.split("/"):
        folder, name = os.path.split(text)
        return os.path.normpath(os.path.join(os.path.realpath(folder), name))
    return os.path.abspath(text)


def absolute_prefix(text: str) -> str:
    """Like `absolute`, for the start of some files' names. It may end in a slash or a dot."""
    folder, name = os.path.split(text)
    return os.path.join(absolute(os.path.join(folder, ".")), name)


def identity(path: str) -> str:
    """Equal for every spelling of one name."""
    folder, name = os.path.split(path)
    return os.path.normcase(os.path.join(os.path.realpath(folder), name))


def respelt(path: Any, *, is_pattern: bool = False) -> Any:
    """The path itself, unless Windows forbids it, or it is relative to a drive.

    A forbidden name always gets the same legal one, so that later reads and runs find it.
    """
    if not (local.SYSTEM.windows and (given := local_text(path))):
        return path
    text = _legal(given, is_pattern)
    # Unprotected, `a:b` is saved as a hidden stream of the file `a`, which can still be read.
    if text != given and not os.path.lexists(text) and os.path.isfile(given):
        return path
    if paths.is_drive_relative(text):  # TensorFlow cannot follow such a path.
        with contextlib.suppress(PathError):
            whole = paths.resolve(text, windows=True, writing=False)
            return os.path.join(whole, "") if text.endswith(("/", "\\")) else whole
    return path if text == given else text


def _legal(text: str, is_pattern: bool = False) -> str:
    """Characters are escaped as in a URL, so that two names do not become one."""

    def escape(character: str) -> str:
        return character if is_pattern and character in "*?" else f"%{ord(character):02X}"

    def legal_name(match: re.Match[str]) -> str:
        # `-?????-of-` is how TensorFlow names a V1 checkpoint in several files.
        pieces = (_FORBIDDEN.sub(lambda m: escape(m[0]), p) for p in match[0].split("-?????-of-"))
        name = "-?????-of-".join(pieces)
        is_reserved = "." in name.rstrip(".") and paths.windows_name_problem(name.split(".")[0])
        is_device = is_reserved and name.split(".")[0].isalnum()  # as in `aux.pt`
        return escape(name[0]) + name[1:] if is_device else name

    drive, rest = ntpath.splitdrive(text)
    return drive + re.sub(r"[^/\\]+", legal_name, rest)


def checked(path: Any) -> Any:
    """`respelt`, for somewhere to write. A name that can hardly be meant draws a warning."""
    usable = respelt(path)
    if (text := local_text(path)) and text.strip():
        try:
            paths.resolve(text, windows=local.SYSTEM.windows, writing=True)
        except PathError as error:
            problem = error.reason.removeprefix(f"Cannot use {quoted(text)}: ")
            outcome = f"Using {quoted(text)} as it is, though"
            if usable is not path:
                outcome = f"Saving and loading {quoted(text)} as {quoted(usable)}, since"
            session.report.warn(f"{outcome} {problem} {error.remedy}")
    return usable


def run_folder(path: Any) -> Any:
    """`checked`, for the folder that a run is to resume from."""
    path = checked(path)
    if problem := unshared(path):
        # Parameter servers write their own shards, so the first save would fail without protection.
        if '"ps"' in os.environ.get("TF_CONFIG", ""):
            session.report.stop(problem)
        session.report.warn(str(problem))
    if text := local_text(path):
        try:
            session.disk.require_mount(absolute(text))
        except OSError as error:
            advice = remedy(error, "Check the disk or connection.")
            reason = f"Cannot save to {quoted(text)}: {cause(error)}."
            session.report.stop(PathError(reason, path=text, remedy=advice))
    return path


def unshared(path: object) -> PathError | None:
    """Workers other than the chief save to temporary folders by design."""
    if not ((text := local_text(path)) and _is_chief_of_several_hosts()):
        return None
    if not paths.is_temporary(absolute(text)):
        return None
    return PathError(
        f"{quoted(text)} is in a temporary folder, which the other hosts of this job cannot see "
        "and the system may empty.",
        path=text,
        remedy="Save to a shared folder or a bucket, and check that the flag for it is spelt "
        "correctly.",
    )


def _is_chief_of_several_hosts() -> bool:
    environment = os.environ
    try:
        if "TF_CONFIG" not in environment:  # torchrun sets these
            several = int(environment["WORLD_SIZE"]) > int(environment["LOCAL_WORLD_SIZE"])
            return several and int(environment["RANK"]) == 0
        config = json.loads(environment["TF_CONFIG"])
        cluster, task = config["cluster"], config["task"]
        hosts = {
            address.rpartition(":")[0].lower()
            for job in cluster.values()
            for address in (job.values() if isinstance(job, dict) else job)
        }
        chief = next((job for job in ("chief", "master") if job in cluster), "worker")
        several = len({"" if _LOOPBACK.fullmatch(host) else host for host in hosts}) > 1
        return several and task["type"] == chief and int(task.get("index", 0)) == 0
    except (LookupError, ValueError, TypeError, AttributeError):
        return False
