"""The checkpoint formats, a module each. A new one is a module and an entry in `FORMATS`."""

from surefoot.formats.base import Format
from surefoot.formats.native import NATIVE
from surefoot.formats.tensorflow import TENSORFLOW

# A folder's checkpoints are in this order, oldest first. A file belongs to the first that finds it.
FORMATS: dict[str, Format] = {
    each.name: each
    for each in (
        TENSORFLOW,
        NATIVE,
        # Other libraries' folders.
        # Other libraries' files.
        # What is named like a checkpoint, and is none.
    )
}
