"""The names that transformers, PEFT, diffusers and Accelerate give their files."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from surefoot.formats import dcp, deepspeed
from surefoot.formats.base import Listing
from surefoot.formats.folders import subfolder, subfolders, under
from surefoot.formats.shard_index import SHARD_INDEX, index_of

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
TRAINER_STATE, TRAINING_ARGS = "trainer_state.json", "training_args.bin"
INDEX = ".index.json"

# Where a folder has several of these, the libraries load the first.
WEIGHTS = (
    *(
        name + index
        for name in (
            "model.safetensors",
            "pytorch_model.bin",
            "diffusion_pytorch_model.safetensors",
            "diffusion_pytorch_model.bin",
        )
        for index in ("", INDEX)
    ),
    "adapter_model.safetensors",
    "adapter_model.bin",
)
# These are checked, but are no part of what is loaded: one may hold a million strings.
VOCABULARY = re.compile(
    r"(tokenizer|vocab)\.json|(vocab|merges)\.txt|chat_template\.jinja"
    r"|(tokenizer|spiece|spm|sentencepiece(\.bpe)?)\.model"
)
SETTINGS = re.compile(
    r"((adapter|generation|tokenizer|(video_)?preprocessor|processor)_)?config\.json"
    r"|(special_tokens_map|added_tokens|chat_template)\.json|training_args\.bin"
)
_OWN_CODE = re.compile(r"(configuration|modeling|tokenization|(image_)?processing)_\w+\.py")
_DEEPSPEED_TAG = re.compile(r"global_step[0-9]+|pytorch_model(_[0-9]+)?")
_FSDP_FOLDER = re.compile(r"(pytorch_model_fsdp|optimizer)_[0-9]+")
_RANK = re.compile(r"(rng_state_|random_states_|.*_rank|.*zero_pp_rank_)([0-9]{1,5})([._].*)")


def matching(pattern: re.Pattern[str], names: Iterable[str]) -> list[str]:
    return list(filter(pattern.fullmatch, names))


def weights_among(names: Collection[str]) -> str | None:
    """The file that the weights are loaded from. Shards stand for their index, which comes last."""
    known = {*names, *map(index_of, names)}
    return next((name for name in WEIGHTS if name in known), None)


def pretrained_files(folder: Listing) -> list[str]:
    """What `save_pretrained` wrote here, of a model and of its tokenizer."""
    files = folder.files
    found = matching(SETTINGS, files) + matching(VOCABULARY, files) + matching(_OWN_CODE, files)
    weights = weights_among(files)
    if weights:
        # An index may give its shards any names.
        index = SHARD_INDEX.resolve(folder, weights) if weights in files else None
        found += index.files if index else [f for f in files if weights in (f, index_of(f))]
    if ADAPTER_CONFIG in files:
        found += [file for file in files if file.startswith("adapter_model.") and file in WEIGHTS]
        found += ["README.md"] * ("README.md" in files)
    return found


def component_files(folder: Listing) -> list[str]:
    """The models in folders of their own: named adapters, or the parts of a diffusion pipeline."""
    return [
        file
        for name, inner in subfolders(folder).items()
        if weights_among(inner.files) and not re.search(r"checkpoint|[-_][0-9]+$", name)
        for file in under(name, pretrained_files(inner))
    ]


def distributed_files(folder: Listing) -> list[str]:
    """The shares of the model and the optimizer that FSDP's or DeepSpeed's ranks wrote."""
    found = [file for file in ("latest", "zero_to_fp32.py") if folder.lists_file(file)]
    for name in folder.entries:
        if _DEEPSPEED_TAG.fullmatch(name) and (inner := subfolder(folder, name)):
            found += under(name, (file for file in inner.files if file.endswith(deepspeed.STATES)))
        elif _FSDP_FOLDER.fullmatch(name) and (inner := subfolder(folder, name)):
            shards = [file for file in inner.files if file.endswith(dcp.SHARD)]
            found += under(name, [*shards, dcp.METADATA])
    return found


def is_distributed(name: str) -> bool:
    folder, slash, _ = name.partition("/")
    return bool(slash and (_DEEPSPEED_TAG.fullmatch(folder) or _FSDP_FOLDER.fullmatch(folder)))


def joined_key(folder: str) -> str:
    """The name in a tree of what the ranks' shares in a folder make up."""
    name = "optimizer" if folder.startswith("optimizer") else "model"
    number = re.search(r"_[1-9][0-9]*$", folder)
    return name + (number[0] if number else "")


def implied_by(names: Collection[str]) -> list[str]:
    """The files that `names` lacks, though others there are never written without them."""
    implied = [index for name in names if (index := index_of(name))]
    ranks: dict[tuple[str, str], list[int]] = {}
    for name in names:
        start = name[: name.rfind("/") + 1]
        if name.startswith(start + "adapter_model."):
            implied.append(start + ADAPTER_CONFIG)
        elif name == start + ADAPTER_CONFIG and start + "adapter_model.bin" not in names:
            implied.append(start + "adapter_model.safetensors")
        elif name == "generation_config.json" and ADAPTER_CONFIG not in names:
            implied.append(CONFIG)
        elif rank := _RANK.fullmatch(name):
            ranks.setdefault((rank[1], rank[3]), []).append(int(rank[2]))
    # A node with a disk of its own has only its own ranks' files, so just a gap proves a loss.
    for (start, end), numbers in ranks.items():
        if not start.endswith("mp_rank") and len(numbers) > 1:
            implied += [f"{start}{n}{end}" for n in range(min(numbers), max(numbers))]
    return [name for name in implied if name not in names]
