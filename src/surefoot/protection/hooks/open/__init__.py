"""The hook on `open`. Every protected process loads this module, so it only sorts the calls.

`router` takes those that may matter. A checkpoint that is being rewritten goes to `rewrites`, and
a log that is held to `logs`. Both write to a hidden file, which `diversions` passes off as the real
one.
"""

from __future__ import annotations

import builtins
import io
import os
import sys

from surefoot.protection.import_hook import Replacement

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_PICKLES = (".pkl", ".pickle", ".joblib")
SUFFIXES = (
    *(".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".npy", ".npz", ".zip", ".h5", ".hdf5"),
    *(".keras", ".msgpack", ".onnx", ".pb", ".tflite", ".gguf", ".ubj", ".eqx", ".nemo"),
    *(".pdparams", ".pdopt", ".model", ".weights", ".th", ".dill", ".sav", *_PICKLES),
    *(".pth.tar", ".pt.tar", ".ckpt.tar", ".pt.gz", ".pth.gz", ".npy.gz"),
    *(suffix + packing for suffix in _PICKLES for packing in (".gz", ".bz2", ".xz", ".z")),
)
_WINDOWS = sys.platform == "win32"

# What is being written to a hidden file, by the last part of the path that it is meant for.
diverted: dict[str, list[Any]] = {}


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
                        from surefoot.protection import half_saved, outage

                        caller = sys._getframe(1)
                        if not (is_checkpoint and outage.is_worth_waiting(error, caller)):
                            if not (is_checkpoint and "r" in mode):
                                raise
                            with half_saved.explaining(os.path.abspath(name)):
                                raise
                    from surefoot.protection import calls

                    return calls.open_again(name, mode, lambda: self(file, mode, *args, **kwargs))
        return self.__wrapped__(file, mode, *args, **kwargs)

    def _load(self) -> Callable[..., Any] | None:
        try:
            from surefoot.protection.hooks.open.router import route
        except (ImportError, AttributeError):
            # Python is finalizing, or a module of the script's hides one of the standard library.
            return None
        self._route = route
        return route


def install() -> None:
    builtins.open = io.open = _Open(io.open, "io")
