"""The hooks on Trainer: each checkpoint is a set, which is sealed, verified and pruned."""

from __future__ import annotations

import contextvars
import os
import shutil
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from surefoot.errors import DamagedError
from surefoot.protection import calls, destinations, patch, sets
from surefoot.protection.hooks.transformers.checkpoints import (
    STATE,
    checkpoints_beside,
    checkpoints_in,
    step_of,
    workers_of,
)
from surefoot.protection.patch import Call
from surefoot.protection.session import session
from surefoot.protection.sets.series import Series
from surefoot.runtime.wording import quoted

_JUST_SAVED = "_surefoot_just_saved"  # an attribute of a CallbackHandler
_TRAINER_FILES = (
    *("model*.safetensors*", "pytorch_model*", "adapter_model.*", "*config.json", STATE),
    *("*optimizer.pt", "optimizer*.bin", "scheduler.pt", "scaler.pt", "rng_state*.pth"),
    *("training_args.bin", "latest", "global_step*/**", "pytorch_model*/**", "optimizer_*/**"),
    "**",  # A subclass may write anything else.
)


class _Saving(NamedTuple):
    """The checkpoint that Trainer is saving."""

    series: Series
    after_seal: list[Callable[[], object]]


_saving: contextvars.ContextVar[_Saving] = contextvars.ContextVar("saving")
# What `get_last_checkpoint` gave on the strength of its sizes alone.
_unread: set[str] = set()


@patch.on_import("transformers.trainer_utils", protects="resuming with Trainer")
def _trainer_utils(module: ModuleType) -> None:
    patch.intercept(module, "get_last_checkpoint", _last_checkpoint, "folder")
    if hasattr(module, "sort_checkpoints"):
        patch.intercept(module, "sort_checkpoints", _sorted, "best_model_checkpoint")


@patch.on_import("transformers.trainer", protects="Trainer's checkpoints")
def _trainer(module: ModuleType) -> None:
    trainer = module.Trainer
    if not hasattr(module, "sort_checkpoints"):  # It is a method in transformers 4.
        patch.intercept(trainer, "_sorted_checkpoints", _sorted)
    patch.intercept(shutil, "rmtree", _rmtree, "path")
    patch.intercept(trainer, "_push_from_checkpoint", _once_sealed)
    patch.intercept(trainer, "_save_checkpoint", _save_checkpoint, "trial")
    patch.intercept(trainer, "train", _train, "resume_from_checkpoint")
    patch.intercept(trainer, "_load_best_model", _load_best_model)
    patch.intercept(module.CallbackHandler, "on_save", _on_save)


def _last_checkpoint(call: Call) -> Any:
    """A script may call this on one rank or on all, so the ranks cannot share the reading."""
    if not calls.load(call["folder"], call):
        return None
    is_alone = not sets.is_one_of_several()
    found = sets.newest(checkpoints_in(call["folder"]), last=STATE, reading=is_alone)
    if found and not is_alone:
        _unread.add(found)
    return sets.readable(found) if is_alone else found


def _train(call: Call) -> Any:
    trainer, wanted = call["self"], call["resume_from_checkpoint"]
    if not wanted and call["trial"] is None:
        _warn_of_further_work(trainer, 0)
    if not (wanted is True or destinations.local_text(wanted)):
        return call()
    workers = workers_of(trainer)
    if wanted is True:
        wanted = sets.newest(checkpoints_in(trainer.args.output_dir), last=STATE, workers=workers)
    elif any(workers.gather(os.fspath(wanted) in _unread)):
        earlier = [
            each
            for each in checkpoints_beside(wanted)
            if (step_of(each) or 0) <= (step_of(wanted) or 0)
        ]
        wanted = sets.newest(earlier, last=STATE, workers=workers) or wanted
    if not wanted:
        return call()
    if step := step_of(os.path.normpath(os.fsdecode(wanted))):
        _warn_of_further_work(trainer, step)
    return call(resume_from_checkpoint=sets.require(wanted, workers=workers))


def _series(trainer: Any, folder: str) -> Series:
    state = trainer.state
    return Series(
        folder,
        step_of,
        limit=max(trainer.args.save_total_limit or 0, 0),
        best=[step_of(state.best_model_checkpoint or ""), getattr(state, "best_global_step", None)],
        last=STATE,
    )


def _warn_of_further_work(trainer: Any, step: int) -> None:
    """Training begins after `step`. What a resume passes over in its place is meant, or damaged."""
    arguments = trainer.args
    if not (arguments.should_save and (run := destinations.local_text(arguments.output_dir))):
        return
    series = _series(trainer, os.path.join(run, f"checkpoint-{step}"))
    if not (furthest := series.furthest()) or (step and not series.is_spared(furthest)):
        return
    begins = f"goes on from step {step}" if step else "starts over"
    first = f"move it into {quoted(run)} and " if series.is_spared(furthest) else ""
    session.report.warn(
        f"Training {begins}, though an earlier run got as far as {quoted(furthest)}. That "
        "checkpoint is kept until this run gets as far. To go on from it instead, "
        f"{first}start the script with `surefoot run --resume`."
    )


def _is_of_the_model(name: str) -> bool:
    from surefoot.formats import seals

    return seals.is_weights(name) or name.endswith("config.json")


def _load_best_model(call: Call) -> Any:
    state = call["self"].state
    if not destinations.local_text(best := state.best_model_checkpoint):
        return call()
    others = [each for each in checkpoints_beside(best) if step_of(each) != step_of(best)]
    try:
        state.best_model_checkpoint = best = (
            sets.newest([*others, best], reads=_is_of_the_model) or best
        )
    except DamagedError as error:
        # An error here would cost the script the model that it has just trained.
        return session.report.error(f"{error.reason}\nThe model keeps its last weights.")
    state.best_model_checkpoint = sets.readable(best)
    try:
        return call()
    finally:
        state.best_model_checkpoint = best


def _save_checkpoint(call: Call) -> Any:
    """Trainer's own method begins with a collective, so every rank is sure to come here."""
    trainer = call["self"]
    step, run = trainer.state.global_step, trainer._get_output_dir(trial=call["trial"])
    folder = os.path.join(run, f"checkpoint-{step}")
    if trainer.args.world_size > 1 and workers_of(trainer) is sets.ALONE:
        session.report.warn(f"The ranks have no process group, so {quoted(run)} gets no seals.")
        return call()
    series, waiting = saving = _Saving(_series(trainer, folder), [])

    def write(to: str) -> Any:
        waiting.clear()
        return call() if to == folder else _save_elsewhere(call, os.path.dirname(to), run)

    token = _saving.set(saving)
    try:
        result = calls.save_set(
            folder,
            "Trainer",
            write,
            files=_TRAINER_FILES,
            needs=[STATE, *_random_states(trainer.args)],
            own=[f"rng_state_{trainer.args.process_index}.pth"],
            in_place=True,  # Trainer records the path of its best checkpoint.
            workers=workers_of(trainer),
            series=series,
        )
    finally:
        _saving.reset(token)
    if trainer.args.should_save:
        setattr(trainer.callback_handler, _JUST_SAVED, folder)
    for work in waiting:
        work()
    if trainer.args.should_save and (trainer.args.save_total_limit or 0) > 0:
        _prune_broken(trainer, run)
    if trainer.args.should_save:
        series.tidy()
    return result


def _random_states(arguments: Any) -> list[str]:
    """Each of several ranks writes its own last, and may do so after rank 0 has finished."""
    if arguments.world_size == 1 or arguments.save_only_model or arguments.save_on_each_node:
        return []
    return [f"rng_state_{rank}.pth" for rank in range(arguments.world_size)]


def _save_elsewhere(call: Call, other: str, run: str) -> Any:
    """The checkpoint must name the best one by the path that it will have once it is back."""
    trainer, state = call["self"], call["self"].state
    best = state.best_model_checkpoint

    def save_state(path: str) -> None:
        if (state.best_model_checkpoint or "").startswith(other):
            state.best_model_checkpoint = state.best_model_checkpoint.replace(other, run, 1)
        type(state).save_to_json(state, path)

    trainer._get_output_dir, state.save_to_json = lambda trial: other, save_state
    try:
        return call()
    finally:
        del trainer._get_output_dir, state.save_to_json
        state.best_model_checkpoint = best


def _on_save(call: Call) -> Any:
    """Callbacks slim a new checkpoint down, or put other weights in it."""
    if not (folder := vars(call["self"]).pop(_JUST_SAVED, None)):
        return call()
    with sets.amending(folder):
        return call()


def _prune_broken(trainer: Any, run: str) -> None:
    """Trainer is never shown these, so they go here, at the age when it would have pruned them."""
    best = step_of(trainer.state.best_model_checkpoint or "")
    saved = [
        each for each in checkpoints_in(run) if (step_of(each) or 0) <= trainer.state.global_step
    ]
    for folder in saved[: -trainer.args.save_total_limit]:
        if step_of(folder) != best and sets.is_broken(folder, last=STATE):
            sets.prune(folder)


def _sorted(call: Call) -> Any:
    """Trainer prunes from this list after each save, and all but the best when it ends."""
    folders, trainer = call(), call["self"]
    best = trainer.state.best_model_checkpoint if trainer else call["best_model_checkpoint"]
    if _saving.get(None) is None:
        return [] if best and sets.is_broken(best, reads=_is_of_the_model) else folders
    whole = sets.whole([each for each in folders if not sets.open_at(each)], last=STATE)
    whole = _own_in_order(whole)
    # transformers 4 spares the best only for its place in the list, which is next to the newest.
    whole.sort(key=lambda each: step_of(each) == step_of(best or "") is not None)
    return whole + [each for each in folders if sets.open_at(each)]


def _own_in_order(folders: list[str]) -> list[str]:
    """Trainer goes by a folder's time, which a callback renews when it deletes a file there."""
    saved = [*session.sealed]
    real = {each: os.path.realpath(each) for each in folders}
    own = [each for each in folders if real[each] in saved]
    in_order = iter(sorted(own, key=lambda each: saved.index(real[each])))
    return [next(in_order) if each in own else each for each in folders]


def _once_sealed(call: Call) -> Any:
    saving = _saving.get(None)
    return saving.after_seal.append(call) if saving else call()


def _rmtree(call: Call) -> Any:
    path = destinations.local_text(call["path"])
    if not path or call["dir_fd"] is not None or step_of(path) is None or sets.open_at(path):
        return call()

    def prune() -> Any:
        sets.prune(path, keep_folder=True)
        return call()  # The real `rmtree` has the last word.

    if not (saving := _saving.get(None)):
        return prune()
    return saving.after_seal.append(lambda: saving.series.spares(path) or prune())
