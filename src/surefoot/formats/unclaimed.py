"""Files that are named like checkpoints and that no format claims: damaged, or unknown."""

from __future__ import annotations

import re

from surefoot.codec.wire import UnknownFormatError
from surefoot.errors import DamagedError, SurefootError
from surefoot.formats import bundle, flax, foreign, read_errors
from surefoot.formats.foreign import Sample
from surefoot.runtime.wording import quoted
from surefoot.storage import read_bytes

_LFS = b"version https://git-lfs."
_PAGES = (b"<!doctype html", b"<html", b"<head", b"<?xml", b'{"error"')
_ERRORS = (b"entry not found", b"repository not found", b"not found", b"404", b"invalid username")
_OTHER_CONTENTS = (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5", b"PK\3\4", b"\x1f\x8b", b"GGUF")
# What follows the start of PyTorch's zip and of its older format, and the type of a Flax array.
_TRACES = re.compile(rb"data\.pkl|protocol_version|" + flax.ARRAY_TYPE.pattern)
_ZIP_END = 22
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


def evident_damage(sample: Sample) -> DamagedError | None:
    path, found = sample.store.locate(sample.name), diagnose(sample)
    return (
        DamagedError(f"{quoted(path)} {found[0]}.", path=path, remedy=found[1]) if found else None
    )


def is_impostor(sample: Sample) -> bool:
    """Whether a file that no format claims should have been a checkpoint, going by its name."""
    is_flax = bool(foreign.FLAX_NAME.fullmatch(sample.name))
    if not (is_flax or sample.ends_with(*foreign.SUFFIXES, *foreign.VAGUE_SUFFIXES)):
        return False
    if diagnose(sample):
        return sample.size > 0 or not _is_beside_python(sample)
    if _is_of_another_kind(sample) and not sample.ends_with(*foreign.OWN_SUFFIXES):
        return False
    if (is_flax or sample.ends_with(".pth", ".pt", ".ckpt")) and _is_text(sample):
        return False  # Python's path files and page templates share these suffixes.
    if sample.ends_with(".msgpack"):  # Data of all kinds has this suffix.
        return not any(sample.head[:8]) or bool(_TRACES.search(sample.head))
    # CTranslate2, OpenVINO and others have a `model.bin` in a format of their own.
    return is_flax or sample.ends_with(*foreign.SUFFIXES) or _is_pytorch_model(sample)


def refusal(sample: Sample, *, is_expected: bool = False) -> SurefootError:
    """The error for a file that was wanted as a checkpoint, and that no format claims.

    It is damaged only on evidence that it was of a known format. `is_expected` is such evidence:
    an index or a library's folder has it in a place for one.
    """
    path = sample.store.locate(sample.name)
    if damage := evident_damage(sample):
        return damage
    is_expected |= bool(bundle.split(sample.name)[1])
    if _is_of_another_kind(sample):
        what = "is a pickle, an archive or a GGUF file, but not a checkpoint that Surefoot reads"
        remedy = "Unpickling can run code. If you trust it, load it with the library that wrote it."
    elif is_expected or _has_lost_its_start(sample):
        reason = f"{quoted(path)} is damaged: it does not start as a file of its format does."
        return DamagedError(reason, path=path, remedy=_EARLIER)
    else:
        what = "is not a checkpoint of any kind that Surefoot knows"
        remedy = "Pass a checkpoint or a folder of them, or use the library that wrote it."
    error = DamagedError if is_expected else UnknownFormatError
    return error(f"{quoted(path)} {what}.", path=path, remedy=remedy)


def _is_of_another_kind(sample: Sample) -> bool:
    return sample.head.startswith(_OTHER_CONTENTS) and sample.size > len(b"PK\x03\x04")


def _has_lost_its_start(sample: Sample) -> bool:
    """Its name belongs to one known format alone, or the rest of it shows such a format."""
    if sample.ends_with(*foreign.OWN_SUFFIXES) or _is_pytorch_model(sample):
        return True
    if not (sample.ends_with(*foreign.SUFFIXES) or foreign.FLAX_NAME.fullmatch(sample.name)):
        return False
    is_cut = sample.size < 8 and not sample.ends_with(".msgpack")
    if is_cut or not any(sample.head[:8]) or _TRACES.search(sample.head):
        return True
    with read_errors.explained(sample.store, sample.name):
        end = read_bytes(sample.store, sample.name, max(0, sample.size - _ZIP_END), _ZIP_END)
    return end.startswith(b"PK\5\6")


def _is_pytorch_model(sample: Sample) -> bool:
    return "pytorch_model" in foreign.stem(sample.name)


def _is_named_for_weights(sample: Sample) -> bool:
    return any(word in foreign.stem(sample.name).lower() for word in ("model", "optimizer"))


def _is_beside_python(sample: Sample) -> bool:
    return sample.store.parent()[1] in ("site-packages", "dist-packages")


def _is_text(sample: Sample) -> bool:
    return len(sample.head) > 2 and all(byte >= 32 or byte in b"\t\r\n" for byte in sample.head)
