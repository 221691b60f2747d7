"""transformers and PEFT: Trainer's checkpoints and the folders of `save_pretrained` are sets."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import glob
import math
import os
import re
import shutil
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from surefoot.errors import DamagedError, SurefootError
from surefoot.protection import calls, destinations, disposal, patch, sets
from surefoot.protection.patch import Call
from surefoot.protection.session import session
from surefoot.protection.sets.series import Series
from surefoot.protection.stage import transaction
from surefoot.runtime.wording import quoted
from surefoot.storage import patterns

_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")
_WEIGHTS = re.compile(r"(.*?)(-[0-9]{5}-of-[0-9]{5})?\.(safetensors|bin)")
_STATE = "trainer_state.json"  # Trainer writes it last.
_JUST_SAVED = "_surefoot_just_saved"  # an attribute of a CallbackHandler
_TRAINER_FILES = (
    *("model*.safetensors*", "pytorch_model*", "adapter_model.*", "*config.json", _STATE),
    *("*optimizer.pt", "optimizer*.bin", "scheduler.pt", "scaler.pt", "rng_state*.pth"),
    *("training_args.bin", "latest", "global_step*/**", "pytorch_model*/**", "optimizer_*/**"),
    "**",  # A subclass may write anything else.
)
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")


class _Saving(NamedTuple):
    """The checkpoint that Trainer is saving."""

    series: Series
    after_seal: list[Callable[[], object]]


_saving: contextvars.ContextVar[_Saving] = contextvars.ContextVar("saving")
_pretrained: contextvars.ContextVar[sets.OpenSet | None] = contextvars.ContextVar("pretrained")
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


@patch.on_import("transformers.modeling_utils", protects="save_pretrained")
def _modeling_utils(module: ModuleType) -> None:
    model = module.PreTrainedModel
    patch.intercept(model, "save_pretrained", _save_model, "save_directory")
    _protect_loader(model, "from_pretrained", "pretrained_model_name_or_path", _model_files)
    patch.intercept(module, "create_and_tag_model_card", _seal_before_upload)
    patch.intercept(module.PushToHubMixin, "_get_files_timestamps", _hide_seal)


@patch.on_import("transformers.configuration_utils", protects="from_pretrained")
def _configuration_utils(module: ModuleType) -> None:
    _protect_loader(module.PretrainedConfig, "get_config_dict", "pretrained_model_name_or_path")


@patch.on_import("peft.peft_model", protects="PEFT's save_pretrained")
def _peft_model(module: ModuleType) -> None:
    patch.intercept(module.PeftModel, "save_pretrained", _save_adapters, "save_directory")
    _protect_loader(module.PeftModel, "from_pretrained", "model_id", lambda _: _ADAPTER_FILES)
    _protect_loader(module.PeftModel, "load_adapter", "model_id", lambda _: _ADAPTER_FILES)
    _protect_loader(module.PeftConfig, "from_pretrained", "pretrained_model_name_or_path")


@patch.on_import("huggingface_hub.utils._paths", protects="uploads, which may include seals")
def _hub_paths(module: ModuleType) -> None:
    module.DEFAULT_IGNORE_PATTERNS.append("*.surefoot-*")


def _checkpoints(folder: Any) -> list[str]:
    """Trainer's folders by step, spelt as it spells them."""
    whole = destinations.absolute(os.fsdecode(folder) or ".")
    entries = calls.load(whole, lambda: session.disk.list(whole))
    names = [name for name, info in entries.items() if info.is_folder and _step(name) is not None]
    return [os.path.join(folder, name) for name in sorted(names, key=lambda n: _step(n) or 0)]


def _step(path: str) -> int | None:
    return int(match[1]) if (match := _CHECKPOINT.fullmatch(os.path.basename(path))) else None


def _beside(checkpoint: Any) -> list[str]:
    return _checkpoints(os.path.dirname(os.path.normpath(checkpoint)))


def _last_checkpoint(call: Call) -> Any:
    """A script may call this on one rank or on all, so the ranks cannot share the reading."""
    if not calls.load(call["folder"], call):
        return None
    is_alone = not sets.is_one_of_several()
    found = sets.newest(_checkpoints(call["folder"]), last=_STATE, reading=is_alone)
    if found and not is_alone:
        _unread.add(found)
    return sets.readable(found) if is_alone else found


def _workers(trainer: Any) -> sets.Workers:
    arguments = trainer.args
    return sets.torch_workers(arguments.should_save) if arguments.world_size > 1 else sets.ALONE


def _train(call: Call) -> Any:
    trainer, wanted = call["self"], call["resume_from_checkpoint"]
    if not wanted and call["trial"] is None:
        _warn_of_further_work(trainer, 0)
    if not (wanted is True or destinations.local_text(wanted)):
        return call()
    workers = _workers(trainer)
    if wanted is True:
        wanted = sets.newest(_checkpoints(trainer.args.output_dir), last=_STATE, workers=workers)
    elif any(workers.gather(os.fspath(wanted) in _unread)):
        earlier = [each for each in _beside(wanted) if (_step(each) or 0) <= (_step(wanted) or 0)]
        wanted = sets.newest(earlier, last=_STATE, workers=workers) or wanted
    if not wanted:
        return call()
    if step := _step(os.path.normpath(os.fsdecode(wanted))):
        _warn_of_further_work(trainer, step)
    return call(resume_from_checkpoint=sets.require(wanted, workers=workers))


def _series(trainer: Any, folder: str) -> Series:
    state = trainer.state
    return Series(
        folder,
        _step,
        limit=max(trainer.args.save_total_limit or 0, 0),
        best=[_step(state.best_model_checkpoint or ""), getattr(state, "best_global_step", None)],
        last=_STATE,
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
    others = [each for each in _beside(best) if _step(each) != _step(best)]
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
    if trainer.args.world_size > 1 and _workers(trainer) is sets.ALONE:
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
            needs=[_STATE, *_random_states(trainer.args)],
            own=[f"rng_state_{trainer.args.process_index}.pth"],
            in_place=True,  # Trainer records the path of its best checkpoint.
            workers=_workers(trainer),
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
    best = _step(trainer.state.best_model_checkpoint or "")
    saved = [each for each in _checkpoints(run) if (_step(each) or 0) <= trainer.state.global_step]
    for folder in saved[: -trainer.args.save_total_limit]:
        if _step(folder) != best and sets.is_broken(folder, last=_STATE):
            sets.prune(folder)


def _sorted(call: Call) -> Any:
    """Trainer prunes from this list after each save, and all but the best when it ends."""
    folders, trainer = call(), call["self"]
    best = trainer.state.best_model_checkpoint if trainer else call["best_model_checkpoint"]
    if _saving.get(None) is None:
        return [] if best and sets.is_broken(best, reads=_is_of_the_model) else folders
    whole = sets.whole([each for each in folders if not sets.open_at(each)], last=_STATE)
    whole = _own_in_order(whole)
    # transformers 4 spares the best only for its place in the list, which is next to the newest.
    whole.sort(key=lambda each: _step(each) == _step(best or "") is not None)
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
    if not path or call["dir_fd"] is not None or _step(path) is None or sets.open_at(path):
        return call()

    def prune() -> Any:
        sets.prune(path, keep_folder=True)
        return call()  # The real `rmtree` has the last word.

    if not (saving := _saving.get(None)):
        return prune()
    return saving.after_seal.append(lambda: saving.series.spares(path) or prune())


def _model_files(call: Call) -> list[str]:
    variant = glob.escape(f".{call['variant']}") if call["variant"] else ""
    files = ["config.json", "generation_config.json", "adapter_config.json"]
    for stem in ("model", "pytorch_model", "adapter_model"):
        for suffix in (".safetensors", ".bin"):
            shards = f"{stem}{variant}*-?????-of-?????{suffix}"
            files += [stem + variant + suffix, shards, f"{stem}{suffix}.index{variant}.json"]
    return files


def _save_model(call: Call) -> Any:
    is_main = call["is_main_process"] in (None, True)
    saves_here = getattr(call["self"], "should_save_on_this_rank", bool)(is_main)
    if not saves_here or call["distributed_checkpoint"]:
        return call()
    return _as_set(call, _model_files(call), "config.json")


def _save_adapters(call: Call) -> Any:
    if call["is_main_process"] not in (None, True):
        return call()
    names = call["selected_adapters"] or call["self"].peft_config
    starts = ["" if name == "default" else f"{name}/" for name in names]
    files = [glob.escape(start) + file for start in starts for file in _ADAPTER_FILES]
    result = _as_set(call, files, "".join(starts[-1:]) + _ADAPTER_FILES[0], updates=["README.md"])
    weights = _ADAPTER_FILES[2 if call["safe_serialization"] is False else 1]
    for start in starts:
        _warn_if_empty(os.fsdecode(call["save_directory"]), start + weights)
    return result


def _warn_if_empty(folder: str, name: str) -> None:
    # These are slow to import, and a script may never save.
    from surefoot.formats.files import open_file
    from surefoot.formats.huggingface.reader import is_empty_adapter

    store = session.disk.child(destinations.absolute(folder))
    with contextlib.suppress(SurefootError):  # The save may have been rescued, and be elsewhere.
        if is_empty_adapter(name, open_file(store, name)):
            session.report.warn(
                f"The adapter just saved to {quoted(store.locate(name))} holds no weights, so it "
                "would load as an untrained one. Check the `state_dict` that `save_pretrained` was "
                "given; under ZeRO stage 3 or FSDP, gather the parameters first."
            )


def _as_set(call: Call, files: list[str], needed: str, updates: Sequence[str] = ()) -> Any:
    folder = call["save_directory"]
    written: list[str] = []

    def write(to: Any) -> Any:
        token = _pretrained.set(sets.open_at(to))
        try:
            result = call(save_directory=to)
        finally:
            _pretrained.reset(token)
        written[:] = os.listdir(to) if to != folder and os.path.isdir(to) else []
        return result

    is_uploaded = bool(call["push_to_hub"])  # The Hub's repository is named after the folder.
    result = calls.save_set(
        folder,
        "save_pretrained",
        write,
        files=files,
        needs=[needed],
        updates=updates,
        in_place=is_uploaded,
    )
    if written:
        _delete_stale_shards(destinations.absolute(os.fsdecode(folder)), written)
    return result


def _delete_stale_shards(folder: str, written: list[str]) -> None:
    """The library deletes the shards that it no longer needs, but in a stage it saw none."""
    stems = tuple(match[1] for name in written if (match := _WEIGHTS.fullmatch(name)))
    with contextlib.suppress(OSError):
        for name in set(session.disk.names(folder)).difference(written):
            match = _WEIGHTS.fullmatch(name)
            if match and match[2] and name.startswith(stems) and not transaction.waiting():
                disposal.delete(os.path.join(folder, name))


def _seal_before_upload(call: Call) -> Any:
    """The model is saved by now, and must stay so if the Hub cannot be reached."""
    if opened := _pretrained.get(None):
        opened.seal()
    return call()


def _hide_seal(call: Call) -> Any:
    """A file is uploaded if it is newer than the time that this gives for it."""
    return {**call(), ".surefoot-seal": math.inf}


def _protect_loader(
    owner: type, name: str, parameter: str, reads: Callable[[Call], Sequence[str]] | None = None
) -> None:
    """`reads` gives the patterns of the files to check. A configuration is only looked for."""

    def around(call: Call) -> Any:
        if not (given := destinations.local_text(call[parameter])):
            return call()
        folder = os.path.join(given, call["subfolder"]) if call["subfolder"] else given
        where = calls.load(folder, lambda: sets.readable(folder))
        if reads and sets.sealed_names(where):
            sets.require(folder, reads=functools.partial(patterns.matches, reads(call)))
        if where == folder:
            return call()
        return call(**{parameter: os.path.dirname(where) if call["subfolder"] else where})

    if function := getattr(getattr(owner, name), "__func__", None):  # It is a class method.
        patch.intercept(holder := SimpleNamespace(**{name: function}), name, around, parameter)
        setattr(owner, name, classmethod(getattr(holder, name)))
    else:
        patch.intercept(owner, name, around, parameter)
