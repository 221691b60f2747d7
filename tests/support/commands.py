"""Calls the command line in this process, and makes stock checkpoints without TensorFlow."""

import json
import runpy
import sys
import types
from typing import NamedTuple

import numpy as np
import pytest

from surefoot.codec import bundle, slices, state_file, table
from surefoot.codec.bundle import Piece
from surefoot.codec.crc import masked_crc
from surefoot.codec.dtypes import TensorInfo

# What `python -m surefoot` does, for a script that has something to do first
MAIN = "import runpy; runpy.run_module('surefoot', run_name='__main__')"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)


@pytest.fixture
def command(monkeypatch, capsys):
    def command(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["surefoot", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            runpy.run_module("surefoot", run_name="__main__")
        outcome = Outcome(int(ended.value.code or 0), *capsys.readouterr())
        assert outcome.status == status, outcome.out + outcome.err
        return outcome

    return command


def use_terminal(monkeypatch, columns=500, answer=None):
    """`command` then writes to a terminal. `answer()` gives what is typed at a question."""
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(sys, "stdin", types.SimpleNamespace(isatty=lambda: True, readline=answer))


def contents(folder):
    """Every name below, with a file's bytes."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


def write_stock(prefix, arrays, cuts=None):
    """`cuts` gives, by name, the extents of a tensor's slices. Slice n goes in shard n."""
    cuts = cuts or {}
    shards = [b""] * max(map(len, cuts.values()), default=1)
    described = bundle.Contents(len(shards), {}, {})
    for name, array in arrays.items():
        described.tensors[name] = TensorInfo(array.dtype.name, array.shape)
        for shard, extents in enumerate(cuts.get(name, [None])):
            part = array[slices.region(extents, array.shape)] if extents else array
            data = part.tobytes()
            place = shard, len(shards[shard]), len(data), masked_crc(data)
            piece = Piece(*place, array.dtype.name, part.shape, name, extents)
            described.pieces.setdefault(name, []).append(piece)
            shards[shard] += data
    prefix.parent.mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(shards):
        prefix.with_name(f"{prefix.name}.data-{number:05d}-of-{len(shards):05d}").write_bytes(data)
    index = table.build(bundle.index_items(described), {})
    prefix.with_name(f"{prefix.name}.index").write_bytes(index)


def stock_run(folder, steps):
    for step in steps:
        write_stock(folder / f"ckpt-{step}", {"w": np.full(8, step, np.float32)})
    (folder / "checkpoint").write_bytes(state_file.render([f"ckpt-{step}" for step in steps]))
    return folder
