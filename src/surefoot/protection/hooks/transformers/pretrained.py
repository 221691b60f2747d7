"""`save_pretrained` and `from_pretrained`, of transformers and PEFT. Each folder is a set."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import glob
import math
import os
import re
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

from surefoot.errors import SurefootError
from surefoot.protection import calls, destinations, disposal, patch, sets
from surefoot.protection.patch import Call
from surefoot.protection.session import session
from surefoot.protection.stage import transaction
from surefoot.runtime.wording import quoted
from surefoot.storage import patterns

_WEIGHTS = re.compile(r"(.*?)(-[0-9]{5}-of-[0-9]{5})?\.(safetensors|bin)")
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_pretrained: contextvars.ContextVar[sets.OpenSet | None] = contextvars.ContextVar("pretrained")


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
