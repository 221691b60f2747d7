"""What `from_pretrained` needs of the names and the types of a folder's weights.

LoRA's weights with a whole model's config are refused, and so is the reverse. What ZeRO's stage 2
or 3 saved with `exclude_frozen_parameters` becomes only one file or an adapter's folder.
"""

from __future__ import annotations

import collections
import math
import re

from surefoot.commands.export import names as naming
from surefoot.commands.export.config import Config
from surefoot.commands.export.names import Names
from surefoot.commands.export.values import FLOATS, Values
from surefoot.errors import SurefootError
from surefoot.runtime.wording import quoted, some

_HEAD, _TIE = "lm_head.weight", "tie_word_embeddings"
_SHARD = re.compile(r"-[0-9]{5,6}-of-([0-9]{5,6})\.(safetensors|bin|msgpack|h5)$")
_LORA = re.compile(r"\.lora_(embedding_)?A(\.|$)")
# A live model has these parts in its names, and a saved adapter does not.
_LIVE = re.compile(
    r"\.lora_(?:embedding_)?A\.(?!weight$)([^.]+)|\.(default|modules_to_save)(?=\.|$)"
)


def without_attribute(
    names: Names, config: Config, renamed: list[str], path: str, notes: list[str]
) -> Names:
    """A LightningModule keeps the model in an attribute, which the model knows nothing of.

    It is left to the user if one of the `renamed` parts starts with it.
    """
    if not (attribute := naming.shared_attribute(names)):
        if config.file and not renamed:
            notes.append(
                "The names are the LightningModule's. If the model is one of its attributes, "
                "pass --only state_dict/ATTRIBUTE."
            )
        return names
    if any(f"{old}.".startswith(attribute) for old in renamed):
        return names
    if not config.file:
        notes.append(f"To drop the {quoted(attribute)} of every name, pass --rename {attribute}=")
        return names
    notes.append(f"Dropped {quoted(attribute)}, the LightningModule's attribute, from every name.")
    return naming.changed(names, lambda name: naming.unwrapped(name[len(attribute) :]), path)


def require_all_shards(file: str, path: str) -> None:
    if (shard := _SHARD.search(file)) and int(shard[1]) > 1:
        reason = f"{quoted(path)} is only one shard of a model."
        raise SurefootError(reason, path=path, remedy="Pass the folder that has all its shards.")


def require_loadable(names: Names, config: Config, path: str) -> None:
    """A loader starts the weights that it does not find at random, and only warns."""
    live = sorted({each[1] or each[2] for name in names for each in _LIVE.finditer(name)})
    if any(map(_LORA.search, names)) and config.file and not config.is_adapter:
        reason = "has LoRA's weights, which the model of that configuration would not load"
        remedy = (
            "Pass --config the folder that has its 'adapter_config.json', or merge the adapter "
            "with PEFT's `merge_and_unload`."
        )
    elif config.is_adapter and live:
        reason = f"has {some(live)} in its keys, which PEFT would not load"
        renames = " ".join(f"--rename .{part}=" for part in live[:3])
        remedy = f"Pass {renames} or save `get_peft_model_state_dict(model)`."
    elif config.settings.get("peft_type") == "LORA" and not any("lora_" in n for n in names):
        reason = "has none of LoRA's weights, but the configuration is an adapter's"
        remedy = "Pass --config the folder of the whole model."
    else:
        return
    raise SurefootError(f"{quoted(path)} {reason}.", path=path, remedy=remedy)


def without_tied_head(names: Names, config: Config, values: Values, notes: list[str]) -> Names:
    """Only the model's class knows every tie, so any other is written under each of its names."""
    # transformers 4 leaves the setting out of the file only where it is true.
    is_implied = str(config.settings.get("transformers_version")).startswith("4.")
    if config.settings.get(_TIE, is_implied) is not True or _HEAD not in names:
        return names
    rest = {name: key for name, key in names.items() if name != _HEAD}
    if any(values.are_equal(names[_HEAD], key) for key in rest.values()):
        return rest
    # Some savers keep a tied pair only under the head's name.
    has_embeddings = values.stored[names[_HEAD]].shape in (
        values.stored[k].shape for k in rest.values()
    )
    if _TIE in config.settings and has_embeddings:
        notes.append(
            f"The configuration ties {quoted(_HEAD)} to the embeddings, but their values differ. "
            f"Set its {quoted(_TIE)} to false, or some loaders will use only one of them."
        )
    return names


def main_type(names: Names, values: Values) -> str | None:
    """The type that most of the floats have."""
    counts: collections.Counter[str] = collections.Counter()
    for key in names.values():
        if values.types[key] in FLOATS:
            counts[values.types[key]] += math.prod(values.stored[key].shape)
    return max(counts, key=counts.__getitem__, default=None)
