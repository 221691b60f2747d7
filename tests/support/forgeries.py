"""Files as a crash, another release or an adversary would have left them."""

import contextlib
from pathlib import Path

import pytest

import surefoot
from support.runs import index_of
from surefoot.codec import bundle, manifest, state_file, table
from surefoot.protection import disposal
from surefoot.protection.mirror import records
from surefoot.storage import drafts, open_store, rescue, staging


def forged(folder, state, tree, change=lambda contents: None):
    """A checkpoint of `state`, with another tree and perhaps other entries in its index."""
    with surefoot.Run(folder) as run:
        checkpoint = run.save(1, state).result()
    reader = checkpoint._reference.open()
    change(reader.contents)
    blocks = manifest.blocks(reader.manifest, tree)
    index_of(checkpoint).write_bytes(table.build(bundle.index_items(reader.contents), blocks))
    return checkpoint


@contextlib.contextmanager
def as_a_later_release():
    """What is saved meanwhile claims a format that does not exist yet."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifest, "FORMAT_VERSION", 99)
        yield


def state_file_naming(prefix):
    """The bytes of TensorFlow's file `checkpoint`."""
    return state_file.render([str(prefix)])


def set_aside(path, kind):
    """Moves `path` as protection would, and returns where it is."""
    kinds = {"earlier": disposal.EARLIER, "unfinished": disposal.UNFINISHED, "kept": disposal.KEPT}
    return disposal.set_aside(str(path), kinds[kind])


def begin_a_save(path):
    """To others, this process now looks like a protected script that is saving `path`."""
    stage = staging.Stage(open_store(path.parent))
    stage.begin(path.name)
    return stage


def leave_a_whole_save(path, write):
    """`write(to)` makes the files. They are sealed, but never get their names."""
    stage = begin_a_save(path)
    write(Path(stage.staged(path.name)))
    stage.flush()
    stage.seal()


def draft_of(path):
    """A name under which this process might write `path` until it is whole."""
    return Path(drafts.new_path(str(path)))


def rescue_folder_of(destination):
    """Makes the folder to which saves for `destination` are rescued."""
    return Path(rescue.make(str(destination)))


def rename_in_the_mirrors_record(mirror, name, new_name):
    """Returns the path of the newest record, which then has only that file."""
    newest = max((mirror / records.RECORDS).glob("*.json"))
    record = records.decode_record(newest.read_bytes())
    newest.write_bytes(records.encode(record._replace(files={new_name: record.files[name]})))
    return newest
