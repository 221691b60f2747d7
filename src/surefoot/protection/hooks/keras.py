"""Keras 2 and 3: models and weights in every format, and the callbacks that save them.

Keras 2's TensorFlow format, and its `BackupAndRestore`, go through TensorFlow's own savers.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from surefoot.protection import destinations, disposal, failures, outage, patch, path_saver
from surefoot.protection.hooks import flags
from surefoot.protection.session import session
from surefoot.protection.stage import recovery, transaction
from surefoot.runtime.compatibility import zip_exactly
from surefoot.storage.staging import Stage

_ROOTS = ("keras", "keras.src", "tf_keras.src")  # up to 2.12; from 2.13; Keras 2 beside Keras 3
_OWN_FORMATS = (".h5", ".hdf5", ".keras", ".weights.json")
_BACKUP = ("_weights_path", "_training_metadata_path")
_PREVIOUS = ("_prev_weights_path", "_prev_training_metadata_path")


def _in_every_keras(*modules: str) -> list[str]:
    return [f"{root}.{module}" for root in _ROOTS for module in modules]


def _save(call: patch.Call, *, makes_folders: bool = True) -> Any:
    text = destinations.local_text(destinations.respelt(call["filepath"])) or ""
    if text and call.is_given("overwrite") and not call["overwrite"]:
        with failures.as_save_error(text):
            exists = session.disk.find(destinations.absolute(text))
        if exists:
            return call(filepath=text)  # Keras has to see the file, to ask about it.
    # Keras makes the folders for a whole model, unless it is in the `.keras` format.
    makes_folders &= not text.endswith(".keras")
    is_file = text.endswith(_OWN_FORMATS)
    return path_saver.save(
        call, "filepath", saver="Keras", is_file=is_file, makes_folders=makes_folders
    )


def _save_weights(call: patch.Call) -> Any:
    text = destinations.local_text(call["filepath"]) or ""
    is_hdf5 = str(call["save_format"]).lower().strip() in ("h5", "hdf5", "keras")
    return _save(call, makes_folders=False) if is_hdf5 or text.endswith(_OWN_FORMATS) else call()


@patch.on_import(
    "keras.saving.save",
    "keras.saving.legacy.save",
    *_in_every_keras("saving.saving_api"),
    protects="model.save",
)
def _models(module: ModuleType) -> None:
    path_saver.protect_loader(module, "load_model", "filepath")
    patch.intercept(module, "save_model", _save, "filepath")


@patch.on_import("keras.src.saving.saving_api", protects="model.save_weights")
def _weights(module: ModuleType) -> None:
    path_saver.protect_loader(module, "load_weights", "filepath")
    patch.intercept(module, "save_weights", _save_weights, "filepath")


@patch.on_import(*_in_every_keras("engine.training"), protects="model.save_weights")
def _weights_of_keras_2(module: ModuleType) -> None:
    path_saver.protect_loader(module.Model, "load_weights", "filepath")
    patch.intercept(module.Model, "save_weights", _save_weights, "filepath")


@patch.on_import(*_in_every_keras("callbacks"), protects="early checks of ModelCheckpoint's path")
def _callbacks(module: ModuleType) -> None:
    if hasattr(module, "ModelCheckpoint") and module.ModelCheckpoint.__module__.startswith(
        module.__name__
    ):
        patch.map_argument(module.ModelCheckpoint, "__init__", "filepath", _checked_template)


def _checked_template(path: Any) -> Any:
    if text := destinations.local_text(path):
        flags.run_folder(re.sub(r"\{[^{}]*\}", "0", text))  # as in `{epoch:02d}`
        folder = os.path.dirname(text.partition("{")[0])
        if (usable := destinations.respelt(folder)) is not folder:
            return os.path.join(usable, text[len(folder) :].lstrip("/\\"))
    return path


@patch.on_import("keras.src.callbacks.backup_and_restore", protects="BackupAndRestore")
def _backup(module: ModuleType) -> None:
    callback = module.BackupAndRestore
    patch.map_argument(callback, "__init__", "backup_dir", flags.run_folder)
    patch.intercept(callback, "on_train_begin", _restore_backup)
    patch.intercept(callback, "on_train_end", _delete_backup)
    patch.intercept(callback, "_save_model", _back_up)


@contextlib.contextmanager
def _changed(callback: Any, values: dict[str, Any]) -> Iterator[None]:
    before = {name: getattr(callback, name) for name in values}
    vars(callback).update(values)
    try:
        yield
    finally:
        vars(callback).update(before)


def _current(path: str) -> str:
    """A name that does not exist, if the file is a finished run's that could not be deleted."""
    newest = destinations.absolute(recovery.readable(path))
    return newest + ".deleted" if disposal.is_deleted(newest) else newest


def _restore_backup(call: patch.Call) -> Any:
    callback = call["self"]
    if not destinations.local_text(callback.backup_dir):
        return call()
    recovery.recover_around(destinations.absolute(os.fspath(callback.backup_dir)), again=True)
    names = [name for name in (*_BACKUP, *_PREVIOUS) if hasattr(callback, name)]
    with _changed(callback, {name: _current(getattr(callback, name)) for name in names}):
        return call()


def _back_up(call: patch.Call) -> Any:
    """The weights and the epoch number are one set, or the number could run ahead."""
    callback, disk = call["self"], session.disk
    if not (text := destinations.local_text(callback.backup_dir)):
        return call()
    folder = destinations.absolute(text)
    disposal.revive_folder(folder)

    def write(stage: Stage) -> Any:
        def staged(name: str) -> str:
            return stage.staged(os.path.basename(getattr(callback, name)))

        if getattr(callback, "double_checkpoint", False):
            for name, previous in zip_exactly(_BACKUP, _PREVIOUS):
                if disk.find(source := _current(getattr(callback, name))):
                    disk.copy(source, staged(previous))
        with _changed(callback, {name: staged(name) for name in _BACKUP}):
            return call()

    def attempt() -> Any:
        return transaction.save(folder, write, call, saver="Keras", inside=True)

    return outage.outlast(folder, attempt, writing=True)


def _delete_backup(call: patch.Call) -> Any:
    callback = call["self"]
    text = destinations.local_text(callback.backup_dir)
    if not text or not callback.delete_checkpoint:
        return call()
    folder, disk = destinations.absolute(text), session.disk
    if not disk.is_folder(folder) or disk.is_link(folder):
        return call()
    with session.backlog.lock:
        transaction.withdraw(folder)
        disposal.delete_tree(folder)
    with _changed(callback, {"delete_checkpoint": False}):
        return call()
