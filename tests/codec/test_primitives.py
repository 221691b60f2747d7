import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surefoot.codec import bundle, crc, slices, strings, table
from surefoot.codec.wire import MalformedError

pytestmark = pytest.mark.portable
seeded = settings(derandomize=True, max_examples=60)

# `a` = float32 [1, 2] and `s` = ["ab", ""], as TensorFlow writes them.
STOCK_INDEX = bytes.fromhex(
    "000006 08011a020801 00010f 61 0801 120412020802 2808 35593ce535"
    "000111 73 0807 120412020802 2008 2808 359188b04d 00000000 01000000 00 b5627437"
    "00000000 01000000 00 c0f2a1b0 000102 74 0039 00000000 01000000 00 087f7258 3e08 4b0e"
    + "00" * 36
    + "57fb808b247547db"
)


def parse(data):
    return table.Table(lambda offset, size: data[offset : offset + size], len(data))


def test_checksum_vectors():
    assert (crc.masked_crc(b""), crc.masked_crc(b"123456789")) == (0xA282EAD8, 0xC78AB0E5)


@seeded
@given(st.binary(), st.binary(max_size=5000))
def test_checksums_combine(a, b):
    assert crc.combine(crc.crc32c(a), crc.crc32c(b), len(b)) == crc.crc32c(a + b)


def test_an_index_is_read_and_written_as_tensorflow_does():
    items = list(parse(STOCK_INDEX).items())
    contents = bundle.parse_index(items)
    assert contents.tensors == {"a": ("float32", (2,)), "s": ("string", (2,))}
    assert list(bundle.index_items(contents)) == items
    (piece,) = contents.pieces["s"]
    assert strings.encode("string", [b"ab", b""]) == (bytes.fromhex("020078270b346162"), piece.crc)


def test_every_flipped_bit_of_a_table_shows():
    for bit in range(8 * len(STOCK_INDEX)):
        data = bytearray(STOCK_INDEX)
        data[bit // 8] ^= 1 << bit % 8
        with pytest.raises(MalformedError):
            parsed = parse(bytes(data))
            parsed.meta(), list(parsed.items())


@seeded
@given(st.dictionaries(st.binary(max_size=200), st.binary(max_size=200)), st.binary())
def test_tables_round_trip(items, extra):
    parsed = parse(table.build(items.items(), {b"extra": extra}))
    assert list(parsed.items()) == sorted(items.items())
    assert parsed.block(parsed.meta()[b"extra"]) == extra


@seeded
@given(st.sampled_from(["string", "variant"]), st.lists(st.binary(max_size=300)))
def test_strings_round_trip(dtype, items):
    data, checksum = strings.encode(dtype, items)
    assert strings.decode(dtype, memoryview(data), len(items), False) == (items, checksum)


def test_slice_keys():
    assert slices.key(b"w", ((0, 100), (0, -1))).hex() == "00770001010280c064807f"
    assert slices.key(b"a", ()).hex() == "0061000100"
    assert slices.key(b"\0\xff", ((8191, 8192),)).hex() == "0000ffff0000010101dfffe02000"


def test_slices_must_cover_their_tensor():
    top, bottom = np.s_[0:2, 0:3], np.s_[2:4, 0:3]
    assert slices.cover([top, bottom], (4, 3))
    assert not slices.cover([top], (4, 3))
    assert not slices.cover([top, np.s_[1:3, 0:3]], (4, 3))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"shape": (1 << 40,)}, "does not fit its shape"),
        ({"shape": (1 << 40,), "dtype": "string"}, "does not fit its shape"),
        ({"shape": (-2,)}, "impossible shape"),
        ({"shape": (0, 1 << 62, 1 << 62), "size": 0}, "impossible shape"),
        ({"shard": 1}, "outside"),
        ({"offset": -8}, "outside"),
    ],
)
def test_an_impossible_entry_is_refused(change, words):
    piece = bundle.Piece(0, 0, 8, 0, "float32", (2,), "a")._replace(**change)
    with pytest.raises(MalformedError, match=words):
        bundle.parse_index(bundle.index_items(bundle.Contents(1, {}, {"a": [piece]})))


def test_a_snappy_block_that_claims_4_gb_is_refused():
    with pytest.raises(MalformedError, match="impossible size"):
        table._unsnap(b"\xff\xff\xff\xff\x0f\0a")
