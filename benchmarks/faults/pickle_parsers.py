"""What the fuzzer feeds to the readers of PyTorch's and NumPy's files."""

import io
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np

from surefoot import state
from surefoot.catalog.lookup import resolve
from surefoot.formats import archive

from .parsers import Parser, refusing

SAVED = Path(__file__).parents[2] / "tests/fixtures/torch-save"
ARRAYS = {
    "step": np.array(3),
    "columns": np.ones((2, 3), ">f4", "F"),
    "text": np.array(["a", "bc"]),
    "records": np.zeros(2, [("a", "i2", (2,)), ("b", [("c", ">M8[s]"), ("d", "S2")])]),
    "objects": np.array([{"a": np.ones(2)}, None]),
}


def written(save, *args, **kwargs):
    save(file := io.BytesIO(), *args, **kwargs)
    return file.getvalue()


def members_of(path):
    with zipfile.ZipFile(path) as file:
        return {name.partition("/")[2]: file.read(name) for name in file.namelist()}


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(data := io.BytesIO(), "w", method) as file:
        for name, content in members.items():
            file.writestr(f"archive/{name}", content)
    return data.getvalue()


class File(Parser):
    name = "x.pt"

    def read(self, data):
        (self.folder / self.name).write_bytes(data)
        # What a small file may expand to is lowered, to stay within what the fuzzer may allocate.
        with refusing(), mock.patch.object(archive, "FREE_EXPANSION", 1 << 20):
            reader = resolve(self.folder / self.name).open()
            with refusing():
                reader.verify()
            repr(state.restore(reader))
            for tensor in list(reader.tensors)[:3]:
                list(reader.blocks(tensor))


class TorchZip(File):
    def seeds(self):
        members = members_of(SAVED / "zip.pt")
        return [(SAVED / "zip.pt").read_bytes(), zipped(members, zipfile.ZIP_DEFLATED)]


class TorchPickle(File):
    """The input is the pickle, and is zipped with the storages under valid checksums."""

    def seeds(self):
        self.members = members_of(SAVED / "zip.pt")
        return [members_of(SAVED / name)["data.pkl"] for name in ("zip.pt", "protocol-5.pt")]

    def read(self, data):
        super().read(zipped({**self.members, "data.pkl": data}))


class TorchOlder(File):
    def seeds(self):
        return [(SAVED / "older.pt").read_bytes()]


class Npz(File):
    name = "x.npz"

    def seeds(self):
        return [written(save, **ARRAYS) for save in (np.savez, np.savez_compressed)]


class Npy(File):
    name = "x.npy"

    def seeds(self):
        return [written(np.save, array) for array in ARRAYS.values()]
