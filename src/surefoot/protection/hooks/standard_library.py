"""The standard library. Nearly every script imports it, so its hooks load only when called."""

from __future__ import annotations

import sys

from surefoot.protection import import_hook
from surefoot.protection.hooks import known_flags, listing
from surefoot.protection.hooks import open as open_hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any


def install() -> None:
    import_hook.after("shutil", _shutil)
    import_hook.after("argparse", _argparse)
    import_hook.after("pathlib", lambda module: _replace(module.Path, "mkdir", _make_folders))
    import_hook.after("os", lambda module: _replace(module, "makedirs", _make_folders))
    import_hook.after("multiprocessing.queues", _queues)


def _shutil(module: ModuleType) -> None:
    _replace(module, "rmtree", _rmtree)
    _replace(module, "copyfile", _copyfile)


def _argparse(module: ModuleType) -> None:
    _replace(module.ArgumentParser, "parse_known_args", _parse_known_args)


def _queues(module: ModuleType) -> None:
    _replace(module.SimpleQueue, "put", _put)


def _replace(owner: Any, name: str, around: Callable[..., Any]) -> None:
    import functools  # Both modules have imported it.

    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, hooked)
    import_hook.replacements[id(original)] = hooked


def _rmtree(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with listing.Unfiltered():
        try:
            from surefoot.protection import patch
            from surefoot.protection.hooks import shutil
        except ImportError:  # Nothing can be imported once Python is finalizing.
            return original(*args, **kwargs)
        return patch.call_through(shutil.rmtree, original, args, kwargs)


def _copyfile(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if "surefoot.protection.stage.transaction" not in sys.modules:  # No save can be waiting.
        return original(*args, **kwargs)
    from surefoot.protection import patch
    from surefoot.protection.hooks import shutil

    return patch.call_through(shutil.copyfile, original, args, kwargs)


def _make_folders(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Most functions that save begin by making their folder."""
    if known_flags.suspects and args:
        from surefoot.protection.hooks import flags

        flags.before_making(args[0])
    try:
        return original(*args, **kwargs)
    except (FileExistsError, FileNotFoundError, NotADirectoryError, PermissionError):
        raise
    except OSError as error:
        from surefoot.protection import outage

        if not outage.is_worth_waiting(error, sys._getframe(2)):
            raise
        path = error.filename
    return outage.outlast(path, lambda: original(*args, **kwargs))


def _put(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A pool's worker hands in its result so, and `with Pool()` may then end it by a signal."""
    if open_hook.diverted:
        from surefoot.protection.hooks.open import diversions

        diversions.reveal_this_threads()
    return original(*args, **kwargs)


def _parse_known_args(original: Callable[..., Any], parser: Any, *args: Any, **kwargs: Any) -> Any:
    values, ignored = original(parser, *args, **kwargs)
    given = args[0] if args else kwargs.get("args")
    taken = (word for word in (sys.argv if given is None else given) if word not in ignored)
    known_flags.understood.update(str(word).partition("=")[0] for word in taken)
    caller = sys._getframe(2)
    if ignored and caller.f_globals.get("__name__") != "argparse":  # `parse_args` refuses them.
        from surefoot.protection.hooks import flags

        flags.check_parser(parser, given, values, ignored, caller)
    return values, ignored
