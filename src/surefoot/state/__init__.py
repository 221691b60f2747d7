"""Objects to named tensors and a tree of JSON, and back. docs/state.md has the rules."""

from surefoot.state.capture import Captured, capture
from surefoot.state.options import Options, Rename
from surefoot.state.restore import prepare, restore
from surefoot.state.second_pass import one_target
from surefoot.state.snapshots import Snapshotter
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
