"""The folders that Trainer, Accelerate's `save_state` and `save_pretrained` write."""

from __future__ import annotations

import re
from collections.abc import Collection

from surefoot.formats import folders
from surefoot.formats.base import Listing, Reference
from surefoot.formats.folders import FolderFormat, names_in, with_last
from surefoot.formats.foreign import TORCH_SUFFIXES
from surefoot.formats.huggingface import layout
from surefoot.formats.huggingface.layout import (
    ADAPTER_CONFIG,
    CONFIG,
    TRAINER_STATE,
    TRAINING_ARGS,
    matching,
)
from surefoot.formats.huggingface.reader import FolderReader

WEIGHTS_ONLY = ", weights only"  # ends the kind of one whose optimizer has been deleted

_TEMPORARY = re.compile(r"\.tmp\w+")  # safetensors writes under such a name, and then renames
_FSDP_FILE = r"(pytorch_model_fsdp|optimizer)(_[0-9]+)?(_rank[0-9]+)?\.bin"
_TRAINER_FOLDER = re.compile(r"(tmp-)?checkpoint-[0-9]+")
_TRAINER_FILE = re.compile(
    rf"(rank[0-9]+-of-[0-9]+-)?optimizer\.pt|(scheduler|scaler)\.pt"
    rf"|rng_state(_[0-9]+)?\.pth|{_FSDP_FILE}"
)
_SAVES = re.compile(r"checkpoints|(checkpoint|step|epoch)[-_][0-9]+")
_RANDOM_STATES = re.compile(r"random_states_[0-9]+\.pkl")
_ACCELERATE_FILE = re.compile(
    r"(pytorch_model|scheduler|sampler|dl_state_dict)(_[0-9]+)?\.bin|model(_[0-9]+)?\.safetensors"
    rf"|scaler\.pt|(random_states|custom_checkpoint)_[0-9]+\.pkl|{_FSDP_FILE}"
)
_ANY_WEIGHTS = re.compile(
    r".*(model.*\.(bin|json)|\.safetensors|_model_states\.pt)|pytorch_model_fsdp.*/\.metadata"
)


class Trainer(FolderFormat):
    """Trainer writes the model, then the optimizer and the random state, and its own state last."""

    name = "trainer"

    def recognise(self, folder: Listing, name: str) -> list[str] | None:
        files = folder.files
        training = matching(_TRAINER_FILE, files)
        is_marked = TRAINER_STATE in files or TRAINING_ARGS in files
        if not _TRAINER_FOLDER.fullmatch(name):
            # An output folder has the same marks, but no optimizer. A renamed checkpoint has one.
            if not (is_marked and training):
                return None
        elif not (is_marked or _is_begun(folder)):
            return None
        parts = layout.component_files(folder) + layout.distributed_files(folder)
        return with_last([*layout.pretrained_files(folder), *training, *parts], TRAINER_STATE)

    def reader(self, reference: Reference) -> FolderReader:
        names = names_in(reference)
        needed = [*_weights_unless_among(names), *layout.implied_by(names), TRAINER_STATE]
        has_optimizer = any(re.search("optimizer|_states.pt", name) for name in names)
        has_random_state = any(name.startswith("rng_state") for name in names)
        if "optimizer.pt" in names and TRAINING_ARGS in names:
            needed += ["scheduler.pt"] + ["rng_state.pth"] * (not has_random_state)
        reference = folders.require(reference, "Trainer", needed)
        # With `save_only_model` there is none of the three. DeepSpeed keeps the scheduler itself.
        is_slimmed = not has_optimizer and (has_random_state or "scheduler.pt" in names)
        kind = "Trainer" + WEIGHTS_ONLY * is_slimmed
        return FolderReader(reference, kind, "trainer.train(resume_from_checkpoint={})")


def _is_begun(folder: Listing) -> bool:
    """Whether a folder holds only what Trainer writes before its arguments, or nothing at all."""
    known = {*layout.pretrained_files(folder), *matching(_TRAINER_FILE, folder.files), "README.md"}
    rest = [n for n in folder.entries if n not in known and not _TEMPORARY.fullmatch(n)]
    has_model = layout.weights_among(folder.files)
    return "optimizer.bin" not in known and all(has_model and name[0] == "." for name in rest)


def _weights_unless_among(names: Collection[str]) -> list[str]:
    if matching(_ANY_WEIGHTS, names) or ADAPTER_CONFIG in names:
        return []
    return ["model.safetensors"]


class Accelerate(FolderFormat):
    """`save_state` writes each rank's random state last, but for objects that a script registers.

    The `step` in that state counts towards the next accumulated update, so it is not the run's.
    """

    name = "accelerate"

    def recognise(self, folder: Listing, name: str) -> list[str] | None:
        files = folder.files
        own, last = matching(_ACCELERATE_FILE, files), matching(_RANDOM_STATES, files)
        has_only_own = all(n in own or _TEMPORARY.fullmatch(n) for n in folder.entries)
        place = f"{folder.store.parent()[0].parent()[1]}/{name}"
        is_numbered = re.fullmatch(r"checkpoints/checkpoint_[0-9]+", place)
        is_begun = "optimizer.bin" in own and (
            "model.safetensors" in own or re.fullmatch(r"checkpoint[-_][0-9]+", name)
        )
        if not (last or is_begun or (is_numbered and has_only_own)):
            return None
        # A script's hook may save the model in another way, as those of diffusers do.
        own += layout.pretrained_files(folder) + layout.distributed_files(folder)
        if not matching(_ANY_WEIGHTS, own):
            own += layout.component_files(folder)
            own += [file for file in files if file.endswith((".safetensors", *TORCH_SUFFIXES))]
        return with_last(own, min(last, default="random_states_0.pkl"))

    def reader(self, reference: Reference) -> FolderReader:
        names = names_in(reference)
        needed = [*layout.implied_by(names), names[-1]]
        if not any(name.endswith(TORCH_SUFFIXES) and name != "scaler.pt" for name in names):
            needed = _weights_unless_among(names) + needed
        reference = folders.require(reference, "Accelerate", needed)
        has_optimizer = any(re.search("optimizer|_states.pt", name) for name in names)
        kind = "Accelerate" + WEIGHTS_ONLY * ("scheduler.bin" in names and not has_optimizer)
        return FolderReader(reference, kind, "accelerator.load_state({})")


class Pretrained(FolderFormat):
    """transformers writes the configuration before the weights, and PEFT after them."""

    name = "save_pretrained"

    def recognise(self, folder: Listing, name: str) -> list[str] | None:
        files, weights = folder.files, layout.weights_among(folder.files)
        if ADAPTER_CONFIG in files or (weights or "").startswith("adapter_model."):
            return with_last(layout.pretrained_files(folder), ADAPTER_CONFIG)
        if CONFIG in files and weights:
            return with_last(layout.pretrained_files(folder), weights)
        # Any project may have a `config.json`, so it takes more to show that weights are missing.
        is_begun = matching(_TEMPORARY, files) or {*folder.entries} == {
            CONFIG,
            "generation_config.json",
        }
        if CONFIG in files and is_begun:
            return with_last(layout.pretrained_files(folder), "model.safetensors")
        return None

    def reader(self, reference: Reference) -> FolderReader:
        names = names_in(reference)
        kind, resume = "save_pretrained", "from_pretrained({})"
        if names[-1] == ADAPTER_CONFIG:
            kind, resume = "PEFT", "PeftModel.from_pretrained(model, {})"
        reference = folders.require(reference, kind, [*layout.implied_by(names), names[-1]])
        return FolderReader(reference, kind, resume)


class Output(Pretrained):
    """The folder of a whole run, with its final model. A number in its name is the run's."""

    name = "a run's final model"

    def recognise(self, folder: Listing, name: str) -> list[str] | None:
        is_output = TRAINER_STATE in folder.entries or matching(_SAVES, folder.entries)
        return super().recognise(folder, name) if is_output else None

    def named_step(self, prefix: str) -> None:
        return None


TRAINER, ACCELERATE, OUTPUT, PRETRAINED = Trainer(), Accelerate(), Output(), Pretrained()
