"""Inputs whose checksums are right, and that once crashed a reader or took its memory."""

import gzip
import tracemalloc

import numpy as np
import pytest
from support.forgeries import forged
from support.records import header

import surefoot

pytestmark = pytest.mark.portable


@pytest.fixture(autouse=True)
def little_memory():
    surefoot.Run, surefoot.read_records  # noqa: B018 (imports them)
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20


@pytest.mark.parametrize(
    "name",
    [
        "m8[0s]",
        "M8[s/0]",
        r"[('a', 'M8[s\x2f0]')]",
        "[('a', [('b', b'M8[s/0]')])]",
        "[('a', 'i8', 'M8[s/0]')]",
        "[('a', ('i8', 'M8[s/0]'))]",
    ],
)
def test_a_type_that_numpy_would_crash_on_is_damage(tmp_path, name):
    checkpoint = forged(tmp_path, {}, {"kind": "numpy", "value": [name, "AAAAAAAAAAA="]})
    with pytest.raises(surefoot.DamagedError, match="not a type of plain data"):
        checkpoint.load()


def test_unusual_types_still_load(tmp_path):
    record = [(("title", "a/0]"), "M8[10ms]", (2,)), ("b", [("c", "U2"), ("d", "?")])]
    state = [np.zeros(2, np.dtype(record, align=True)), np.zeros(1, "m8"), np.zeros(1, "V3")]
    with surefoot.Run(tmp_path) as run:
        loaded = run.save(1, state).result().load()
    assert [array.dtype for array in loaded] == [array.dtype for array in state]


@pytest.mark.parametrize("style", ["U99999999", "S99999999"])
def test_strings_are_not_padded_without_limit(tmp_path, style):
    tree = {"kind": "tensor", "name": "s", "strings": style}
    loaded = forged(tmp_path, {"s": np.array(["ab"])}, tree).load()
    assert loaded.dtype == object and loaded.tolist() == ["ab" if style[0] == "U" else b"ab"]


def test_a_width_of_zero_does_not_mean_that_of_the_longest(tmp_path):
    strings = np.array([b"x" * 20_000] + [b""] * 20_000, object)
    tree = {"kind": "tensor", "name": "s", "strings": "S0"}
    assert forged(tmp_path, {"s": strings}, tree).load().tolist() == strings.tolist()


def test_a_small_compressed_file_cannot_claim_a_large_record(tmp_path):
    (tmp_path / "a").write_bytes(gzip.compress(header(200 << 20)))
    with pytest.raises(surefoot.DamagedError, match="ends inside the record"):
        list(surefoot.read_records(tmp_path / "a"))


def test_a_record_that_compresses_as_far_as_any_can_is_read(tmp_path):
    with surefoot.RecordWriter(tmp_path / "a", compression="gzip") as writer:
        writer.write(bytes(4 << 20))
    assert list(map(len, surefoot.read_records(tmp_path / "a"))) == [4 << 20]


def test_tensors_cannot_multiply_a_file_by_overlapping(tmp_path):
    def share(contents):
        for number in range(100):
            contents.pieces[str(number)] = [contents.pieces["w"][0]._replace(offset=number)]

    tree = [{"kind": "tensor", "name": str(number)} for number in range(100)]
    with pytest.raises(surefoot.DamagedError, match="overlap"):
        forged(tmp_path, {"w": np.zeros(1 << 20, np.uint8)}, tree, share).load()


def test_a_tree_cannot_multiply_bytes_by_naming_them_again(tmp_path):
    tree = [{"kind": "tensor", "name": "w", "from": "bytes"}] * 100
    with pytest.raises(surefoot.DamagedError, match="twice"):
        forged(tmp_path, {"w": bytes(1 << 20)}, tree).load()


@pytest.mark.parametrize("kind", ["dict", "namedtuple", "dataclass"])
def test_a_key_that_comes_twice_is_damage(tmp_path, kind):
    tree = {"kind": kind, "name": "Pair", "keys": ["a", "a"], "items": [1, 2]}
    with pytest.raises(surefoot.DamagedError, match="malformed"):
        forged(tmp_path, {}, tree).load()


@pytest.mark.parametrize(
    ("array", "form"),
    [
        (np.zeros((2, 8), np.uint8), {"dtype": "datetime64[s]"}),
        (np.array([b"a", b"b"], object), {"strings": "U1"}),
    ],
)
def test_a_tensor_cannot_be_read_in_two_forms(tmp_path, array, form):
    node = {"kind": "tensor", "name": "w"}
    with pytest.raises(surefoot.DamagedError, match="two forms"):
        forged(tmp_path, {"w": array}, [node, node | form]).load()


def test_bytes_cannot_pass_for_strings(tmp_path):
    tree = [{"kind": "tensor", "name": "w", "dtype": "string"}]
    checkpoint = forged(tmp_path, {"w": np.zeros((2, 8), np.uint8)}, tree)
    with pytest.raises(surefoot.DamagedError, match="does not hold"):
        checkpoint.load([np.array([b"a", b"b"], object)])


@pytest.mark.parametrize("field", ["__class__", "__dict__", "__weakref__"])
def test_a_field_that_no_instance_can_hold_is_damage(tmp_path, field):
    tree = {"kind": "dataclass", "name": "Settings", "keys": [field], "items": ["a"]}
    with pytest.raises(surefoot.DamagedError, match="malformed"):
        forged(tmp_path, {}, tree).load()
