"""Encoding one `tf.train.Example`, and decoding many in step."""

import random

import numpy as np
import pytest
from support.compatibility import zip_exactly
from support.examples import entry, field, ints, plain

from surefoot.codec import example, example_batch
from surefoot.codec.wire import MalformedError

pytestmark = pytest.mark.portable


def test_the_wire_form_is_tensorflows():
    assert example.encode({"k": [1, -1]}) == bytes.fromhex(
        "0a16 0a14 0a016b 120f 1a0d 0a0b 01 ffffffffffffffffff01"
    )


@pytest.mark.parametrize("piece_bytes", [1, 7, 64, 1 << 16])
def test_numbers_and_records_may_straddle_the_pieces_decoded(monkeypatch, piece_bytes):
    monkeypatch.setattr(example_batch, "_PIECE", piece_bytes)
    chance = random.Random(0)
    edges = [0, -1, -(2**63), 2**63 - 1] + [2**n - k for n in (7, 14, 21, 28) for k in (0, 1)] * 3
    rows = [[], *(chance.choices(edges, k=chance.randrange(6)) for _ in range(60)), []]
    records = [example.encode({"n": np.array(row, np.int64)}) for row in rows]
    padded = field(1, entry(b"n", ints(0x81, 0x80, 0, 0x82, 0x80, 0x80, 0x80, 0)))
    column = example_batch.columns([*records, padded], None)["n"]
    assert column.counts.tolist() == [*map(len, rows), 2]
    assert column.values.tolist() == [n for row in rows for n in row] + [1, 2]
    for malformed in (ints(1, 0x80), ints(*[0x80] * 20, 1)):
        with pytest.raises(example_batch.Irregular):
            example_batch.columns([field(1, entry(b"n", malformed)), padded], None)


@pytest.mark.parametrize(
    "keys", [("a", "b"), ("b", "a"), ("a", "c"), ("a", "bb"), ("a",), ("a", "b", "c", "")]
)
@pytest.mark.parametrize("usual", [("a", "b"), ("", "b")])
def test_one_record_with_other_keys_keeps_its_own_values(usual, keys):
    rows = [
        {key: 10 * n + place for place, key in enumerate(keys if n == 1 else usual)}
        for n in range(3)
    ]
    found = [{}, {}, {}]
    for name, column in example_batch.columns(list(map(example.encode, rows)), None).items():
        for row, value in zip_exactly(column.rows, column.values):
            found[row][name] = value
    assert found == rows


def test_a_key_that_every_record_repeats_is_left_to_protobuf():
    with pytest.raises(example_batch.Irregular):
        example_batch.columns([field(1, entry(b"n", ints(1)), entry(b"n", ints(2)))] * 3, None)


@pytest.mark.parametrize("last", [[0], [2**56 - 1], [2**56], [-1], [1, 2], []])
def test_labels_of_every_width(last):
    rows = [*([2**bits - less] for bits in range(56) for less in (0, 1)), last]
    records = [example.encode({"n": np.array(row, np.int64)}) for row in rows]
    column = example_batch.columns(records, None)["n"]
    assert column.counts.tolist() == list(map(len, rows))
    assert column.values.tolist() == [n for row in rows for n in row]


@pytest.mark.filterwarnings("ignore:Unexpected end-group tag")
def test_parsing_in_step_agrees_with_protobuf_on_mangled_records():
    chance, agreed = random.Random(0), 0
    good = example.encode(
        {"a": [1, 300, -1], "b": [0.5, 2], "c": b"xy", "d": [b"p", b""], "e": [200, 5]}
    )
    for _ in range(1000):
        odd, place = bytearray(good), chance.randrange(len(good))
        odd[place] = chance.choice([0, 10, 18, 26, 128, odd[place] ^ 1, chance.randrange(256)])
        records = chance.sample([good, bytes(odd), good], 3)
        try:
            columns = example_batch.columns(records, None)
        except example_batch.Irregular:
            continue
        rows = [{}, {}, {}]
        for name, column in columns.items():
            pieces = np.split(column.values, column.counts.cumsum()[:-1])
            for row, values in zip_exactly(column.rows, pieces):
                rows[row][name] = values
        assert plain(rows) == plain([example.decode(record) for record in records])
        agreed += 1
    assert agreed > 200
    with pytest.raises(MalformedError):
        example.decode(good[:-1])
