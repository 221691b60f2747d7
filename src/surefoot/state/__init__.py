"""Objects to named tensors and a tree of JSON, and back. docs/state.md has the rules."""

from surefoot.state.capturing import Captured, capture
from surefoot.state.options import Options, Rename
from surefoot.state.restoring import prepare, restore
from surefoot.state.snapshots import Snapshotter
from surefoot.state.streaming import one_target
from surefoot.state.trainable import note_resume

__all__ = [
    "Captured",
    "Options",
    "Rename",
    "Snapshotter",
    "capture",
    "note_resume",
    "one_target",
    "prepare",
    "restore",
]
