"""Files that are named like checkpoints and are none. Each is named for what it is."""

from __future__ import annotations

from surefoot._text import quoted
from surefoot.errors import DamagedError
from surefoot.formats import foreign
from surefoot.formats.foreign import Sample

_LFS = b"version https://git-lfs."
_PAGES = (b"<!doctype html", b"<html", b"<head", b"<?xml", b'{"error"')
_ERRORS = (b"entry not found", b"repository not found", b"not found", b"404", b"invalid username")
_OTHER_CONTENTS = (b"\x80", b"PK", b"\x1f\x8b")  # a pickle, a zip, gzip
_EARLIER = "Use an earlier checkpoint, or restore this one from a copy."


def diagnose(sample: Sample) -> tuple[str, str] | None:
    """What a file is, and the remedy, where its first bytes give it away."""
    text = sample.head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(_LFS):
        remedy = "Run `git lfs install` and `git lfs pull` in its repository."
        return "is a Git LFS pointer, which stands in for a file that was not downloaded", remedy
    if text.startswith(_PAGES) or (text.startswith(_ERRORS) and _is_text(sample)):
        remedy = "Download it again, by a link to the file itself, and sign in if the site asks."
        return "is an HTML page or a server's error, which a failed download saved", remedy
    # A file of samples may well be empty, or start with zeros.
    if sample.ends_with(*foreign.VAGUE_SUFFIXES) and not _is_named_for_weights(sample):
        return None
    if not sample.size:
        return "is empty, with zero bytes: its save or its copy was cut off", _EARLIER
    if sample.head and not any(sample.head):
        return "starts with nothing but zeros, as a power cut or a failed copy leaves it", _EARLIER
    return None


def is_impostor(sample: Sample) -> bool:
    """Whether a file that no format claims should have been a checkpoint, going by its name."""
    if not sample.ends_with(*foreign.SUFFIXES, *foreign.VAGUE_SUFFIXES):
        return False
    if diagnose(sample):
        return sample.size > 0 or not _is_beside_python(sample)
    may_be_pickled = sample.ends_with(*foreign.TORCH_SUFFIXES, *foreign.VAGUE_SUFFIXES)
    if (
        may_be_pickled
        and sample.head.startswith(_OTHER_CONTENTS)
        and sample.size > len(b"PK\x03\x04")
    ):
        return False
    if sample.ends_with(".pth", ".pt", ".ckpt") and _is_text(sample):
        return False  # Python's path files and page templates share these suffixes.
    # CTranslate2, OpenVINO and others have a `model.bin` in a format of their own.
    return sample.ends_with(*foreign.SUFFIXES) or "pytorch_model" in foreign.stem(sample.name)


def refusal(sample: Sample) -> DamagedError:
    """The error for a file that was wanted as a checkpoint, and that no format claims."""
    what, remedy = diagnose(sample) or (
        "is not a checkpoint of any kind that Surefoot knows, or is one whose start is damaged",
        "Pass a checkpoint, or a folder of them.",
    )
    if sample.head.startswith((b"\x80", b"PK")) and sample.size > len(b"PK\x03\x04"):
        what = "is a pickle or a zip archive, but not a checkpoint that Surefoot reads"
        remedy = "Unpickling can run code. If you trust it, load it with the library that wrote it."
    path = sample.store.locate(sample.name)
    return DamagedError(f"{quoted(path)} {what}.", path=path, remedy=remedy)


def _is_named_for_weights(sample: Sample) -> bool:
    return any(word in foreign.stem(sample.name).lower() for word in ("model", "optimizer"))


def _is_beside_python(sample: Sample) -> bool:
    return sample.store.parent()[1] in ("site-packages", "dist-packages")


def _is_text(sample: Sample) -> bool:
    return len(sample.head) > 2 and all(byte >= 32 or byte in b"\t\r\n" for byte in sample.head)
