"""PyTorch: `torch.save`, TorchScript and `torch.export`, and the checks that their loaders lack."""

from __future__ import annotations

import contextlib
import functools
import io
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from surefoot.errors import DamagedError, SurefootError
from surefoot.protection import calls, destinations, failures, patch, path_saver, sets
from surefoot.protection.session import session
from surefoot.protection.stage import recovery
from surefoot.storage import Store, file_kinds, open_file

_ZIP = b"PK\3\4"
_protect_saver = functools.partial(
    path_saver.protect_saver, lone_file=True, makes_folders=False, fails_as=RuntimeError
)


@patch.on_import("torch.serialization", protects="torch.save")
def _serialization(module: ModuleType) -> None:
    patch.intercept(module, "load", _load, "f")
    _protect_saver(module, "save", "f", saver="torch.save", accepts_file=True)


@patch.on_import("torch.jit._serialization", protects="torch.jit.save")
def _script_files(module: ModuleType) -> None:
    patch.intercept(module, "load", _load, "f")
    _protect_saver(module, "save", "f", saver="TorchScript")


@patch.on_import("torch.jit._script", protects="ScriptModule.save")
def _script_modules(module: ModuleType) -> None:
    for cls in (module.ScriptModule, module.RecursiveScriptModule):
        if "save" in vars(cls):  # With PYTORCH_JIT=0 both are empty.
            _protect_saver(cls, "save", "f", saver="TorchScript")


@patch.on_import("torch.export", protects="torch.export.save")
def _export(module: ModuleType) -> None:
    patch.intercept(module, "load", _load, "f")
    _protect_saver(module, "save", "f", saver="torch.export")


def _load(call: patch.Call) -> Any:
    return calls.load(call["f"], lambda: _load_checked(call))


def _load_checked(call: patch.Call) -> Any:
    """PyTorch ignores its zip's checksums. All other faults it finds itself, in obscure words."""
    source = recovery.readable(call["f"])
    stream = getattr(source, "base_stream", source)  # DCP lends a part of its shard.
    is_verified = sets.is_verified(stream.name if isinstance(stream, io.BufferedReader) else source)
    with _as_store(None if is_verified else source) as store:
        damage = store and _failed_checksum(store)
    if damage:
        try:
            session.report.stop(damage)
        except DamagedError as error:
            raise failures.also(error, RuntimeError("")) from None
    try:
        return call(f=source)
    except Exception as error:
        if isinstance(error, SurefootError) or not (damage := _explanation(source)):
            raise
        raise failures.also(damage, error) from error


@contextlib.contextmanager
def _as_store(source: Any) -> Iterator[Store | None]:
    """None for what cannot be read twice, or at all, which is PyTorch's to deal with."""
    with contextlib.ExitStack() as stack:
        store = None
        with contextlib.suppress(OSError, ValueError):
            if (text := destinations.local_text(source)) and not file_kinds.is_special(text):
                source = stack.enter_context(open(text, "rb"))
            if _can_be_read_twice(source):
                name = getattr(source, "name", None)
                name = name if isinstance(name, str) else f"<{type(source).__name__}>"
                store = stack.enter_context(open_file.as_store(source, name))
        yield store


def _can_be_read_twice(file: Any) -> bool:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        is_binary = callable(file.readinto) and not isinstance(file, io.TextIOBase)
        return bool(is_binary and file.seekable() and file.readable())
    return False


def _failed_checksum(store: Store) -> DamagedError | None:
    start = bytearray(4)
    store.read_into("", 0, start)
    if start != _ZIP:
        return None
    from surefoot.formats.archive import Archive

    try:
        archive = Archive(store, "")
    except DamagedError:
        return None  # PyTorch fails too, with the class of error that the script expects.
    except SurefootError as error:
        if isinstance(error, OSError):
            raise
        session.report.warn(f"{error.reason} It is loaded without a check of its checksums.")
        return None
    try:
        archive.verify()
    except DamagedError as error:
        return error
    return None


def _explanation(source: Any) -> DamagedError | None:
    """Why a file that PyTorch has refused is not a whole checkpoint, if it is not."""
    name = getattr(source, "name", None) if hasattr(source, "read") else source
    if not (text := destinations.local_text(name)):
        return None
    from surefoot.formats import foreign, unclaimed
    from surefoot.formats.base import Reference
    from surefoot.formats.pytorch import TORCH

    with contextlib.suppress(OSError, SurefootError):
        folder, name = os.path.split(destinations.absolute(text))
        store = session.disk.child(folder)
        if (info := store.stat(name)).is_folder or file_kinds.is_special(text):
            return None
        if damage := unclaimed.evident_damage(sample := foreign.sample_of(store, name, info.size)):
            return damage
        try:
            if sample.head.startswith(_ZIP) or TORCH.claims(sample):
                TORCH.open(Reference(TORCH, store, name, (name,)))
        except DamagedError as damage:
            return damage
    return None
