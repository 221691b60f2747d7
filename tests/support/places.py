"""Files in a place that `pathlib` cannot reach: a bucket, or a folder on a simulated disk."""

import importlib.util
import sys

from surefoot.codec import state_file
from surefoot.storage import open_store, read_bytes, write_bytes


def write_file(place, name, data):
    write_bytes(open_store(place), name, data)


def read_file(place, name):
    store = open_store(place)
    return read_bytes(store, name, 0, store.stat(name).size + 10)


def delete_file(place, name):
    open_store(place).delete(name)


def names_at(place, folder=""):
    return list(open_store(place).list(folder))


def path_of(place, name):
    return open_store(place).locate(name)


def named_as_latest(place):
    """By TensorFlow's state file, `checkpoint`, which must parse."""
    return state_file.parse(read_file(place, "checkpoint")).latest


def forbid_clients(monkeypatch):
    """No client of a bucket can be made, so a URL that is wrongly accepted reaches nothing."""
    module = "surefoot.storage.bucket"
    assert importlib.util.find_spec(module)
    monkeypatch.setitem(sys.modules, module, None)


def treat_folders_as_remote(monkeypatch):
    """Surefoot then spares requests as it does for a bucket."""
    monkeypatch.setattr("surefoot.storage.local.LocalStore.is_remote", True)
