"""TensorFlow's `checkpoint` file, read as people leave it.

It may be UTF-8, UTF-16 or Windows-1252, with any line endings and unescaped backslashes. The
encoding is told from the file's start, so a file that opens with a comment in letters beyond ASCII
can be misread, and then counts as broken.
"""

import codecs
import logging
import math
import re
from typing import NamedTuple

import charset_normalizer
from google.protobuf import text_encoding, text_format

from surefoot.codec import protos
from surefoot.codec.wire import MalformedError
from surefoot.runtime.wording import printable

# A save reads this file on its own thread, which must take no lock of `logging`: a signal handler
# may be waiting for the save while the script holds one. The library logs only for debugging.
logging.getLogger("charset_normalizer").disabled = True

NAME = "checkpoint"
MAX_SIZE = 16 << 20

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_FIRST_FIELD = "model_checkpoint_path:"
_COMMENT_OR_STRING = re.compile(r"""#.*|"((?:[^"\\\n]|\\.)*)"|'((?:[^'\\\n]|\\.)*)'|["'].*""")
_ESCAPE = re.compile(rb"""\\(?:([\\"'])|([0-3][0-7][0-7])|x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|)""")
# People name one of a checkpoint's files, where its prefix belongs.
_ONE_FILE = re.compile(r"(?<=.)\.(index|meta|data-\d{5}-of-\d{5})$")


class StateFile(NamedTuple):
    latest: str
    all: tuple[str, ...] = ()  # oldest first


def render(prefixes: list[str]) -> bytes:
    """Names the last of `prefixes` as the latest.

    It has no timestamps: with them, TensorFlow's `CheckpointManager` would delete what it lists.
    """
    lines = [f"model_checkpoint_path: {_literal(prefixes[-1])}\n"]
    lines += [f"all_model_checkpoint_paths: {_literal(prefix)}\n" for prefix in prefixes]
    return "".join(lines).encode()


def parse(data: bytes) -> StateFile:
    text = _COMMENT_OR_STRING.sub(_properly_escaped, "\n".join(re.split("\r\n?", _decode(data))))
    state = protos.checkpoint.CheckpointState()
    try:
        text_format.Merge(text, state, allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise MalformedError(f"it does not parse ({printable(error)[:200]})") from None
    listed = tuple(state.all_model_checkpoint_paths)
    if not (state.model_checkpoint_path or listed):
        raise MalformedError("it names no checkpoint" if text.strip() else "it is empty")
    return StateFile(_ONE_FILE.sub("", state.model_checkpoint_path or listed[-1]), listed)


def parse_as_tensorflow(data: bytes) -> StateFile:
    """Refuses, naming the cause, what `parse` forgives and TensorFlow does not."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data[:2]:
        raise MalformedError("it is saved as UTF-16, which TensorFlow cannot read")
    if data.startswith(codecs.BOM_UTF8):
        raise MalformedError("it starts with a byte order mark, which TensorFlow cannot read")
    state = protos.checkpoint.CheckpointState()
    try:
        text_format.Merge(data.decode(), state)
    except UnicodeDecodeError:
        raise MalformedError("it is not UTF-8, so TensorFlow cannot read it") from None
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise MalformedError(f"TensorFlow cannot parse it ({printable(error)[:200]})") from None
    if not state.model_checkpoint_path:
        raise MalformedError("it has no model_checkpoint_path")
    return StateFile(state.model_checkpoint_path, tuple(state.all_model_checkpoint_paths))


def resembles(start: bytes) -> bool:
    """Whether a file that begins so is a state file, if perhaps a torn, blank or damaged one."""
    lines = re.sub(rb"[\0 \t\xef\xbb\xbf\xfe\xff]", b"", start).split()
    has_field = any(re.match(rb"#*(all_)?model_checkpoint_paths?(:|$)", line) for line in lines)
    return has_field or b"model_checkpoint_path".startswith(b"".join(lines))


def base_name(path: str) -> str:
    """The last part of a path, whichever system wrote it."""
    return re.split(r"[/\\]|^[A-Za-z]:", path)[-1]


def _decode(data: bytes) -> str:
    if data and not data.strip(b"\0"):
        raise MalformedError("it holds only zero bytes, as after a power cut")
    # Paths are not prose, so the reading is judged by the first field's name alone.
    reading = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=len(_FIRST_FIELD), threshold=math.inf, cp_isolation=_ENCODINGS
    ).best()
    if reading is None:
        raise MalformedError("it is not UTF-8, UTF-16 or Windows-1252")
    return str(reading).rstrip("\0\x1a")


def _properly_escaped(match: re.Match[str]) -> str:
    body = match[1] if match[1] is not None else match[2]
    return match[0] if body is None else _literal(_meaning(body))


def _meaning(body: str) -> str:
    """Undoes escapes, unless the backslashes are evidently a Windows path's own."""
    if "\\" not in body or re.match(r"[A-Za-z]:\\[^\\]", body):
        return body
    try:
        text = _ESCAPE.sub(_unescape, body.encode()).decode()
    except ValueError:
        return body
    return body if re.search(r"[\x00-\x1f]", text) else text


def _unescape(match: re.Match[bytes]) -> bytes:
    itself, octal, hexadecimal, code_point = match.groups()
    if itself:
        return itself
    if octal or hexadecimal:
        return bytes([int(octal, 8) if octal else int(hexadecimal, 16)])
    if code_point:
        return chr(int(code_point, 16)).encode()
    raise ValueError("not an escape that a path would hold")


def _literal(text: str) -> str:
    return f'"{text_encoding.CEscape(text.encode("utf-8", "replace"), False)}"'
