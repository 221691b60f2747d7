"""The errors that Surefoot raises. Each names the path, the cause and the remedy."""

from __future__ import annotations


class SurefootError(Exception):
    """The base of Surefoot's own errors. The message is the reason, followed by the remedy.

    Attributes:
        path: The file or folder that the error is about, where there is one.
        reason: What went wrong, in sentences that name the path.
        remedy: What to do about it. It may be empty.
        holders: The processes that are known to have the file open, as `name (pid N)`.
    """

    def __init__(
        self,
        *args: object,
        path: str | None = None,
        remedy: str = "",
        holders: tuple[str, ...] = (),
    ) -> None:
        self.reason = str(args[-1]) if args else ""
        if isinstance(path, str) and ("@" in path or "=" in path):
            path = redacted(path)
        self.path, self.remedy, self.holders = path, remedy, holders
        super().__init__(*([f"{self.reason} {remedy}"] if remedy else args))


class PathError(SurefootError, OSError):
    """A path cannot be used, or what is there cannot be read just now."""


class SaveError(SurefootError, OSError):
    """A save did not commit. Earlier checkpoints are untouched.

    Attributes:
        rescued: Where on a local disk the state was put instead, or None.
    """

    rescued: str | None = None


class DamagedError(SurefootError, ValueError):
    """A file is missing or short, or fails its checksum."""


class MismatchError(SurefootError, ValueError):
    """What was saved does not fit what it is being loaded into. Nothing was assigned."""


class NotFoundError(SurefootError, FileNotFoundError):
    """There is nothing to read at a path."""


def redacted(text: str) -> str:
    """Hides the credentials in any URL. Every message, `.path` and JSON report comes through."""
    import re  # At the top it would slow every protected start.

    # A URL that has been through pathlib has lost a slash, and a secret key may hold slashes.
    if not re.search(r"\w\w:[/\\]", text):
        return text
    password = r"(\w\w:[/\\]{1,2})[^/\\\s:@]{0,256}:\S{0,2048}@"
    token = r"(?i)(https?:[/\\]{1,2})[^/\\\s@]{1,2048}@"
    signature = (
        r"(?i)([?&](?:sig|[\w-]{0,32}(?:signature|credential|token|secret|password))=)[^&\s'\"]+"
    )
    text = re.sub(token, r"\1***@", re.sub(password, r"\1***@", text))
    return re.sub(signature, r"\1***", text)
