"""Stands in for a library that protection hooks, where a real one would be slow or absent."""

import contextlib
import types

from surefoot.protection import path_saver, sets
from surefoot.protection.stage import recovery, transaction


def saving_a_checkpoint(folder, saver="test", **options):
    """What is written in `folder` inside this context is one checkpoint, as Trainer's is."""
    return sets.writing(folder, saver, **options)


def save_pretrained(folder, write, files, needs):
    """`write(to)` makes the files elsewhere, and they then move into `folder` together."""
    sets.save_staged(folder, None, write, files=files, needs=needs)


@contextlib.contextmanager
def saving_files(prefix):
    """Yields a function from a suffix to where that file is written. All are published together."""
    with transaction.staged(prefix) as stage:
        yield lambda suffix="": stage.staged(stage.subject + suffix)


def path_to_load(path):
    """Where a hooked loader would read `path`, once interrupted saves have been dealt with."""
    return recovery.readable(path)


def sealed_in(folder):
    """The names that its seal covers. Their files must verify."""
    return sets.sealed_names(sets.require(folder))


def whole_among(folders):
    """Those that a resume would accept."""
    return sets.whole(folders)


def hooked(save):
    """`save(path)`, protected as `torch.save` is."""
    library = types.SimpleNamespace(save=save)
    path_saver.protect_saver(library, "save", "path", lone_file=True)
    return library.save
