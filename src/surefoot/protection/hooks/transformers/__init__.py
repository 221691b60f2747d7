"""transformers, PEFT and the Hub: their checkpoints, and Trainer's save on notice."""

# The order matters: `--resume` must choose a checkpoint before `train` looks for one.
from surefoot.protection.hooks.transformers import checkpoints, preemption

__all__ = ["checkpoints", "preemption"]
