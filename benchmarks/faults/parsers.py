"""What the fuzzer feeds: for each parser, some valid inputs and a function that reads one.

Checksums would stop nearly every input at the door, so they are waived or made to fit. Where an
input has several forms, its first byte chooses.
"""

import collections
import contextlib
import copy
import dataclasses
import gzip
import json
import random
import struct
import zlib
from pathlib import Path
from unittest import mock

import cramjam
import numpy as np

import surefoot
from surefoot import state
from surefoot.catalog.lookup import resolve
from surefoot.codec import bundle, crc, example, example_batch, framing, protos, slices, table
from surefoot.codec import state_file as state_file_format
from surefoot.codec.dtypes import BY_NAME, TensorInfo
from surefoot.formats.base import Reference
from surefoot.formats.tensorflow import TENSORFLOW
from surefoot.run.checkpoint import Checkpoint

SEPARATOR = b"|~|"
Pair = collections.namedtuple("Pair", "left right")
Settings = dataclasses.make_dataclass("Settings", ["rate", "name"])


def refusing():
    """Surefoot's own errors are the right answer to bad input."""
    return contextlib.suppress(surefoot.SurefootError)


def varied_state():
    ordered = collections.OrderedDict(w=np.ones((2, 3), np.float32))
    ordered._metadata = {"": {"version": 1}}
    return {
        "model": ordered,
        "text": [np.array(["a", "bc"]), np.array([b"x"], object), b"y" * 5000],
        "odd": (np.zeros(2, "i2,f4"), np.zeros(1, "M8[s]"), np.array(2), np.float16(1)),
        "scalars": [None, True, 1 << 70, float("inf"), 1j, "\ud800", b"z", range(3), {1}],
        "keys": {(1, "a"): frozenset([2]), 3: collections.Counter("aa")},
        "records": [Pair(1, 2), Settings(0.1, "adam")],
        "queues": [collections.deque([1], 4), collections.defaultdict(list)],
        "generator": np.random.default_rng(0),
    }


def parsed(data):
    return table.Table(lambda offset, size: data[offset : offset + size], len(data))


class Parser:
    def __init__(self, folder: Path):
        self.folder = folder

    def mutate(self, data, draws, mutate_bytes):
        return mutate_bytes(data)


class Index(Parser):
    """Has a real checkpoint, whose index is swapped for the fuzzer's."""

    def __init__(self, folder):
        super().__init__(folder)
        with surefoot.Run(folder, background=False) as run:
            saved = run.save(1, varied_state(), metrics={"loss": 0.5}).result()
        self.file = Path(saved.path + ".index")
        self.original = self.file.read_bytes()
        self.reference = resolve(self.file)

    def load(self, reference, index):
        (self.folder / reference.index_file).write_bytes(index)
        with refusing():
            checkpoint = Checkpoint(reference)
            repr((checkpoint, checkpoint.time, checkpoint._about.metrics))
            reader = reference.open()
            with refusing():
                reader.verify()
            with refusing():
                state.restore(reader)
            with refusing():
                state.restore(reader, varied_state())


class Table(Index):
    """LevelDB's table and Snappy, and the V2 and V1 checkpoints inside one."""

    def seeds(self):
        halves = [((0, 1), (0, -1)), ((1, 1), (0, -1))]
        pieces = [
            bundle.Piece(0, 12 * n, 12, 0, "float32", (1, 3), "w", extents)
            for n, extents in enumerate(halves)
        ]
        info = TensorInfo("float32", (2, 3))
        sliced = list(bundle.index_items(bundle.Contents(1, {"w": info}, {"w": pieces})))
        block, _ = table._block(sliced)
        seeds = [
            b"\0" + self.original,
            b"\1" + self.original,
            b"\2" + self._joined(parsed(self.original).items()),
            b"\2" + self._joined(sliced),
            b"\4" + block,
            b"\5" + bytes(cramjam.snappy.compress_raw(block)),
        ]
        lists = {"float32": "floats", "int8": "ints", "bfloat16": "halves", "string": "strings"}
        for dtype, field in lists.items():
            message, extents = protos.checkpoint.SavedSlices, ((0, -1),)
            listed = {"name": b"w", "dtype": BY_NAME[dtype].code, "slices": [{"extent": [{}]}]}
            listing = message(meta={"tensors": [{**listed, "shape": {"dim": [{"size": 2}]}}]})
            values = message(data={"values": {field: [b"a", b""] if dtype == "string" else [1, 2]}})
            items = {b"": listing, slices.key(b"w", extents): values}.items()
            seeds.append(b"\3" + self._joined((k, v.SerializeToString()) for k, v in items))
        return seeds

    @staticmethod
    def _joined(items):
        return SEPARATOR.join(part for item in items for part in item)

    def read(self, data):
        form, body = sum(data[:1]) % 6, data[1:]
        if form == 0:
            return self.load(self.reference, body)
        with mock.patch.object(crc, "mask", lambda _: mock.ANY):
            if form == 1:
                return self.load(self.reference, body)
            if form >= 4:  # One block, plain or compressed.
                stored = bytearray(table.build([], {b"block": body}))
                stored[len(body)] = form - 4
                with refusing():
                    bundle.parse_index(parsed(bytes(stored)).items_in((0, len(body))))
                return None
            parts = body.split(SEPARATOR)
            index = table.build(zip(parts[::2], parts[1::2]), {})
            v1 = Reference(TENSORFLOW, self.reference.store, "v1.ckpt", ("v1.ckpt",))
            return self.load(self.reference if form == 2 else v1, index)


class Manifest(Index):
    """The manifest and the state's tree, in an otherwise sound checkpoint."""

    VALUES = (
        *(None, True, 0, -1, 2**31, 2**63, 10**400, 1e308, float("nan"), [], {}, [[]], [0] * 70),
        *("", "nan", "\ud800", "\0", "class", "__class__", "__init__", "__slots__", "mro", "_"),
        *("O", "V0", "U0", "S0", "T", "U999999999", "S999999999", "V999999999", "(9999,9999)u1"),
        *("M8", "m8[0s]", "M8[s/0]", "2u4", "u1,O", "[('a','O')]", "[" * 300, "bfloat16", "int4"),
        *("torch", "keras", "numpy", "random", "torch.value.x", "random.Random", "ff" * 4000),
    )

    def __init__(self, folder):
        super().__init__(folder)
        index = parsed(self.original)
        self.items = list(index.items())
        self.blocks = {name: index.block(handle) for name, handle in index.meta().items()}
        self.names = sorted(self.blocks)
        slots = list(self._slots([json.loads(block) for block in self.blocks.values()]))
        self.keys = sorted({key for _, key in slots if isinstance(key, str)})
        self.parts = [holder[key] for holder, key in slots]

    def seeds(self):
        return [bytes([n]) + self.blocks[name] for n, name in enumerate(self.names)]

    def read(self, data):
        name = self.names[sum(data[:1]) % len(self.names)]
        self.load(self.reference, table.build(self.items, self.blocks | {name: data[1:]}))

    def mutate(self, data, draws, mutate_bytes):
        """Mostly changes one value, since changing a byte seldom leaves JSON."""
        if draws.random() < 0.1:
            return mutate_bytes(data)
        try:
            root = [json.loads(data[1:])]
            holder, key = draws.choice(list(self._slots(root)))
        except (ValueError, RecursionError):
            return draws.choice(self.seeds())
        value = copy.deepcopy(draws.choice(draws.choice([self.VALUES, self.parts])))
        choice = draws.random()
        if choice < 0.1 and holder is not root:
            del holder[key]
        elif choice < 0.25 and isinstance(holder, dict):
            holder[draws.choice(self.keys)] = value
        elif choice < 0.45 and isinstance(holder[key], str):
            holder[key] = mutate_bytes(holder[key].encode("utf-8", "replace")).decode("latin-1")
        else:
            holder[key] = value
        return data[:1] + json.dumps(root[0], separators=(",", ":")).encode()

    def _slots(self, value):
        if isinstance(value, (list, dict)):
            for key in range(len(value)) if isinstance(value, list) else value:
                yield value, key
                yield from self._slots(value[key])


class StateFile(Parser):
    def seeds(self):
        text = state_file_format.render(["ckpt-1", "模型/ckpt-2"]).decode()
        text += "all_model_checkpoint_timestamps: [1.5, 2e9]\r\nlast_preserved_timestamp: inf # x\n"
        text += r"""all_model_checkpoint_paths: 'C:\new\u00e9\x41' other { [a.b]: <c: -1> }"""
        return [text.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be")]

    def read(self, data):
        state_file_format.resembles(data)
        with refusing():
            found = state_file_format.parse(data)
            for path in (found.latest, *found.all):
                assert isinstance(state_file_format.base_name(path), str)


class Records(Parser):
    """Framing, plain and compressed, and the Examples inside, singly and in batches."""

    FEATURES = (
        None,
        {"n": ("int64", (None,)), "x": ("float32", (2,), 0.0), "s": "bytes"},
        {"steps": ("int64", (None, None)), "x": ("float32", (None, 2))},
    )

    def seeds(self):
        first = example.encode({"n": [1, 300, -1], "x": [0.5, 2.0], "s": b"ab"})
        second = example.encode({"n": [70000], "s": [b"a", b""], "none": []})
        steps = {"steps": [{"int64_list": {"value": [1, 2]}}, {}]}
        sequence = example.messages.Example(lists={"entries": [{"key": b"steps", "value": steps}]})
        framed = b"".join(map(framing.frame, (first, second, b"")))
        claim = struct.pack("<Q", len(first)) + first
        return [
            *(b"\0" + pack(framed) for pack in (bytes, gzip.compress, zlib.compress)),
            *(bytes([form]) + claim + SEPARATOR + claim for form in (1, 2)),
            *(b"\3" + first + SEPARATOR + other for other in (first, second)),
            b"\3" + sequence.SerializeToString(),
        ]

    def read(self, data):
        form, body = sum(data[:1]) % 4, data[1:]
        parts, path = body.split(SEPARATOR), self.folder / "data.tfrecord"
        if form == 3:
            return self._examples(path, parts[:4])
        if form:  # Each part claims a length, true or not, and has checksums that fit.
            pieces = [piece for part in parts for piece in (part[:8], part[8:])]
            body = b"".join(p + struct.pack("<I", crc.masked_crc(p)) for p in pieces)
        path.write_bytes(gzip.compress(body, 1) if form == 2 else body)
        with refusing():
            list(surefoot.read_records(path, skip_damaged=1000))
        return None

    def _examples(self, path, records):
        with contextlib.suppress(example_batch.Irregular):
            # The quick parser may give up, but may not disagree with protobuf.
            columns = example_batch.columns(records, None)
            rows = list(map(example.decode, records))
            assert set(columns) == {name for row in rows for name in row}
            for name, column in columns.items():
                values = np.concatenate([row[name] for row in rows if name in row])
                np.testing.assert_array_equal(column.values, values, strict=True)
        path.write_bytes(b"".join(map(framing.frame, records)) * (16 // len(records) + 1))
        features = random.Random(crc.crc32c(records[0])).choice(self.FEATURES)
        for batch_size in (None, 32):
            with refusing():
                next(surefoot.read_examples(path, features, batch_size=batch_size))
