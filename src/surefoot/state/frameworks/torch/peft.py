"""The adapter that PEFT saves of a model, under names that the model's own state does not have."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any


def is_peft_model(module: Any) -> bool:
    return isinstance(module, getattr(sys.modules.get("peft"), "PeftModel", ()))


def adapter_state(model: Any, own: dict[str, Any], saved: Collection[Any]) -> dict[str, Any]:
    """The active adapter's tensors under PEFT's names, or nothing unless those were `saved`."""
    if all(key in own for key in saved):
        return {}
    # Left to decide about the embeddings, PEFT would look for the base model on the network.
    state = sys.modules["peft"].get_peft_model_state_dict(
        model, dict(own), model.active_adapter, save_embedding_layers=False
    )
    if not any(key in state and key not in own for key in saved):
        return {}
    return {**{key: own[key] for key in saved if key in own}, **state}


def load_adapter(model: Any, state: dict[str, Any]) -> None:
    sys.modules["peft"].set_peft_model_state_dict(model, state, model.active_adapter)
