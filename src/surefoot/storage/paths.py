"""Turns what the user typed into one absolute path or URL, or says why it cannot be meant."""

from __future__ import annotations

import contextlib
import functools
import ntpath
import os
import re
import tempfile
from typing import NamedTuple, Union

from surefoot.errors import PathError, redacted
from surefoot.runtime.compatibility import zip_exactly
from surefoot.runtime.logging import log
from surefoot.runtime.wording import quoted

PathArgument = Union[str, "os.PathLike[str]"]
Problem = tuple[str, str]  # what is wrong with a path, and the remedy


_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_FLATTENED_URL = re.compile(r"(gs|gcs|s3a?|az|abfss?|hdfs|https?):[/\\]", re.IGNORECASE)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_SCHEMES = ("s3", "gs", "az")
_SYNONYMS = {"s3a": "s3", "s3n": "s3", "gcs": "gs"}
_SYNONYMS |= dict.fromkeys(["abfs", "abfss", "azure", "wasb", "wasbs"], "az")
_DRIVE = re.compile(r"[A-Za-z]:")
_DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[1-9¹²³]) *(\..*)?", re.I)
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_CONTROL_NAMES = {
    "\a": ("a bell", "a"),
    "\b": ("a backspace", "b"),
    "\t": ("a tab", "t"),
    "\n": ("a newline", "n"),
    "\v": ("a vertical tab", "v"),
    "\f": ("a form feed", "f"),
    "\r": ("a carriage return", "r"),
}


def as_text(path: object) -> str:
    if isinstance(path, (str, bytes, os.PathLike)) and (text := os.fsdecode(path)).strip():
        return text
    raise PathError(
        f"Cannot use {path!r} as a path.",
        remedy="Pass a path such as 'runs/first'. If this one came from a flag or an environment "
        "variable, check that it is set and spelt correctly.",
    )


def _unusable(text: str, problem: Problem) -> PathError:
    return PathError(f"Cannot use {quoted(text)}: {problem[0]}.", path=text, remedy=problem[1])


def url_scheme(text: str) -> str | None:
    match = _URL.match(text)
    return match[1].lower() if match else None


class Url(NamedTuple):
    scheme: str
    bucket: str
    key: str  # literal, with no slash at either end

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".removesuffix("/")


def bucket_url(path: object, *, writing: bool) -> Url | None:
    """None if the path does not name a bucket. Spare slashes count for nothing, as on a disk."""
    text = as_text(path)
    scheme = url_scheme(text)
    if scheme not in _SCHEMES:
        return None
    if redacted(text) != text:
        raise PathError(
            f"Cannot use this {scheme}:// URL: it holds a credential, which would end up in names "
            "and logs.",
            remedy="Pass only the bucket and the folder, and set credentials in the environment.",
        )
    bucket, *names = text.partition("://")[2].split("/")
    if _CONTROL.search(text) or any("\ud800" <= c <= "\udfff" for c in text):
        problem = (
            "it holds a character that a bucket's names cannot",
            "If it was read in, strip it.",
        )
    elif "\\" in (text if writing else bucket):
        problem = "it holds a backslash", "Join a URL with '/', not with os.path.join."
    elif not _BUCKET.fullmatch(bucket):
        problem = f"{quoted(bucket)} is not a bucket's name", f"Write {scheme}://bucket/folder."
    elif ".." in names:
        problem = "a bucket has no '..'", "Write the folder's whole path."
    else:
        return Url(scheme, bucket, "/".join(name for name in names if name not in ("", ".")))
    raise _unusable(text, problem)


def resolve(path: object, *, windows: bool, writing: bool) -> str:
    """The absolute form of a local path. An odd name that exists can still be read."""
    text = as_text(path)
    if (problem := _problem(text, windows)) and (writing or not os.path.lexists(text)):
        raise _unusable(text, problem)
    text = os.path.expanduser(text)
    try:
        if not windows:
            # Dropping `link/..` as text would lead somewhere else than the system does.
            return os.path.realpath(text) if ".." in text.split("/") else os.path.abspath(text)
        absolute = ntpath.abspath(text)
    except FileNotFoundError:
        problem = "the working directory no longer exists", "Pass an absolute path."
        raise _unusable(text, problem) from None
    if is_drive_relative(text):
        _say_drive_relative(text, absolute)
    return absolute


def is_drive_relative(text: str) -> bool:
    """Whether Windows takes the path from a drive's current folder, as it does `d:runs`."""
    return bool(_DRIVE.match(text)) and text[2:3] not in ("/", "\\")


@functools.cache
def _say_drive_relative(text: str, absolute: str) -> None:
    log.warning(
        "%s has no slash after its drive, so it is relative to that drive's current folder. "
        "Using %s.",
        quoted(text),
        quoted(absolute),
    )


def _problem(text: str, windows: bool) -> Problem | None:
    if controls := dict.fromkeys(_CONTROL.findall(text)):
        known = [_CONTROL_NAMES.get(c, (f"character {ord(c)}", f"{ord(c):o}")) for c in controls]
        meant = text.translate({ord(c): f"\\{k[1]}" for c, k in zip_exactly(controls, known)})
        return (
            f"it contains {' and '.join(name for name, _ in known)}",
            f"If a backslash was meant, write r{quoted(meant)} or use forward slashes; if the path "
            "was read from a file, strip it.",
        )
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return "this system's file names cannot hold one of its characters", "Choose another name."
    if scheme := url_scheme(text):
        known_as = _SYNONYMS.get(scheme)
        return f"{scheme}:// is not a kind of storage that Surefoot knows", (
            f"Write {known_as}://bucket/folder."
            if known_as
            else "Pass a folder's path, or a URL that starts with s3://, gs:// or az://."
        )
    if _FLATTENED_URL.match(text):
        return "it looks like a URL that lost a slash", "Pass URLs as str, never through pathlib."
    if windows:  # `-?????-of-` is how TensorFlow names a V1 checkpoint in several files.
        names = re.split(r"[/\\]", ntpath.splitdrive(text.replace("-?????-of-", "-"))[1])
        return next(filter(None, map(windows_name_problem, names)), None)
    if _DRIVE.match(text) or "\\" in text:
        return (
            "it is a Windows path, and this is not Windows, where it would become one oddly named "
            "folder",
            "Use a path of this system, with forward slashes and no drive.",
        )
    return None


def windows_name_problem(name: str) -> Problem | None:
    if name in ("", ".", ".."):
        return None
    if forbidden := re.search(r'[<>:"|?*]', name):
        return (
            f"Windows forbids {quoted(forbidden[0])} in a name ({quoted(name)})",
            "Use '-' or '_'.",
        )
    if _DEVICE.fullmatch(name):
        return f"Windows reserves the name {quoted(name)} for a device", "Choose another."
    if name[-1] in ". ":
        ending = "dot" if name[-1] == "." else "space"
        return f"Windows drops the {ending} that ends {quoted(name)}", "Remove it."
    if len(name) > 255:
        return "Windows limits a name to 255 characters", "Shorten it."
    return None


def extended(path: str) -> str:
    """An absolute Windows path in the form that has no limit of 260 characters."""
    if path.startswith(("\\\\?\\", "\\\\.\\")):
        return path
    return "\\\\?\\UNC" + path[1:] if path.startswith("\\\\") else "\\\\?\\" + path


def is_temporary(path: str) -> bool:
    # Not `tempfile.gettempdir()`, which writes a file, and may settle on the working directory.
    roots = [tempfile.tempdir, *map(os.environ.get, ("TMPDIR", "TEMP", "TMP"))]
    roots += ["/tmp", "/var/tmp", "/dev/shm"] if os.name == "posix" else []
    inside = tuple(map(_comparable, filter(None, roots)))
    return os.path.isabs(path) and _comparable(path).startswith(inside)


def _comparable(folder: str) -> str:
    with contextlib.suppress(OSError):  # Windows cannot resolve every path that it can use.
        folder = os.path.realpath(folder)
    return os.path.join(os.path.normcase(folder), "")
