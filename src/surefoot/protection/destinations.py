"""The path rules, for paths that belong to someone else's script."""

import json
import os
import re
from typing import Any

from surefoot._text import cause, quoted, remedy
from surefoot.errors import PathError
from surefoot.protection.session import session
from surefoot.storage import local, paths

_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|\[?::1\]?|0\.0\.0\.0")


def local_text(path: object) -> str | None:
    """None for a URL, an open file or anything else that passes through untouched."""
    if not isinstance(path, (str, bytes, os.PathLike)):
        return None
    text = os.fsdecode(path)
    return text if text and "\0" not in text and not paths.url_scheme(text) else None


def absolute(text: str) -> str:
    """Where the script's own library would go, which does not expand `~`."""
    if not local.SYSTEM.windows and ".." in text.split("/"):
        folder, name = os.path.split(text)
        return os.path.normpath(os.path.join(os.path.realpath(folder), name))
    return os.path.abspath(text)


def identity(path: str) -> str:
    """Equal for every spelling of one name."""
    folder, name = os.path.split(path)
    return os.path.normcase(os.path.join(os.path.realpath(folder), name))


def respelt(path: Any) -> Any:
    """The path itself, unless it is relative to a drive, which TensorFlow cannot follow."""
    text = local_text(path)
    if not (text and local.SYSTEM.windows and paths.is_drive_relative(text)):
        return path
    whole = paths.resolve(text, windows=True, writing=False)
    return os.path.join(whole, "") if text.endswith(("/", "\\")) else whole


def checked(path: Any) -> Any:
    """`respelt`, once the path has passed the rules for somewhere to write."""
    if (text := local_text(path)) and text.strip():
        try:
            paths.resolve(text, windows=local.SYSTEM.windows, writing=True)
        except PathError as error:
            session.report.stop(error)
            return path
    return respelt(path)


def run_folder(path: Any) -> Any:
    """`checked`, for the folder that a run is to resume from."""
    path = checked(path)
    if problem := unshared(path):
        session.report.stop(problem)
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
