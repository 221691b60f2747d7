"""Stands in for a library that protection hooks, where a real one would be slow or absent."""

import types

from surefoot.protection import path_saver, sets


def saving_a_checkpoint(folder, saver="test", **options):
    """What is written in `folder` inside this context is one checkpoint, as Trainer's is."""
    return sets.writing(folder, saver, **options)


def save_pretrained(folder, write, files, needs):
    """`write(to)` makes the files elsewhere, and they then move into `folder` together."""
    sets.save_staged(folder, None, write, files=files, needs=needs)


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
