"""absl and argparse: flags that are accepted and then ignored.

A later parser may take what one has left over, so nothing stops while flags are parsed. The script
stops when it sets up its folder for checkpoints, if the flag that was to name it is still untaken.
"""

import atexit
import difflib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from types import FrameType, ModuleType
from typing import Any

from surefoot.errors import SurefootError
from surefoot.protection import destinations, patch
from surefoot.protection.hooks import known_flags
from surefoot.protection.session import session
from surefoot.runtime.wording import printable, quoted

_DESTINATION = re.compile(
    r"(.*_)?((model|train|training|out|output|save|log|job|work|run|export|checkpoints?|ckpt)"
    r"_?(dir|directory|folder)|(out|output|save|export)_?path)|output|out"
)
_FLAG = re.compile(r"(--[A-Za-z][^=\s]*|-[A-Za-z][\w-]+)(?:=(.*))?", re.DOTALL)


@patch.on_import("absl.app", protects="flags that absl ignores")
def _absl(module: ModuleType) -> None:
    patch.intercept(module, "_run_main", _run_main, "argv")


def _run_main(call: patch.Call) -> Any:
    if isinstance(argv := call["argv"], list):  # A parser of the script's own may return anything.
        flags = sys.modules["absl.flags"].FLAGS
        own = [
            flag
            for module, defined in flags.flags_by_module_dict().items()
            if not module.startswith(("absl.", "tensorflow."))
            for flag in defined
        ]
        _note(argv[1:], {f"--{flag.name}": flag.value for flag in own if not flag.present})
    return call()


def check_parser(parser: Any, given: Any, values: Any, ignored: Any, caller: FrameType) -> None:
    """Looks at what `parse_known_args` left over, which `caller` is free to ignore."""
    if "ipykernel" in sys.modules or not _is_the_scripts(caller):  # A kernel has flags of its own.
        return
    typed = {word.partition("=")[0] for word in (sys.argv if given is None else given)}
    unset = {
        max(action.option_strings, key=len): action.default
        for action in parser._actions
        if action.option_strings
        and typed.isdisjoint(action.option_strings)
        and _is_default(getattr(values, action.dest, None), action.default)
    }
    _note(ignored, unset)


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


def _is_understood(flag: str) -> bool:
    absl = getattr(sys.modules.get("absl.flags"), "FLAGS", ())
    name = flag.lstrip("-")
    if flag in known_flags.understood or name in absl or name.removeprefix("no") in absl:
        return True
    return "--" in sys.argv and flag in " ".join(sys.argv[sys.argv.index("--") :])


def _is_destination(flag: str) -> bool:
    return bool(_DESTINATION.fullmatch(flag.lstrip("-").replace("-", "_")))


def _note(ignored: Sequence[object], unset: dict[str, object]) -> None:
    """`unset` has the defaults of the flags that the parser knows, and was not given."""
    places = list(filter(_is_destination, unset))
    for flag, value in _flags_in(ignored):
        if _is_understood(flag):
            continue
        meant = difflib.get_close_matches(flag, list(unset), n=1, cutoff=0.8)
        if places and _is_destination(flag):
            meant = difflib.get_close_matches(flag, places, n=1, cutoff=0)
        if not meant:
            atexit.register(_warn, flag, "")  # Only then is it certain that no parser takes it.
            continue
        _warn(flag, f" Did you mean {meant[0]}?")
        if value and meant[0] in places:
            known_flags.suspects[flag] = value, meant[0], unset[meant[0]]


def _warn(flag: str, hint: str) -> None:
    if not _is_understood(flag):
        session.report.warn(f"No parser has taken {printable(flag)}, so it may be ignored.{hint}")


def run_folder(path: Any) -> Any:
    """`destinations.run_folder`, for a manager or a callback, which is made before training."""
    for flag in list(known_flags.suspects):
        _stop_unless_understood(flag)
    return destinations.run_folder(path)


def before_making(folder: object) -> None:
    """The script is about to make a folder, which may be the one that it was not meant to use."""
    for flag, (_, _, default) in list(known_flags.suspects.items()):
        made, unwanted = destinations.local_text(folder), destinations.local_text(default)
        if made and unwanted and os.path.abspath(made) == os.path.abspath(unwanted):
            _stop_unless_understood(flag)


def _stop_unless_understood(flag: str) -> None:
    value, meant, _ = known_flags.suspects.pop(flag)
    if _is_understood(flag):
        return
    reason = (
        f"{printable(flag)} is not a flag of this script, so {quoted(value)} would be ignored, "
        f"and {meant} is not set."
    )
    try:
        session.report.stop(SurefootError(reason, remedy=f"Did you mean {meant}?"))
    except SurefootError as error:  # A parser ends the script without a traceback.
        raise SystemExit(f"surefoot: {error}") from None
