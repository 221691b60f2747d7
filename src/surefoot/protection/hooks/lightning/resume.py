"""Under `--resume`, a `fit` that is given no checkpoint goes on from the newest of its own."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from types import ModuleType
from typing import Any

from surefoot.errors import DamagedError, PathError, SurefootError
from surefoot.protection import calls, launcher, patch, resume, sets
from surefoot.protection.hooks.lightning import checkpoints
from surefoot.protection.hooks.lightning.checkpoints import in_fabric, in_trainer, local_path
from surefoot.protection.patch import Call
from surefoot.protection.session import session
from surefoot.runtime.wording import quoted
from surefoot.storage.protocol import FileInfo

_PROTECTS = "--resume for Lightning"
_VERSION = re.compile(r"version_([0-9]+)")
# Attributes that are put on Lightning's objects, and so reach the processes that it spawns.
_IS_NUMBERED = "_surefoot_is_numbered"  # of a logger that takes a new `version_N` at each start
_IS_GIVEN = "_surefoot_is_given"  # of a Trainer about to fit: whether it was given a checkpoint
_RESUMED = "_surefoot_resumed"  # of a Trainer: the checkpoint that was found for it


@patch.on_import(*in_trainer("trainer.trainer"), protects=_PROTECTS)
def _trainer(module: ModuleType) -> None:
    patch.intercept(module._CheckpointConnector, "resume_start", _resume, "checkpoint_path")
    patch.intercept(module.Trainer, "fit", _fit, "ckpt_path")


@patch.on_import(*in_trainer("callbacks.model_checkpoint"), protects=_PROTECTS)
def _model_checkpoint(module: ModuleType) -> None:
    if hasattr(module.ModelCheckpoint, "_should_remove_checkpoint"):
        patch.intercept(module.ModelCheckpoint, "_should_remove_checkpoint", _prune, "trainer")


@patch.on_import(*in_trainer("loggers.tensorboard"), protects=_PROTECTS)
def _tensorboard(module: ModuleType) -> None:
    patch.intercept(module.TensorBoardLogger, "_get_next_version", _note_numbering)


@patch.on_import(*in_fabric("loggers.csv_logs"), protects=_PROTECTS)
def _csv_logs(module: ModuleType) -> None:
    patch.intercept(module.CSVLogger, "_get_next_version", _note_numbering)


def _note_numbering(call: Call) -> Any:
    setattr(call["self"], _IS_NUMBERED, True)
    return call()


def _fit(call: Call) -> Any:
    trainer = call["self"]
    is_tuning = any(getattr(each, "_early_exit", False) for each in trainer.callbacks)
    if is_tuning or trainer.fast_dev_run:
        return call()
    is_managed = trainer._checkpoint_connector._user_managed and trainer.ckpt_path
    is_given = bool(call["ckpt_path"] or is_managed or trainer.global_step)
    if hasattr(trainer.strategy.launcher, "_start_method"):  # Its ranks remember no earlier fit.
        folders = [each.dirpath for each in checkpoints.model_checkpoints(trainer)]
        logs = getattr(trainer.logger, "root_dir", None) or trainer.default_root_dir
        is_given |= not resume.is_first_call(next(filter(None, folders), logs), kind="spawned")
    setattr(trainer, _IS_GIVEN, is_given)
    try:
        return call()
    finally:
        vars(trainer).pop(_IS_GIVEN, None)


def _resume(call: Call) -> Any:
    """By now the callbacks know their folders, and the ranks have met, so rank 0 can decide."""
    trainer = call["self"].trainer
    is_given = vars(trainer).pop(_IS_GIVEN, None)
    if is_given is None:
        return call()
    if not (callbacks := checkpoints.model_checkpoints(trainer)):
        if (
            launcher.resumes()
            and trainer.is_global_zero
            and not (is_given or call["checkpoint_path"])
        ):
            session.report.warn("This fit has no ModelCheckpoint to resume from. Starting afresh.")
        return call()
    if not launcher.resumes():
        if trainer.is_global_zero and not (is_given or call["checkpoint_path"]):
            _warn_of_starting_over(trainer, callbacks)
        return call()
    choice: tuple[str, list[str]] | SurefootError | None = None
    if trainer.is_global_zero:
        try:
            choice = _choose(trainer, callbacks, is_given, call["checkpoint_path"])
        except SurefootError as error:
            choice = error
    if isinstance(choice := trainer.strategy.broadcast(choice), SurefootError):
        raise choice
    if not choice:
        return call()
    found, folders = choice
    for callback, folder in zip(callbacks, folders):
        callback.dirpath = folder  # In another folder it would forget its best.
    setattr(trainer, _RESUMED, found)
    return call(checkpoint_path=found)


def _choose(
    trainer: Any, callbacks: list[Any], is_given: bool, picked: Any
) -> tuple[str, list[str]] | None:
    """The checkpoint, and each callback's folder in its run. `picked` is Lightning's for SLURM."""
    folders = [os.fspath(each.dirpath) for each in callbacks]
    root, own = _numbered_folder(trainer.logger, folders)
    if not resume.is_first_call(root or folders[0]) or is_given:
        return None
    if remote := next((each for each in folders if not local_path(each)), None):
        remedy = "Save to a local folder with --mirror, or give `fit` its ckpt_path."
        raise PathError(f"--resume cannot search {quoted(remote)}.", path=remote, remedy=remedy)
    runs = [[_in_version(each, root, own, name) for each in folders] for name in _versions(root)]
    damaged: list[DamagedError] = []
    for run in runs or [folders]:
        found = _newest(run, callbacks[0].FILE_EXTENSION, local_path(picked), damaged)
        if found:
            for damage in damaged:
                session.report.warn(f"Passing over a checkpoint. {damage.reason}")
            resume.announce(found, run[0])
            return found, run
    if damaged:
        reason = "\n".join(["No checkpoint verifies.", *(each.reason for each in damaged)])
        remedy = "To start over, move them away or use another folder."
        raise DamagedError(reason, path=damaged[0].path, remedy=remedy)
    resume.announce(None, root or folders[0])
    return None


def _warn_of_starting_over(trainer: Any, callbacks: list[Any]) -> None:
    if not (folder := local_path(callbacks[0].dirpath)):
        return
    root, own = _numbered_folder(trainer.logger, [folder])
    if not resume.is_first_call(root or folder):
        return
    with contextlib.suppress(OSError, SurefootError):  # A warning is not worth an error.
        earlier = [name for name in _versions(root) if name != own]
        folder = _in_version(folder, root, own, earlier[0]) if earlier else folder
        if any(name.endswith(callbacks[0].FILE_EXTENSION) for name in session.disk.list(folder)):
            session.report.warn(
                f"This fit starts from step 0, although {quoted(folder)} has checkpoints. "
                "To go on from the newest, use `surefoot run --resume`."
            )


def _numbered_folder(logger: Any, folders: list[str]) -> tuple[str, str]:
    """The parent and the name of the `version_N` that holds any of `folders`, or else nothing."""
    if logger and logger.version is not None and getattr(logger, _IS_NUMBERED, False):
        root, own = os.path.split(local_path(logger.log_dir) or "")
        if root and any(_in_version(each, root, own, "") != each for each in folders):
            return root, own
    return "", ""


def _in_version(folder: str, root: str, own: str, other: str) -> str:
    """What `folder` was called in another version, if it lies in this run's own."""
    if not Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(os.path.join(root, own))):
        return folder
    # A callback keeps its best only if its folder is spelt exactly as it was.
    before, _, after = folder.rpartition(own)
    return before + other + after


def _versions(root: str) -> list[str]:
    """The latest first."""
    names = calls.load(root, lambda: session.disk.list(root)) if root else {}
    numbered = {int(match[1]): name for name in names if (match := _VERSION.fullmatch(name))}
    return [numbered[number] for number in sorted(numbered, reverse=True)]


def _newest(
    folders: list[str], suffix: str, picked: str | None, damaged: list[DamagedError]
) -> str | None:
    places = sorted(filter(None, set(map(local_path, folders))))

    def search() -> str | None:
        entries = checkpoints.checkpoints_in(places, suffix)
        if picked:
            beside = checkpoints.checkpoints_in([os.path.dirname(picked)], suffix)
            entries += [entry for entry in beside if entry.path == picked]
        entries.sort(key=lambda entry: (entry.about.step or 0, entry.modified))
        resumable = [e for e in entries if not e.summary or "trainer.fit" in e.summary.resume]
        unreadable = [entry for entry in resumable if not entry.summary]
        found, faults = checkpoints.newest_good([e for e in resumable if e.summary] + unreadable)
        damaged.extend(faults)
        named = _named_like_checkpoints(places, suffix)
        for path in sorted(named.keys() - {entry.path for entry in entries}):
            if not named[path].is_folder:
                damaged.append(DamagedError(f"{quoted(path)} is of no known format.", path=path))
        # FSDP's and DeepSpeed's checkpoints are folders. Lightning's own order is by time.
        sharded = [path for path in named if named[path].is_folder]
        return found or sets.newest(sorted(sharded, key=lambda path: named[path].modified))

    return calls.load(places[0], search)


def _named_like_checkpoints(folders: list[str], suffix: str) -> dict[str, FileInfo]:
    return {
        os.path.join(folder, name): info
        for folder in folders
        for name, info in session.disk.list(folder).items()
        if name.endswith(suffix)
    }


def _prune(call: Call) -> Any:
    """Lightning spares the checkpoint that it was given, so each preemption would leave one."""
    connector = call["trainer"]._checkpoint_connector
    if (given := connector._ckpt_path) != getattr(call["trainer"], _RESUMED, ""):
        return call()
    connector._ckpt_path = None
    try:
        return call()
    finally:
        connector._ckpt_path = given
