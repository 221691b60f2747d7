"""absl and argparse: flags that are accepted and then ignored."""

import difflib
import linecache
import os
import re
import sys
from collections.abc import Iterator, Sequence
from types import FrameType, ModuleType
from typing import Any

from surefoot._text import printable, quoted
from surefoot.errors import SurefootError
from surefoot.protection import patching
from surefoot.protection.hooks import known_flags
from surefoot.protection.session import session

_DESTINATION = re.compile(
    r"(.*_)?((model|train|training|out|output|save|log|job|work|run|export|checkpoints?|ckpt)"
    r"_?(dir|directory|folder)|(out|output|save|export)_?path)|output|out"
)
_PLACE = re.compile(r"(dir|directory|folder|path)$")
_PATH = re.compile(r"[/\\]|^[A-Za-z]:|^[.~]$")
_FLAG = re.compile(r"(--[A-Za-z][^=\s]*|-[A-Za-z][\w-]+)(?:=(.*))?", re.DOTALL)


@patching.on_import("absl.app", protects="flags that absl ignores")
def _absl(module: ModuleType) -> None:
    patching.intercept(module, "_run_main", _run_main, "main", "argv")


def _run_main(call: patching.Call) -> Any:
    argv, main = call["argv"], call["main"]
    if isinstance(argv, list):  # A parser of the script's own may return anything.
        flags = sys.modules["absl.flags"].FLAGS
        own = [
            flag
            for module, defined in flags.flags_by_module_dict().items()
            if not module.startswith(("absl.", "tensorflow."))
            for flag in defined
        ]
        unset = [f"--{flag.name}" for flag in own if not flag.present]
        source = getattr(getattr(main, "__code__", None), "co_filename", "")
        _check(argv[1:], [*unset, *session.unset_flags], source)
    return call()


def check_parser(parser: Any, given: Any, values: Any, ignored: Any, caller: FrameType) -> None:
    """Looks at what `parse_known_args` left over, which `caller` is free to ignore."""
    if "ipykernel" in sys.modules or not _is_the_scripts(caller):  # A kernel has flags of its own.
        return
    typed = {word.partition("=")[0] for word in (sys.argv if given is None else given)}
    unset = [
        max(action.option_strings, key=len)
        for action in parser._actions
        if action.option_strings
        and typed.isdisjoint(action.option_strings)
        and _is_default(getattr(values, action.dest, None), action.default)
    ]
    session.unset_flags.extend(unset)
    # A parser without --help only takes a first look, for a full one that is yet to be made.
    if parser.add_help:
        # Nor need it stop a caller that goes on to `parse_args`, which refuses for itself.
        is_last = "parse_args" not in caller.f_code.co_names
        _check(ignored, unset, caller.f_code.co_filename, may_stop=is_last)


def _is_default(value: object, default: object) -> bool:
    """`==` is no use on a default such as an array. argparse passes text through `type`."""
    if isinstance(value, (str, os.PathLike)) and isinstance(default, str):
        return os.path.normpath(value) == os.path.normpath(default)
    return value is None or value is default


def _is_the_scripts(frame: FrameType) -> bool:
    """Libraries, and `parse_args` itself, look at what was left over."""
    module = frame.f_globals.get("__name__", "")
    package = getattr(sys.modules["__main__"], "__package__", None)
    if module == "__main__" or (package and module.split(".")[0] == package.split(".")[0]):
        return True
    installed = re.search(r"(site|dist)-packages", frame.f_code.co_filename)
    standard = (os.path.join(os.path.dirname(os.__file__), ""), "<frozen ")
    return not installed and not frame.f_code.co_filename.startswith(standard)


def _flags_in(words: Sequence[object]) -> Iterator[tuple[str, str]]:
    texts = [word for word in words if isinstance(word, str)]
    for word, following in zip(texts, [*texts[1:], ""]):
        if word == "--":
            return
        if match := _FLAG.fullmatch(word):
            yield match[1], match[2] or ("" if following.startswith("-") else following)


def _is_understood(flag: str, source: str) -> bool:
    absl = getattr(sys.modules.get("absl.flags"), "FLAGS", ())
    name = flag.lstrip("-")
    if flag in known_flags.understood or name in absl or name.removeprefix("no") in absl:
        return True
    # The script may give it to a parser that it has not made yet.
    defined = rf"""add_argument\([^)]*["']{re.escape(flag)}["']"""
    after_dashes = "--" in sys.argv and flag in " ".join(sys.argv[sys.argv.index("--") :])
    return after_dashes or re.search(defined, "".join(linecache.getlines(source))) is not None


def _check(
    ignored: Sequence[object], unset: list[str], source: str, *, may_stop: bool = True
) -> None:
    places = [flag for flag in unset if _DESTINATION.fullmatch(flag.lstrip("-").replace("-", "_"))]
    for flag, value in _flags_in(ignored):
        if _is_understood(flag, source):
            continue
        problem = f"{printable(flag)} is not a flag of this script"
        is_path = value and (_PATH.search(value) or _PLACE.search(flag) or os.path.isdir(value))
        if may_stop and places and is_path:
            [meant] = difflib.get_close_matches(flag, places, n=1, cutoff=0)
            reason = f"{problem}, so {quoted(value)} would be ignored, and {meant} is not set."
            try:
                session.report.stop(SurefootError(reason, remedy=f"Did you mean {meant}?"))
            except SurefootError as error:  # A parser ends the script without a traceback.
                raise SystemExit(f"surefoot: {error}") from None
        else:
            close = difflib.get_close_matches(flag, unset, n=1, cutoff=0.8)
            hint = f" Did you mean {close[0]}?" if close else ""
            session.report.warn(f"{problem}, and may be ignored.{hint}")
