"""The states that are saved: float32 tensors by name."""

import math

import numpy as np


def _gpt2_with_adam():
    width = 768
    shapes = {"wte": (50257, width), "wpe": (1024, width), "ln_f.w": (width,), "ln_f.b": (width,)}
    layers = {"attn": (1, 3), "attn_out": (1, 1), "mlp": (1, 4), "mlp_out": (4, 1)}
    for block in range(12):
        shapes |= {f"h{block}.ln{n}.{part}": (width,) for n in (1, 2) for part in "wb"}
        for name, (rows, columns) in layers.items():
            shapes[f"h{block}.{name}.w"] = (rows * width, columns * width)
            shapes[f"h{block}.{name}.b"] = (columns * width,)
    return {f"{role}.{name}": shape for role in "pmv" for name, shape in shapes.items()}


SHAPES = {
    "1 GiB": {f"t{n}": (1024, 1024) for n in range(256)},
    "5,000 small": {f"t{n}": (1024,) for n in range(5000)},
    "GPT-2 + Adam": _gpt2_with_adam(),
}


def arrays(shapes):
    """Noise, so that nothing gains by compressing it. Drawing every value would take too long."""
    noise = np.random.default_rng(0).standard_normal(1 << 20, np.float32)
    made = {}
    for number, (name, shape) in enumerate(shapes.items()):
        flat = np.empty(math.prod(shape), np.float32)
        for start in range(0, flat.size, noise.size):
            part = flat[start : start + noise.size]
            np.multiply(noise[: part.size], 1 + number / 7 + start / 1e8, out=part)
        made[name] = flat.reshape(shape)
    return made
