"""OmegaConf's configs, as plain containers with their interpolations left as they are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from omegaconf import OmegaConf, ValidationError, flag_override

from surefoot.state.adapters import Stateful


def adapt(value: Any) -> Stateful | None:
    return _Config(value) if OmegaConf.is_config(value) else None


class _Config(Stateful):
    type = "omegaconf.value.config"

    def state(self) -> Any:
        return OmegaConf.to_container(self.value)

    def differences(self, peek: Callable[[], Any], parameters: list[str] | None) -> Iterator[str]:
        if not isinstance(peek(), wanted := type(self.state())):
            yield f"the target is a config, and what was saved is no {wanted.__name__}"

    def template(self, parameters: list[str] | None, find: Callable[[str], Any]) -> Any:
        return None

    def load(self, state: Any) -> Any:
        if isinstance(state, tuple):  # Such a config cannot be changed.
            return revive_value(self.type, state)
        _fill(self.value, state)
        return self.value


def _fill(config: Any, state: Any) -> None:
    """In place and part by part, so that a structured config keeps its types and its flags."""
    own: Any = OmegaConf.to_container(config)
    with flag_override(config, ["readonly", "struct"], False):
        if isinstance(state, list):
            del config[len(state) :]
            try:
                config.extend(state[len(own) :])
            except ValidationError:  # Only a merge makes a dataclass's config from a dict.
                config.merge_with(state)
            pairs: Any = list(enumerate(state))[: len(own)]
        else:
            for key in own.keys() - state.keys():
                del config[key]
            pairs = state.items()
        for key, value in pairs:
            old = own[key] if isinstance(own, list) else own.get(key)
            if isinstance(value, (dict, list)) and type(old) is type(value):
                _fill(config[key], value)
                continue
            try:
                config[key] = value
            except ValidationError:
                config.merge_with({key: value} if isinstance(state, dict) else state)


def revive_value(type_: str, state: Any) -> Any:
    return OmegaConf.create(state, flags={"allow_objects": True})
