"""transformers, PEFT and the Hub: their checkpoints, and Trainer's save on notice."""

# The order matters: `--resume` must choose a checkpoint before `train` looks for one.
from surefoot.protection.hooks.transformers import pretrained, trainer

# isort: split
from surefoot.protection.hooks.transformers import preemption

__all__ = ["preemption", "pretrained", "trainer"]
