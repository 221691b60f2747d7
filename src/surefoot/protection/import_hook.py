"""Calls back as a module is imported, and keeps a fork from leaving an import stuck.

Every protected process loads this at start-up, so it imports nothing that Python has not. `wrapt`
does the same job, but importing it takes longer than starting Python five times.
"""

from __future__ import annotations

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# Each replacement keeps its original alive, so the original's id stays a valid key.
replacements: dict[int, Callable[..., Any]] = {}


class Replacement:
    """Takes a built-in function's place. A Python function would turn into a method in a class."""

    def __init__(self, original: Callable[..., Any], home: str) -> None:
        self.__wrapped__, self.__module__, self.__doc__ = original, home, original.__doc__
        self.__name__ = self.__qualname__ = original.__name__
        replacements[id(original)] = self  # type: ignore[assignment]
        # Before Python 3.11, pathlib keeps its copies in a class.
        accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)
        if getattr(accessor, self.__name__, None) is original:
            setattr(accessor, self.__name__, self)
        abilities = (os.supports_dir_fd, os.supports_effective_ids, os.supports_fd)
        for functions in (*abilities, os.supports_follow_symlinks):
            if original in functions:
                functions.add(self)  # type: ignore[arg-type]

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def before(name: str, callback: Callable[[], None]) -> None:
    """Calls back before the module's code runs, or at once if it has."""
    if sys.modules.get(name):
        callback()
    else:
        _FINDER.watch(name).before.append(callback)


def after(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls back as the module's code ends, before another can copy a name from it, or at once."""
    if (module := sys.modules.get(name)) and name not in _FINDER.running:
        callback(module)
    else:
        _FINDER.watch(name).after.append(callback)


def replace_copies() -> None:
    """A library that was imported before its hook has handed out copies of what that replaced."""
    for key, module in list(sys.modules.items()) if replacements else ():
        # The import system itself calls the originals in `_io` and `posix`.
        # `isinstance` would believe a library of cffi's, which poses as a module.
        if issubclass(type(module), type(sys)) and key not in sys.builtin_module_names:
            namespace = object.__getattribute__(module, "__dict__")  # `vars` wakes lazy modules.
            for name, value in list(namespace.items()):
                if id(value) in replacements:
                    setattr(module, name, replacements[id(value)])


class _Callbacks:
    def __init__(self) -> None:
        self.before: list[Callable[[], None]] = []
        self.after: list[Callable[[ModuleType], None]] = []


class _Finder:
    """It finds nothing itself, and wraps the loader that the other finders give."""

    def __init__(self) -> None:
        self.watched: dict[str, _Callbacks] = {}
        self.running: set[str] = set()
        self._asking: set[str] = set()  # Python's import lock keeps other threads out meanwhile.

    def watch(self, name: str) -> _Callbacks:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        return self.watched.setdefault(name, _Callbacks())

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.watched or name in self._asking:
            return None
        self._asking.add(name)  # Another library's finder may ask this one in turn.
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            spec = next(
                filter(None, (each.find_spec(name, path, target) for each in finders)), None
            )
        finally:
            self._asking.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, name)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, name: str) -> None:
        self._loader, self._name = loader, name

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ and getattr(module, "__loader__", None) is self:
            module.__loader__ = module.__spec__.loader = self._loader
        callbacks = _FINDER.watched[self._name]
        _FINDER.running.add(self._name)
        try:
            while callbacks.before:
                callbacks.before.pop(0)()
            self._loader.exec_module(module)
        finally:
            _FINDER.running.discard(self._name)
        while callbacks.after:
            callbacks.after.pop(0)(module)


_FINDER = _Finder()


def _forget_others_imports() -> None:
    """Runs in a forked child, which would wait for ever for an import that another thread began.

    Hooks import as they are first used, on any thread, where plain Python imports nothing. Such an
    import is forgotten, so that the child can begin it again. The script's own are left alone.
    """
    locks = getattr(sys.modules["_frozen_importlib"], "_module_locks", {})
    in_hooks = set()  # the threads; a module's lock comes after that of the module that imports it
    for name, reference in list(locks.items()):
        if (lock := reference()) is None or lock.owner == _thread.get_ident():
            continue
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if lock.owner in in_hooks or not spec or _is_for_hooks(spec):
            del locks[name]
            if getattr(spec, "_initializing", False):
                in_hooks.add(lock.owner)
                # A package that is imported again would lack the parts that it has already.
                for part in [each for each in sys.modules if f"{each}.".startswith(f"{name}.")]:
                    del sys.modules[part]


def _is_for_hooks(spec: ModuleSpec) -> bool:
    """Hooks import Surefoot, psutil and the standard library. All else comes by way of those."""
    origin = spec.origin or ""
    is_standard = origin.startswith(os.path.dirname(os.__file__)) and "-packages" not in origin
    is_built_in = origin in ("built-in", "frozen")
    return is_standard or is_built_in or spec.name.partition(".")[0] in ("surefoot", "psutil")


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_others_imports)
