"""transformers and PEFT: Trainer's checkpoints and the folders of `save_pretrained` are sets."""

from __future__ import annotations

import contextvars
import glob
import math
import os
import re
import shutil
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from surefoot._text import quoted
from surefoot.errors import DamagedError
from surefoot.protection import calls, destinations, patching, sets
from surefoot.protection.patching import Call
from surefoot.protection.session import session

_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")
_STATE = "trainer_state.json"  # Trainer writes it last.
_JUST_SAVED = "_surefoot_just_saved"  # an attribute of a CallbackHandler
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")

# While Trainer saves, this holds what has to wait for the seal.
_after_seal: contextvars.ContextVar[list[Callable[[], object]]] = contextvars.ContextVar("later")
_pretrained: contextvars.ContextVar[sets.OpenSet | None] = contextvars.ContextVar("pretrained")


@patching.on_import("transformers.trainer_utils", protects="resuming with Trainer")
def _trainer_utils(module: ModuleType) -> None:
    patching.intercept(module, "get_last_checkpoint", _last_checkpoint, "folder")
    if hasattr(module, "sort_checkpoints"):
        patching.intercept(module, "sort_checkpoints", _sorted, "best_model_checkpoint")


@patching.on_import("transformers.trainer", protects="Trainer's checkpoints")
def _trainer(module: ModuleType) -> None:
    trainer = module.Trainer
    if not hasattr(module, "sort_checkpoints"):  # It is a method in transformers 4.
        patching.intercept(trainer, "_sorted_checkpoints", _sorted)
    patching.intercept(shutil, "rmtree", _rmtree, "path")
    patching.intercept(trainer, "_push_from_checkpoint", _once_sealed)
    patching.intercept(trainer, "_save_checkpoint", _save_checkpoint, "trial")
    patching.intercept(trainer, "train", _train, "resume_from_checkpoint")
    patching.intercept(trainer, "_load_best_model", _load_best_model)
    patching.intercept(module.CallbackHandler, "on_save", _on_save)


@patching.on_import("transformers.modeling_utils", protects="save_pretrained")
def _modeling_utils(module: ModuleType) -> None:
    model = module.PreTrainedModel
    patching.intercept(model, "save_pretrained", _save_model, "save_directory")
    _recover_before(model, "from_pretrained", "pretrained_model_name_or_path")
    patching.intercept(module, "create_and_tag_model_card", _seal_before_upload)
    patching.intercept(module.PushToHubMixin, "_get_files_timestamps", _hide_seal)


@patching.on_import("transformers.configuration_utils", protects="from_pretrained")
def _configuration_utils(module: ModuleType) -> None:
    _recover_before(module.PretrainedConfig, "get_config_dict", "pretrained_model_name_or_path")


@patching.on_import("peft.peft_model", protects="PEFT's save_pretrained")
def _peft_model(module: ModuleType) -> None:
    patching.intercept(module.PeftModel, "save_pretrained", _save_adapters, "save_directory")
    _recover_before(module.PeftModel, "from_pretrained", "model_id")
    _recover_before(module.PeftModel, "load_adapter", "model_id")
    _recover_before(module.PeftConfig, "from_pretrained", "pretrained_model_name_or_path")


@patching.on_import("huggingface_hub.utils._paths", protects="uploads, which may include seals")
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
    """A script may call this on one rank or on all, so each judges by itself, and all alike."""
    return calls.load(call["folder"], call) and sets.newest(
        _checkpoints(call["folder"]), last=_STATE
    )


def _workers(trainer: Any) -> sets.Workers:
    arguments = trainer.args
    return sets.torch_workers(arguments.should_save) if arguments.world_size > 1 else sets.ALONE


def _train(call: Call) -> Any:
    trainer, wanted = call["self"], call["resume_from_checkpoint"]
    if wanted is True:
        folders = _checkpoints(trainer.args.output_dir)
        if newest := sets.newest(folders, last=_STATE, workers=_workers(trainer)):
            return call(resume_from_checkpoint=newest)
    elif destinations.local_text(wanted):
        sets.require(wanted, beside=lambda: _beside(wanted), workers=_workers(trainer))
    return call()


def _load_best_model(call: Call) -> Any:
    state = call["self"].state
    best = state.best_model_checkpoint
    if destinations.local_text(best) and not sets.has_whole_model(best):
        others = [each for each in _beside(best) if _step(each) != _step(best)]
        try:
            found = sets.newest([*others, best], last=_STATE)
        except DamagedError as error:
            # An error here would cost the script the model that it has just trained.
            return session.report.error(f"{error.reason}\nThe model keeps its last weights.")
        state.best_model_checkpoint = found or best
    return call()


def _save_checkpoint(call: Call) -> Any:
    """Trainer's own method begins with a collective, so every rank is sure to come here."""
    trainer = call["self"]
    step, run = trainer.state.global_step, trainer._get_output_dir(trial=call["trial"])
    folder = os.path.join(run, f"checkpoint-{step}")
    if trainer.args.world_size > 1 and _workers(trainer) is sets.ALONE:
        session.report.warn(f"The ranks have no process group, so {quoted(run)} gets no seals.")
        return call()
    waiting: list[Callable[[], object]] = []

    def write(to: str) -> Any:
        waiting.clear()
        return call() if to == folder else _save_elsewhere(call, os.path.dirname(to), run)

    token = _after_seal.set(waiting)
    try:
        result = calls.save_set(folder, "Trainer", write, workers=_workers(trainer))
    finally:
        _after_seal.reset(token)
    if trainer.args.should_save:
        setattr(trainer.callback_handler, _JUST_SAVED, folder)
    for work in waiting:
        work()
    if trainer.args.should_save and (trainer.args.save_total_limit or 0) > 0:
        _prune_broken(trainer, run)
    return result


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
    if _after_seal.get(None) is None:
        return [] if best and _is_lost(best) else folders
    whole = sets.whole([each for each in folders if not sets.open_at(each)], last=_STATE)
    # transformers 4 spares the best only for its place in the list, which is next to the newest.
    whole.sort(key=lambda each: _step(each) == _step(best or "") is not None)
    return whole + [each for each in folders if sets.open_at(each)]


def _is_lost(best: str) -> bool:
    return sets.is_broken(best, last=_STATE) and not sets.has_whole_model(best)


def _once_sealed(call: Call) -> Any:
    waiting = _after_seal.get(None)
    return call() if waiting is None else waiting.append(call)


def _rmtree(call: Call) -> Any:
    path = destinations.local_text(call["path"])
    if not path or call["dir_fd"] is not None or _step(path) is None or sets.open_at(path):
        return call()

    def prune() -> Any:
        sets.prune(path, keep_folder=True)
        return call()  # The real `rmtree` has the last word.

    waiting = _after_seal.get(None)
    return prune() if waiting is None else waiting.append(prune)


def _save_model(call: Call) -> Any:
    variant = glob.escape(f".{call['variant']}") if call["variant"] else ""
    files = ["config.json", "generation_config.json", "adapter_config.json"]
    for stem in ("model", "pytorch_model", "adapter_model"):
        for suffix in (".safetensors", ".bin"):
            shards = f"{stem}{variant}*-?????-of-?????{suffix}"
            files += [stem + variant + suffix, shards, f"{stem}{suffix}.index{variant}.json"]
    is_main = call["is_main_process"] in (None, True)
    saves_here = getattr(call["self"], "should_save_on_this_rank", bool)(is_main)
    return _as_set(call, files) if saves_here and not call["distributed_checkpoint"] else call()


def _save_adapters(call: Call) -> Any:
    names = call["selected_adapters"] or call["self"].peft_config
    starts = ["" if name == "default" else f"{glob.escape(name)}/" for name in names]
    files = [start + file for start in starts for file in _ADAPTER_FILES]
    return _as_set(call, files) if call["is_main_process"] in (None, True) else call()


def _as_set(call: Call, files: list[str]) -> Any:
    def write(folder: Any) -> Any:
        token = _pretrained.set(sets.open_at(folder))
        try:
            return call(save_directory=folder)
        finally:
            _pretrained.reset(token)

    return calls.save_set(call["save_directory"], "save_pretrained", write, files=files)


def _seal_before_upload(call: Call) -> Any:
    """The model is saved by now, and must stay so if the Hub cannot be reached."""
    if opened := _pretrained.get(None):
        opened.seal()
    return call()


def _hide_seal(call: Call) -> Any:
    """A file is uploaded if it is newer than the time that this gives for it."""
    return {**call(), ".surefoot-seal": math.inf}


def _recover_before(owner: type, name: str, parameter: str) -> None:
    def around(call: Call) -> Any:
        if folder := destinations.local_text(call[parameter]):
            calls.load(folder, lambda: sets.recover(folder))
            if call["subfolder"]:
                sets.recover(os.path.join(folder, call["subfolder"]))
        return call()

    if function := getattr(getattr(owner, name), "__func__", None):  # It is a class method.
        patching.intercept(holder := SimpleNamespace(**{name: function}), name, around, parameter)
        setattr(owner, name, classmethod(getattr(holder, name)))
    else:
        patching.intercept(owner, name, around, parameter)
