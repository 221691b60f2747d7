import random

import numpy as np
import pytest
from support.examples import entry, field, ints, plain
from support.records import framed, write
from support.runs import flip
from support.thresholds import set_thresholds

import surefoot

pytestmark = pytest.mark.portable


@pytest.fixture(params=[20, 2500, 1 << 20])
def piece(request, monkeypatch):
    """Batches are parsed in pieces of this many bytes."""
    set_thresholds(monkeypatch, example_piece=request.param)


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
    records = [field(1, entry(b"n", ints(n))) for n in range(10)]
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
    dtypes = {"i": np.int64, "f": np.float32, "g": np.float32, "b": object}
    assert plain(batch) == {
        name: [
            plain(np.array(row[name], dtypes[name]).reshape(-1)) if name in row else None
            for row in rows
        ]
        for name in "ifgb"
    }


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
