"""Accelerate: `save_state` and `load_state`, with one folder or numbered ones.

After `load_state`, a save whose number is taken goes on after the highest number, with a warning.
If only some ranks make a call, rank 0 seals its own files, and the other ranks' random states are
saved singly. Spared sets go to `.surefoot-aside/spared/checkpoints` in `project_dir`, or inside
`checkpoints` if that is a link or a mount, or has a mirror of its own.
"""

from __future__ import annotations

import contextlib
import glob
import os
import pathlib
import re
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from surefoot.errors import DamagedError, NotFoundError, SurefootError
from surefoot.protection import calls, destinations, failures, launcher, outage, patch, sets
from surefoot.protection.hooks import listing
from surefoot.protection.session import session
from surefoot.protection.sets.series import Series
from surefoot.runtime.wording import quoted

_NUMBERED = "checkpoints"
_NUMBER = re.compile(r"[0-9]+")
_RESUMED = "_surefoot_resumed"  # an attribute of an Accelerator: the folder that it last loaded
_COLLECTIVE = ("FSDP", "DEEPSPEED", "MEGATRON_LM")  # With these, every rank has to call.

_MAIN_FILES = (
    *("model.safetensors", "model_[0-9]*.safetensors", "pytorch_model*.bin"),
    *("optimizer*.bin", "scheduler*.bin", "sampler*.bin", "custom_checkpoint_*.pkl"),
    *("pytorch_model*/**", "optimizer_[0-9]*/**", "latest", "zero_to_fp32.py"),
)
_EVERY_RANKS_FILES = ("random_states_*.pkl", "scaler.pt", "dl_state_dict*.bin")
_PRETRAINED_FILES = ("*.safetensors", "*.index.json", "*config.json", "*_model*.bin")


@patch.on_import("accelerate.accelerator", protects="Accelerate's save_state and load_state")
def _accelerator(module: ModuleType) -> None:
    patch.intercept(module.Accelerator, "save_state", _save, "output_dir")
    patch.intercept(module.Accelerator, "load_state", _load, "input_dir")
    patch.replace(module.Accelerator, "__init__", _start)


def _leads(accelerator: Any) -> bool:
    on_each_node = getattr(accelerator.project_configuration, "save_on_each_node", False)
    return bool(accelerator.is_local_main_process if on_each_node else accelerator.is_main_process)


def _workers(accelerator: Any, kind: str, folder: str, *, waits: bool) -> sets.Workers | None:
    """None if this is one of several processes, and they do not all make this call."""
    if accelerator.num_processes == 1:
        return sets.ALONE
    if (workers := sets.torch_workers(_leads(accelerator))) is sets.ALONE:
        return None  # XLA's processes have no such group.
    is_collective = waits or accelerator.distributed_type.name in _COLLECTIVE
    return workers if is_collective or sets.all_have_come(kind, folder) else None


def _numbered_in(accelerator: Any) -> str | None:
    project = accelerator.project_configuration
    text = project.automatic_checkpoint_naming and destinations.local_text(project.project_dir)
    return os.path.join(text, _NUMBERED) if text else None


def _number(folder: str) -> int:
    return int(_NUMBER.findall(os.path.basename(folder))[0])


def _folders_in(parent: str) -> list[str]:
    listed = calls.load(parent, lambda: session.disk.list(destinations.absolute(parent)))
    return [os.path.join(parent, n) for n, info in listed.items() if info.is_folder and n[0] != "."]


def _numbered(parent: str) -> list[str]:
    """In Accelerate's order, which is by the first number in a name."""
    folders = [each for each in _folders_in(parent) if _NUMBER.search(os.path.basename(each))]
    return sorted(folders, key=_number)


def _start(start: Callable[..., None], accelerator: Any, *args: Any, **kwargs: Any) -> None:
    """Hides what a killed save had begun, before the script looks for something to resume."""
    start(accelerator, *args, **kwargs)
    if not (project := destinations.local_text(accelerator.project_configuration.project_dir)):
        return
    # Loading reports what is wrong with the storage.
    with contextlib.suppress(OSError, SurefootError), outage.never_waiting():
        numbered = _numbered(parent) if (parent := _numbered_in(accelerator)) else []
        for folder in [*_folders_in(project), *numbered]:
            # Listing a folder also finishes a save there that is committed.
            is_empty = not os.listdir(folder) and folder in numbered
            if is_empty or sets.is_only_begun(folder):
                real = os.path.realpath(folder)
                listing.unfinished.setdefault(os.path.basename(real), set()).add(real)
                session.report.warn(f"{quoted(folder)} has an unfinished save, and is not listed.")


@contextlib.contextmanager
def _setting(project: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(project, name)
    setattr(project, name, value)
    try:
        yield
    finally:
        setattr(project, name, before)


def _save(call: patch.Call) -> Any:
    accelerator = call["self"]
    if parent := _numbered_in(accelerator):
        return _save_numbered(call, accelerator, parent)
    folder = destinations.local_text(call["output_dir"])
    if not folder or accelerator.project_configuration.automatic_checkpoint_naming:
        return call()
    workers = _workers(accelerator, "save_state", folder, waits=False)
    with failures.as_save_error(folder):
        files = _files(accelerator, folder, of_the_leader=not workers)
        if not workers:
            # The other ranks may write their few files at any time, so no seal can cover those.
            theirs = ["random_states_[1-9]*.pkl", *_EVERY_RANKS_FILES[1:]]
            if _leads(accelerator):
                sets.release_all(destinations.absolute(folder), theirs)
            files.append("random_states_0.pkl")
    if not (workers or _leads(accelerator)):
        return call()
    return _save_set(call, folder, files, workers or sets.ALONE)


def _save_set(
    call: patch.Call,
    folder: str,
    files: list[str],
    workers: sets.Workers,
    series: Series | None = None,
) -> Any:
    accelerator = call["self"]
    project = accelerator.project_configuration
    number, own = project.iteration, f"random_states_{accelerator.process_index}.pkl"
    objects = [f"custom_checkpoint_{n}.pkl" for n in range(len(accelerator._custom_objects))]

    def write(to: str) -> None:
        project.iteration = number  # Each call counts on.
        call(output_dir=to)

    calls.save_set(
        folder,
        "Accelerate",
        write,
        files=files,
        needs=[own, *objects],
        own=[own],
        in_place=bool(accelerator._save_model_state_pre_hook),  # A hook may record the path.
        workers=workers,
        series=series,
    )
    return pathlib.Path(folder)


def _files(accelerator: Any, folder: str, *, of_the_leader: bool = False) -> list[str]:
    """What the call may write. The folder may also hold logs, which must be left alone."""
    files = [*_MAIN_FILES, *(() if of_the_leader else _EVERY_RANKS_FILES)]
    if not accelerator._save_model_state_pre_hook:
        return files
    # A script's hook may write anything. In a folder with other files, the last seal tells what.
    if session.disk.names(destinations.absolute(folder)):
        return [*files, *_PRETRAINED_FILES, *map(glob.escape, sets.sealed_names(folder))]
    return [*files, *_PRETRAINED_FILES, "*/**" if of_the_leader else "**"]


class _Plan(NamedTuple):
    number: int | None  # None where Accelerate refuses, since the folder exists
    files: list[str]


def _save_numbered(call: patch.Call, accelerator: Any, parent: str) -> Any:
    """Accelerate prunes before it saves, so it is given the folder by name, and this prunes."""
    project = accelerator.project_configuration
    if not (workers := _workers(accelerator, "save_state", parent, waits=True)):
        session.report.warn("Accelerate's numbered saves are unprotected on these devices.")
        return call()
    number, files = workers.leaders(lambda: _plan(accelerator, parent))[0]
    if number is None:
        with _setting(project, "total_limit", None):
            return call()
    project.iteration, folder = number, os.path.join(parent, f"checkpoint_{number}")
    series = _series(accelerator, folder)
    with _setting(project, "automatic_checkpoint_naming", False):
        result = _save_set(call, folder, files, workers, series)
    workers.leaders(lambda: _prune(series, folder, project.total_limit))
    return result


def _series(accelerator: Any, saving: str) -> Series:
    """A script that has resumed may count from 0 again, and is past what it loaded all the same."""
    loaded = _NUMBER.search(os.path.basename(getattr(accelerator, _RESUMED, "")))
    reached, now = int(loaded[0]) if loaded else -1, _number(saving)

    def position(name: str) -> int | None:
        if name[0] == "." or not _NUMBER.search(name):
            return None
        return number - reached - 1 if now < (number := _number(name)) <= reached else number

    # Unprotected, Accelerate fails on a name with no number among its folders. But what is spared
    # must stay on their disk, and in their mirror.
    parent = os.path.dirname(destinations.absolute(saving))
    is_apart = os.path.islink(parent) or os.path.ismount(parent) or launcher.is_mirrored(parent)
    limit = accelerator.project_configuration.total_limit
    return Series(saving, position, limit=limit, outside=not is_apart)


def _plan(accelerator: Any, parent: str) -> _Plan:
    number, limit = accelerator.save_iteration, accelerator.project_configuration.total_limit
    folder = os.path.join(parent, f"checkpoint_{number}")
    with failures.as_save_error(folder):
        folders = _numbered(parent)
        is_kept = folder in folders and folder not in _surplus(folders, limit)
        if is_kept and not sets.is_broken(folder):
            if not hasattr(accelerator, _RESUMED):
                return _Plan(None, [])
            number = _number(folders[-1]) + 1
            session.report.warn(f"{quoted(folder)} exists, so saving goes on from number {number}.")
        return _Plan(number, _files(accelerator, os.path.join(parent, f"checkpoint_{number}")))


def _surplus(folders: list[str], limit: int | None) -> list[str]:
    """Those that make way for one more."""
    return [] if limit is None else folders[: max(0, len(folders) + 1 - limit)]


def _prune(series: Series, saved: str, limit: int | None) -> None:
    # The save stands, and the next one prunes.
    with contextlib.suppress(OSError), outage.never_waiting():
        others = [folder for folder in _numbered(os.path.dirname(saved)) if folder != saved]
        if limit is not None:
            # A broken folder pushes out no whole one, and goes when Accelerate would have taken it.
            broken = filter(sets.is_broken, _surplus(others, limit))
            for folder in sorted({*broken, *_surplus(sets.whole(others), limit)}, key=_number):
                if not series.spares(folder):
                    sets.prune(folder)
                others.remove(folder)
        series.tidy()
        if later := sets.whole([folder for folder in others if _number(folder) > _number(saved)]):
            session.report.warn(
                f"Accelerate is saving under lower numbers than {quoted(later[-1])}, which "
                "`load_state()` will take for the latest. After resuming, set "
                "`accelerator.project_configuration.iteration` to the next number."
            )


def _load(call: patch.Call) -> Any:
    accelerator, given = call["self"], call["input_dir"]
    place = _numbered_in(accelerator) if given is None else destinations.local_text(given)
    if not place:
        return call()
    workers = _workers(accelerator, "load_state", place, waits=False) or sets.ALONE
    try:
        if given is None:
            given = _newest(place, workers)
        if given is not None:
            given = sets.require(os.path.expanduser(given), workers=workers)
    except DamagedError as error:
        # Scripts start over on `FileNotFoundError`, so only what would have raised it does.
        is_missing = re.search("it is (missing|empty)|is incomplete", error.reason)
        raise failures.also(error, FileNotFoundError() if is_missing else RuntimeError()) from None
    result = call(input_dir=given)
    setattr(accelerator, _RESUMED, os.path.normpath(given or ""))
    return result


def _newest(parent: str, workers: sets.Workers) -> Any:
    """None if there is no folder at all, which Accelerate reports."""
    folders: list[str] = []
    workers.leaders(lambda: folders.extend(_numbered(parent)))
    if (found := sets.newest(folders, workers=workers)) is None and any(workers.gather(folders)):
        raise NotFoundError(
            f"No save in {quoted(parent)} ever finished.",
            path=parent,
            remedy="To start over, delete its folders.",
        )
    return found
