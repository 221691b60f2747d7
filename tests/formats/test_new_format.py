"""A new format is one class and one entry in `FORMATS`. The API and the commands then take it."""

import numpy as np
import pytest
from support.commands import command, contents  # noqa: F401

import surefoot
from surefoot.codec.dtypes import TensorInfo
from surefoot.codec.manifest import Manifest
from surefoot.formats import FORMATS, read_errors
from surefoot.formats.base import Format, Reference
from surefoot.storage import read_bytes

pytestmark = pytest.mark.portable


class Doubled(Format):
    """`STEP.twice` holds four bytes, and then the same four as their check."""

    name = "Doubled"

    def discover(self, listing):
        found = filter(None, (self.resolve(listing, name) for name in listing.files))
        return sorted(found, key=lambda each: self.step_in(each.prefix))

    def resolve(self, listing, name):
        if name.endswith(".twice") and listing.has_file(name):
            return Reference(self, listing.store, name, (name,))
        return None

    def step_in(self, prefix):
        return int(prefix.removesuffix(".twice"))

    def describe(self, reference):
        return Manifest("", self.step_in(reference.prefix), 0.0, {}, ())

    def open(self, reference):
        return DoubledReader(reference)


class DoubledReader:
    tree, data_files = None, ()

    def __init__(self, reference):
        self.reference, self.path = reference, reference.path
        self.tensors = {"w": TensorInfo("uint8", (4,))}

    def read(self, names):
        _, store, name, _ = self.reference
        data = read_bytes(store, name, 0, 8)
        if data[:4] != data[4:]:
            raise read_errors.damage(store, name, "its halves differ")
        return {"w": np.array(list(data[:4]), np.uint8)}

    def verify(self, copy=None):
        self.read(["w"])

    def stored_size(self, name):
        return 8

    def blocks(self, name):
        return iter(self.read([name]).values())


def test_everything_takes_it(tmp_path, monkeypatch, command):  # noqa: F811
    monkeypatch.setitem(FORMATS, Doubled.name, Doubled())
    (run := tmp_path / "run").mkdir()
    for step in (9, 10, 11):
        (run / f"{step}.twice").write_bytes(bytes([step] * 8))
    before = contents(run)
    assert [each.step for each in surefoot.checkpoints(run)] == [9, 10, 11]
    assert [each.step for each in surefoot.watch(run, every=True, timeout=0)] == [9, 10, 11]
    for words in (["ls"], ["show", "--stats"], ["verify"], ["doctor"], ["repair"]):
        command(words[0], run, *words[1:])
    command("prune", run, "--last=1", "--tensorflow", "--yes")
    command("cp", run, tmp_path / "copy")
    assert contents(run) == contents(tmp_path / "copy") == before
    command("diff", run / "9.twice", run, status=1)
    command("export", run, tmp_path / "w.npz")
    assert np.load(tmp_path / "w.npz")["w"][0] == 11

    (run / "11.twice").write_bytes(b"12345678")
    assert "its halves differ" in command("verify", run, status=1).out
    with surefoot.Run(run) as writer:
        assert writer.resume({"w": np.zeros(4, np.uint8)})[1] == 10
