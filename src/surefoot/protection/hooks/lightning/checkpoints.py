"""How Lightning and Fabric save, link, delete and load their checkpoints.

For a damaged `"last"`, rank 0 picks the most recently written file that verifies, and `fit` passes
over those with weights only. In a sharded folder, only the part that `torch.distributed.checkpoint`
writes is a set.
"""

from __future__ import annotations

import contextlib
import inspect
import io
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from surefoot.codec.wire import UnknownFormatError
from surefoot.errors import DamagedError, SurefootError
from surefoot.protection import calls, destinations, disposal, failures, patch, path_saver
from surefoot.protection.session import session
from surefoot.protection.stage import recovery, transaction
from surefoot.runtime.wording import quoted

if TYPE_CHECKING:
    from surefoot.catalog.entries import Entry

_WANTS_LAST = "_surefoot_wants_last"  # an attribute of a Trainer


def in_fabric(module: str) -> tuple[str, str]:
    return f"lightning.fabric.{module}", f"lightning_fabric.{module}"


def in_trainer(module: str) -> tuple[str, str]:
    return f"lightning.pytorch.{module}", f"pytorch_lightning.{module}"


@patch.on_import(*in_fabric("utilities.cloud_io"), protects="Lightning's checkpoints")
def _cloud_io(module: ModuleType) -> None:
    patch.intercept(module, "_atomic_save", _save, "checkpoint", "filepath")
    patch.intercept(module, "_load", _load, "path_or_url")


@patch.on_import(*in_fabric("plugins.io.torch_io"), protects="Lightning's use of held files")
def _torch_io(module: ModuleType) -> None:
    patch.map_argument(module.TorchCheckpointIO, "load_checkpoint", "path", _readable)
    patch.intercept(module.TorchCheckpointIO, "save_checkpoint", _save_with_folder, "path")
    patch.intercept(module.TorchCheckpointIO, "remove_checkpoint", _remove, "path")


@patch.on_import(*in_trainer("plugins.io.async_plugin"), protects="AsyncCheckpointIO's pruning")
def _async_plugin(module: ModuleType) -> None:
    patch.replace(module.AsyncCheckpointIO, "remove_checkpoint", _remove_after_saves)


@patch.on_import(*in_trainer("callbacks.model_checkpoint"), protects="ModelCheckpoint")
def _model_checkpoint(module: ModuleType) -> None:
    callback = module.ModelCheckpoint
    patch.intercept(callback, "_find_last_checkpoints", _note_search, "trainer")
    if hasattr(callback, "_link_checkpoint"):  # Releases before 2.1 make no links.
        patch.intercept(callback, "_remove_checkpoint", _relink_first, "trainer", "filepath")
        patch.intercept(callback, "_link_checkpoint", _link_on_rank_0, "filepath", "linkpath")
        callback._link_checkpoint = staticmethod(callback._link_checkpoint)


@patch.on_import(
    *in_trainer("trainer.connectors.checkpoint_connector"), protects='ckpt_path="last"'
)
def _connector(module: ModuleType) -> None:
    patch.intercept(module._CheckpointConnector, "resume_start", _resume, "checkpoint_path")
    patch.intercept(module._CheckpointConnector, "_select_ckpt_path", _forget_search)


def model_checkpoints(trainer: Any) -> list[Any]:
    return [each for each in trainer.checkpoint_callbacks if hasattr(each, "save_last")]


def local_path(path: object) -> str | None:
    """Where fsspec would go, which expands `~`. None for a URL or a chain of them."""
    text = destinations.local_text(path)
    return destinations.absolute(os.path.expanduser(text)) if text and "::" not in text else None


def _save_with_folder(call: patch.Call) -> Any:
    if not (path := local_path(call["path"])):
        return call()

    def attempt() -> Any:
        with failures.as_save_error(path):
            session.disk.require_mount(path)  # Lightning would make its folder on the bare disk.
            session.disk.make_folders(os.path.dirname(path))
        return call()

    return calls.save(path, attempt, lambda other: call(path=other))


def _save(call: patch.Call) -> Any:
    """Lightning's own way leads through the temporary folder, and swallows a refusal."""
    if not (path := local_path(call["filepath"])):
        return call()
    # Through a buffer, as in Lightning: PyTorch would record a file's name, and hide its errors.
    sys.modules["torch"].save(call["checkpoint"], buffer := io.BytesIO())

    def write(path: str) -> None:
        with open(path, "wb") as file:
            file.write(buffer.getbuffer())

    with failures.as_save_error(path):
        is_link = session.disk.is_link(path)
    if is_link:  # Lightning replaces the link, and spares the checkpoint that it leads to.
        with transaction.staged(path, lone_file=True) as stage:
            write(stage.staged(stage.subject))
        session.report.saved("Lightning")
    else:
        writer = patch.Call(write, inspect.signature(write).bind(path))
        path_saver.save(writer, "path", saver="Lightning", lone_file=True)


def _remove(call: patch.Call) -> Any:
    disk, path = session.disk, local_path(call["path"])
    if not path or disk.is_link(path) or disk.is_folder(path):
        return call()
    with session.backlog.lock:
        transaction.withdraw(path)
    return disposal.delete(path)


def _remove_after_saves(remove: Callable[..., None], plugin: Any, *args: Any, **kw: Any) -> None:
    """The plugin would delete the old checkpoint while its thread has yet to write the new."""

    def remove_unless_failed() -> None:
        try:
            if not plugin._error:
                remove(plugin, *args, **kw)
        except Exception as error:
            plugin._error = error  # The plugin raises it at its next call.

    if plugin._executor:
        plugin._executor.submit(remove_unless_failed)
    else:
        remove_unless_failed()


def _link(checkpoint: str, link: str) -> None:
    """Moves the link in one step. Where links are forbidden it is a copy, as in Lightning."""
    with transaction.staged(link, lone_file=True) as stage:
        new = stage.staged(stage.subject)
        try:
            os.symlink(os.path.relpath(checkpoint, os.path.dirname(link)), new)
        except OSError:
            shutil.copy(checkpoint, new)
        else:
            session.disk.rename(new, link, flush=True)


def _link_on_rank_0(call: patch.Call) -> Any:
    trainer, checkpoint, link = (
        call["trainer"],
        local_path(call["filepath"]),
        local_path(call["linkpath"]),
    )
    if not (trainer.is_global_zero and checkpoint and link) or checkpoint == link:
        return call()
    if session.disk.is_real_folder(link):
        return call()
    _link(checkpoint, link)
    return trainer.strategy.barrier()


def _relink_first(call: patch.Call) -> Any:
    """ModelCheckpoint deletes what `last.ckpt` leads to, and only then moves the link on."""
    callback, doomed = call["self"], local_path(call["filepath"])
    link, newest = local_path(callback.last_model_path), local_path(callback._last_checkpoint_saved)
    if not (call["trainer"].is_global_zero and doomed and link and newest) or link == doomed:
        return call()
    if session.disk.is_link(link) and os.path.realpath(link) == os.path.realpath(doomed):
        _link(newest, link)
    return call()


def _readable(path: Any) -> Any:
    whole = local_path(path)
    return found if whole and (found := recovery.readable(whole)) != whole else path


def _load(call: patch.Call) -> Any:
    """Protected `torch.load` finds the damage, and this adds the way out."""
    given = _readable(call["path_or_url"])
    try:
        return call(path_or_url=given)
    except DamagedError as damage:
        good = None
        if path := local_path(given):
            with contextlib.suppress(OSError):  # The damage is what the script needs to hear of.
                beside = checkpoints_in([os.path.dirname(path)], os.path.splitext(path)[1])
                good, _ = newest_good(beside)
        if not good:
            raise
        remedy = f"The newest good checkpoint beside it is {quoted(good)}."
        raise failures.also(DamagedError(damage.reason, path=path, remedy=remedy), damage) from None


def _verify(path: str) -> None:
    """Raises `DamagedError` or `UnknownFormatError`."""
    from surefoot.catalog.lookup import resolve
    from surefoot.formats.base import Reference

    with recovery.as_path_error(path, unless_refused=True):
        if not (info := session.disk.find(path)) or info.is_folder:
            return
        try:
            if isinstance(found := resolve(path), Reference):
                found.open().verify()
        except SurefootError as error:  # Of what Surefoot cannot read, Lightning is the judge.
            if isinstance(error, (DamagedError, UnknownFormatError, OSError)):
                raise


def checkpoints_in(folders: Iterable[str], suffix: str) -> list[Entry]:
    """Lightning's, and what may have been. They are in its order, which is by time."""
    from surefoot.catalog.scan import Catalog

    found: list[Entry] = []
    for folder in folders:
        catalog = Catalog(session.disk.child(folder))
        entries = catalog.others(catalog.scan(indexes=False, activity=False))
        found += [e for e in entries if e.reference.format.name == "torch" or e.error]
    found = [entry for entry in found if entry.prefix.endswith(suffix)]
    return sorted(found, key=lambda entry: (entry.modified, entry.about.step))


def newest_good(entries: list[Entry]) -> tuple[str | None, list[DamagedError]]:
    from surefoot.catalog.scan import Catalog

    def verify_as_torchs(path: str) -> None:
        try:
            _verify(path)
        except UnknownFormatError as unknown:
            raise DamagedError(unknown.reason, path=path) from None

    found, damaged = Catalog.newest_among([entry.path for entry in entries], verify_as_torchs)
    return found and found[0], list(damaged.values())


def _note_search(call: patch.Call) -> Any:
    setattr(call["trainer"], _WANTS_LAST, True)
    if not (folder := local_path(call["self"].dirpath)):
        return call()

    def search() -> Any:
        with recovery.as_path_error(folder, unless_refused=True):
            session.disk.find(folder)  # Lightning takes a folder that is out for an empty one.
        return call()

    return calls.load(folder, search)


def _forget_search(call: patch.Call) -> Any:
    """An earlier call may have failed before it resumed, and this one may name its checkpoint."""
    vars(call["self"].trainer).pop(_WANTS_LAST, None)
    return call()


def _resume(call: patch.Call) -> Any:
    """Lightning picks "last" before the ranks have met. Here they have, so rank 0 can decide."""
    trainer = call["self"].trainer
    if not vars(trainer).pop(_WANTS_LAST, False):
        return call()
    instead: str | SurefootError | None = None
    if trainer.is_global_zero:
        try:
            instead = _instead_of(call["checkpoint_path"], trainer)
        except SurefootError as error:
            instead = error
    if isinstance(instead := trainer.strategy.broadcast(instead), SurefootError):
        raise instead
    return call(checkpoint_path=instead) if instead else call()


def _instead_of(picked: Any, trainer: Any) -> str | None:
    """The checkpoint to resume from, unless it is the one that Lightning has picked."""
    last = local_path(picked)
    if picked and not last:
        return None
    callbacks = model_checkpoints(trainer)
    folders = {local_path(each.dirpath) for each in callbacks} | {last and os.path.dirname(last)}
    local = sorted(filter(None, folders))
    problems = [problem for folder in local for problem in _broken_links(folder, callbacks[0])]
    try:
        if last:
            _verify(last)
    except DamagedError as damage:
        problems.append(damage.reason)
    except UnknownFormatError as unknown:
        # A `CheckpointIO` may have a format of its own, but not beside PyTorch's.
        if any(entry.summary for entry in checkpoints_in(local, callbacks[0].FILE_EXTENSION)):
            problems.append(unknown.reason)
    if not problems:
        return None
    entries = checkpoints_in(local, callbacks[0].FILE_EXTENSION)
    if trainer.state.fn == "fit":
        entries = [e for e in entries if not e.summary or "trainer.fit" in e.summary.resume]
    good, damaged = newest_good(entries)
    reasons = " ".join(dict.fromkeys([*problems, *(damage.reason for damage in damaged)]))
    if not (last or entries):
        return None  # Only a link is left, and Lightning has said that it starts over.
    if not good:
        reason = f"No checkpoint in {quoted(local[0])} can be resumed from. {reasons}"
        remedy = "To start over, move its files away or use another folder."
        raise failures.also(DamagedError(reason, path=local[0], remedy=remedy), RuntimeError())
    if last and os.path.realpath(last) == os.path.realpath(good):
        return None
    session.report.warn(f"{reasons} Falling back to {quoted(good)}.")
    session.report.averted(f"Resumed from {quoted(good)}, since the last checkpoint was unusable.")
    return good


def _broken_links(folder: str, callback: Any) -> list[str]:
    """Lightning overlooks these, and would start over or go back with no word of it."""
    disk = session.disk
    with recovery.as_path_error(folder):
        recovery.recover(folder, again=True)
        names = [n for n in disk.names(folder) if n.startswith(callback.CHECKPOINT_NAME_LAST)]
        paths = [disk.join(folder, n) for n in names if n.endswith(callback.FILE_EXTENSION)]
        return [
            f"{quoted(path)} is a link to a checkpoint that is gone."
            for path in paths
            if disk.is_link(path) and not disk.find(path)
        ]
