"""Changes a library's module when the script imports it, and never imports one itself."""

import functools
import importlib.machinery
import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from surefoot.protection import import_hook
from surefoot.protection.session import Hook, session
from surefoot.runtime.wording import cause


def on_import(*modules: str, protects: str) -> Callable[[Hook], Hook]:
    def register(hook: Hook) -> Hook:
        for module in modules:
            session.hooks.setdefault(module, []).append((protects, hook))
        return hook

    return register


def start() -> None:
    """Puts to work the hooks that have been registered since the last call."""
    for name, hooks in list(session.hooks.items()):
        for protects, hook in hooks:
            if (name, hook) not in session.started_hooks:
                session.started_hooks.add((name, hook))
                import_hook.after(name, functools.partial(_apply, name, protects, hook))


def _apply(name: str, protects: str, hook: Hook, module: ModuleType) -> None:
    try:
        hook(module)
    except (AttributeError, ImportError, LookupError, TypeError, ValueError) as error:
        library = name.partition(".")[0]
        session.report.unhooked(
            library, f"is not one that Surefoot knows ({cause(error)})", protects
        )


def replace(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Calls to `owner.name` become `around(original, ...)`."""
    original = getattr(owner, name)

    def hooked(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    _install(owner, name, hooked)


def _install(owner: Any, name: str, hooked: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.update_wrapper(hooked, original))
    if isinstance(owner, ModuleType):
        import_hook.replacements[id(original)] = hooked


class Call:
    """One call to a hooked function, whose arguments can be read and changed by name."""

    def __init__(self, function: Callable[..., Any], bound: inspect.BoundArguments) -> None:
        self._function, self._bound = function, bound

    def __getitem__(self, name: str) -> Any:
        """None if it was not given."""
        return self._bound.arguments.get(name, self._bound.kwargs.get(name))

    def is_given(self, name: str) -> bool:
        return name in self._bound.arguments or name in self._bound.kwargs

    def __call__(self, **changes: Any) -> Any:
        bound = self._bound.signature.bind(*self._bound.args, **self._bound.kwargs)
        bound.arguments.update(changes)
        return self._function(*bound.args, **bound.kwargs)


_signature = functools.cache(inspect.signature)


def call_through(
    around: Callable[[Call], Any], original: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Arguments that do not fit go to `original`, for it to refuse in its own words."""
    try:
        bound = _signature(original).bind(*args, **kwargs)
    except TypeError:
        bound = None
    return around(Call(original, bound)) if bound else original(*args, **kwargs)


def intercept(owner: Any, name: str, around: Callable[[Call], Any], *needs: str) -> None:
    """Like `replace`, for a function that has the parameters `needs`."""
    original = getattr(owner, name)
    if missing := set(needs) - set(_signature(original).parameters):
        raise LookupError(f"{name} has no parameter {min(missing)}")

    def hooked(*args: Any, **kwargs: Any) -> Any:
        return call_through(around, original, args, kwargs)

    _install(owner, name, hooked)


def map_argument(owner: Any, name: str, parameter: str, change: Callable[[Any], Any]) -> None:
    def around(call: Call) -> Any:
        given = call[parameter]
        changed = change(given)
        return call() if changed is given else call(**{parameter: changed})

    intercept(owner, name, around, parameter)


def require_modules(package: ModuleType) -> None:
    """Says what goes unprotected because this version of `package` lacks a hooked module."""
    for name, hooks in session.hooks.items():
        first, *rest = name.split(".")
        if first == package.__name__ and rest and name not in sys.modules:
            *folders, last = rest
            places = [os.path.join(root, *folders) for root in package.__path__]
            if not importlib.machinery.PathFinder.find_spec(last, places):
                what = "; ".join(protects for protects, _ in hooks)
                session.report.unhooked(first, f"has no {name}", what)
