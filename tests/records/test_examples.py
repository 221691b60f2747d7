import random

import numpy as np
import pytest
from support.records import framed, write
from support.runs import flip

import surefoot
from surefoot.codec import example, example_batch
from surefoot.codec.wire import MalformedError, varint
from surefoot.records import examples
from surefoot.runtime.compatibility import zip_exactly

pytestmark = pytest.mark.portable


@pytest.fixture(params=[20, 2500, 1 << 20])
def piece(request, monkeypatch):
    """Batches are parsed in pieces of this many bytes."""
    monkeypatch.setattr(examples, "_PIECE", request.param)


def field(number, *parts):
    data = b"".join(parts)
    return bytes([number << 3 | 2]) + varint(len(data)) + data


def entry(key, *value):
    return field(1, field(1, key), field(2, *value))


def ints(*values):
    return field(3, field(1, bytes(values)))


def plain(value):
    """Comparable, types included."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.tolist() if value.dtype == object else value.tobytes()
    return value


def test_the_wire_form_is_tensorflows():
    assert example.encode({"k": [1, -1]}) == bytes.fromhex(
        "0a16 0a14 0a016b 120f 1a0d 0a0b 01 ffffffffffffffffff01"
    )


@pytest.mark.parametrize("count", [3, 40])  # Parsed one by one, and in step.
def test_batches(tmp_path, count, piece):
    rows = [
        {"n": n - 2, "image": np.full((2, 3), n / 2), "name": b"%d\0" % n, "tags": ["é"] * (n % 3)}
        | {"tokens": np.arange(n) * 99}
        | ({"weight": 0.5} if n % 2 else {})
        for n in range(count)
    ]
    path = write(tmp_path / "f", rows)
    features = {
        "n": int,
        "image": (np.float32, (2, 3)),
        "name": bytes,
        "tokens": ("int64", (None,)),
        "weight": ("float32", (), 1),
        "absent": (bytes, 2, "?"),
    }
    for extra in ({}, {"tags": (bytes, [None])}):
        (batch,) = surefoot.read_examples(path, features | extra, batch_size=64)
        assert batch["n"].tolist() == list(range(-2, count - 2))
        assert batch["image"].tolist() == [row["image"].tolist() for row in rows]
        assert [type(name) for name in batch["name"]] == [bytes] * count
        assert batch["name"].tolist() == [row["name"] for row in rows]
        assert plain(batch["tokens"]) == [plain(row["tokens"].astype(np.int64)) for row in rows]
        assert batch["weight"].tolist() == [row.get("weight", 1) for row in rows]
        assert batch["absent"].tolist() == [[b"?", b"?"]] * count
        assert all(batch[name].flags.writeable for name in ("n", "image", "weight"))
    assert [len(tags) for tags in batch["tags"]] == [n % 3 for n in range(count)]
    single = next(surefoot.read_examples(path, features))
    assert (single["n"], single["name"], single["image"].shape) == (-2, b"0\0", (2, 3))
    assert single["image"].flags.writeable
    (loose,) = surefoot.read_examples(path, batch_size=64)
    singles = list(surefoot.read_examples(path))
    assert plain(loose) == plain({name: [row.get(name) for row in singles] for name in loose})


@pytest.mark.parametrize("batch_size", [None, 32])
@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"m": 1}, "'n' is missing, in record 37 of .*f-00001.* has 'm'"),
        ({"n": 1.5}, "'n' is float32, not int64, in record 37 of .*f-00001"),
        ({"n": [1, 2]}, "'n' has 2 values.* in record 37 of .*f-00001"),
        (b"\xff", "record 37 of .*f-00001.* not an Example"),
    ],
)
def test_a_misfit_names_the_feature_and_the_record(tmp_path, batch_size, odd, words):
    write(tmp_path / "f", [odd if n == 87 else {"n": n} for n in range(100)], shard_records=50)
    with pytest.raises(surefoot.MismatchError, match=words):
        list(surefoot.read_examples(tmp_path, {"n": int}, batch_size=batch_size, shuffle=24))


def test_reading_goes_on_after_the_batch_with_a_misfit(tmp_path, piece):
    path = write(tmp_path / "f", [{"n": "one" if n == 1 else n} for n in range(6)])
    reader = surefoot.read_examples(path, {"n": int}, batch_size=4)
    with pytest.raises(surefoot.MismatchError, match="record 1 of"):
        next(reader)
    assert [batch["n"].tolist() for batch in reader] == [[4, 5]]


def test_damage_inside_a_batch_leaves_the_position_before_it(tmp_path, piece):
    records = [example.encode({"n": n}) for n in range(10)]
    path = write(tmp_path / "f", records)
    flip(path, len(framed(records[:6])))
    reader = surefoot.read_examples(path, {"n": int}, batch_size=4)
    with pytest.raises(surefoot.DamagedError):
        list(reader)
    lenient = surefoot.read_examples(path, {"n": int}, batch_size=4, skip_damaged=1)
    lenient.load_state_dict(reader.state_dict())
    assert [batch["n"].tolist() for batch in lenient] == [[4, 5, 7, 8], [9]]


@pytest.mark.parametrize(
    "record",
    [
        field(1, entry(b"k", field(3, b"\x08\x01\x08\x02"))),
        field(1, entry(b"k", field(3, field(1, b"\x01"), field(1, b"\x02")))),
        field(1, entry(b"k", field(3, field(1, b"\x01"), b"\x08\x02"))),
        field(1, entry(b"k", ints(9)), entry(b"k", ints(1, 2))),
        field(1, entry(b"k", ints(9))) + field(1, entry(b"k", ints(1, 2))),
        field(1, field(1, field(2, ints(1, 2)), field(1, b"k"))),
    ],
)
def test_every_valid_form_is_read(tmp_path, record):
    path = write(tmp_path / "f", [record] * 20)
    assert next(surefoot.read_examples(path, {"k": (int, 2)}))["k"].tolist() == [1, 2]
    batch = next(surefoot.read_examples(path, {"k": (int, None)}, batch_size=20))
    assert [row.tolist() for row in batch["k"]] == [[1, 2]] * 20


@pytest.mark.parametrize("bits", [7, 14, 28, 29, 63])
def test_whole_numbers_of_every_width(tmp_path, bits):
    random_ints = np.random.RandomState(0).randint(0, 1 << bits, (40, 1000), np.int64)
    rows = random_ints >> np.arange(1000) % bits
    rows[-1, -1] = -1 if bits == 14 else (1 << bits) - 1
    path = write(tmp_path / "f", [{"n": row} for row in rows])
    (batch,) = surefoot.read_examples(path, {"n": (int, 1000)}, batch_size=40)
    assert plain(batch["n"]) == plain(rows)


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


def test_records_of_differing_layout_in_one_batch(tmp_path):
    chance, rows = random.Random(0), []
    for n in range(40):
        row = {
            "i": [-n] * (n % 3 + 1),
            "f": [n / 4] * n + [0.5],
            "g": [n / 2, 1],
            "b": b"x" * 5 * n,
        }
        rows.append(dict(chance.sample(list(row.items()), chance.randint(1, 4))))
    path = write(tmp_path / "f", rows)
    (batch,) = surefoot.read_examples(path, batch_size=40)
    assert plain(batch) == {
        name: [plain(example.flat(row[name])) if name in row else None for row in rows]
        for name in "ifgb"
    }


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


def test_feature_lists(tmp_path):
    even = entry(b"even", field(1, ints(1, 2)), field(1, ints(3, 4)))
    ragged = entry(b"id", field(1, ints(5)), field(1))
    path = write(tmp_path / "f", [field(1, entry(b"id", ints(7))) + field(2, even, ragged)])
    features = {"id": int, "even": (int, (None, 2)), "id[]": (int, (None, None))}
    (row,) = surefoot.read_examples(path, features)
    assert (row["id"], row["even"].tolist()) == (7, [[1, 2], [3, 4]])
    assert [step.tolist() for step in row["id[]"]] == [[5], []]
    with pytest.raises(surefoot.MismatchError, match="0 values in step 1, not 1"):
        next(surefoot.read_examples(path, {"id[]": (int, None)}))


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


def test_what_cannot_be_written_or_specified_is_refused(tmp_path):
    with surefoot.RecordWriter(tmp_path / "f") as writer:
        for value in (None, 2**63, [2**63, -1], 2**70, 1e300, 1j, [1, "a"], [[1], [1, 2]], {}):
            with pytest.raises(TypeError, match="feature 'x'"):
                writer.write({"x": value})
        with pytest.raises(TypeError, match="bytes or a dict"):
            writer.write("text")
        writer.write({"x": True})
    assert [row["x"].tolist() for row in surefoot.read_examples(tmp_path)] == [[1]]
    for spec in ("float64", (int, (2, None)), (int, 3, [1, 2]), (int, (), "a"), (), None):
        with pytest.raises(TypeError, match="feature 'x'"):
            surefoot.read_examples(tmp_path, {"x": spec})
