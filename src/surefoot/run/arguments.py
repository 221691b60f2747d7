"""Checks what a caller passes to a `Run`, so that a mistake shows at the call that made it."""

import numbers
from collections.abc import Mapping
from typing import Any

from surefoot._numbers import whole_number as whole_number


def step_number(step: Any) -> int:
    # A Keras variable, such as `optimizer.iterations`, is no index but converts to one.
    if not hasattr(step, "__index__") and hasattr(step, "numpy"):
        step = step.numpy()
    return whole_number("step", step, 0)


def plain_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Python numbers by name, from numbers or one-element tensors of any framework."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise TypeError(
            f"metrics must map names to numbers, like {{'loss': 0.3}}, not {metrics!r}."
        )
    plain: dict[str, float] = {}
    for name, value in metrics.items():
        try:
            if not isinstance(name, str) or isinstance(value, (str, bytes)):
                raise TypeError
            # `item` spares the warning that `float` draws from a tensor that needs gradients.
            number = value.item() if hasattr(value, "item") else value
            plain[name] = float(number)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise TypeError(
                f"Metric {name!r} must have a text name and a single number, not {value!r}. "
                "Put anything else in the state."
            ) from None
        if isinstance(number, numbers.Integral):
            plain[name] = int(number)
    return plain
