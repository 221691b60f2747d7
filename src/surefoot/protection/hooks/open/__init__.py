"""The hook on `open`. Every protected process loads this module, so it only sorts the calls.

`routing` takes those that may matter. A checkpoint that is being rewritten goes to `rewriting`, and
a log that is held to `logs`. Both write to a hidden file, which `diversions` passes off as the real
one.
"""

from __future__ import annotations

import builtins
import io
import os
import sys

from surefoot.protection import importing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_PICKLES = (".pkl", ".pickle", ".joblib")
SUFFIXES = (
    *(".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".npy", ".npz", ".zip", ".h5", ".hdf5"),
    *(".keras", ".msgpack", ".onnx", ".pb", ".tflite", ".gguf", ".ubj", ".eqx", ".nemo"),
    *(".pdparams", ".pdopt", ".model", ".weights", ".dill", ".sav", *_PICKLES),
    *(".pth.tar", ".pt.tar", ".ckpt.tar", ".pt.gz", ".pth.gz", ".npy.gz"),
    *(suffix + packing for suffix in _PICKLES for packing in (".gz", ".bz2", ".xz", ".z")),
)
_WINDOWS = sys.platform == "win32"

# What is being written to a hidden file, by the last part of the path that it is meant for.
diverted: dict[str, list[Any]] = {}


class Replacement:
    """Takes a built-in function's place. A Python function would turn into a method in a class."""

    def __init__(self, original: Callable[..., Any], home: str) -> None:
        self.__wrapped__, self.__module__, self.__doc__ = original, home, original.__doc__
        self.__name__ = self.__qualname__ = original.__name__
        importing.replacements[id(original)] = self  # type: ignore[assignment]
        # Before Python 3.11, pathlib keeps its copies in a class.
        accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)
        if getattr(accessor, self.__name__, None) is original:
            setattr(accessor, self.__name__, self)

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


class _Open(Replacement):
    _route: Callable[..., Any] | None = None

    def __call__(self, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        if type(mode) is str and ("b" in mode or diverted or (_WINDOWS and "a" in mode)):
            if type(file) is not str and hasattr(file, "__fspath__"):
                file = os.fspath(file)
            if isinstance(file, (str, bytes)):
                name = file if isinstance(file, str) else os.fsdecode(file)
                is_checkpoint = "b" in mode and name.endswith(SUFFIXES)
                matters = is_checkpoint or diverted or (_WINDOWS and "a" in mode)
                if matters and (route := self._route or self._load()):
                    try:
                        plain = self.__wrapped__
                        opened = route(plain, file, name, is_checkpoint, mode, args, kwargs)
                        return plain(file, mode, *args, **kwargs) if opened is None else opened
                    except OSError as error:
                        from surefoot.protection import outage

                        caller = sys._getframe(1)
                        if not (is_checkpoint and outage.is_worth_waiting(error, caller)):
                            raise
                    from surefoot.protection.hooks.open import waiting

                    return waiting.open_again(name, mode, lambda: self(file, mode, *args, **kwargs))
        return self.__wrapped__(file, mode, *args, **kwargs)

    def _load(self) -> Callable[..., Any] | None:
        try:
            from surefoot.protection.hooks.open.routing import route
        except (ImportError, AttributeError):
            # Python is finalizing, or a module of the script's hides one of the standard library.
            return None
        self._route = route
        return route


def install() -> None:
    builtins.open = io.open = _Open(io.open, "io")
