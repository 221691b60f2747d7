import tracemalloc
import zlib

import ml_dtypes
import numpy as np
import pytest
from support.states import Snapshots, chunks_of, gather, round_trip, save, snapshot_of
from support.thresholds import set_thresholds

pytestmark = pytest.mark.portable

GRID = np.arange(24).reshape(2, 3, 4)
DTYPES = [
    *("?", "i1", "u8", "f2", ">f4", ">i8", ">c16", "c8", "g", "M8[ms]", ">m8[s]"),
    *("U3", ">U3", "S3", [("a", ">i2"), ("b", "f4", (2,))]),
    np.dtype([("a", "u1"), ("b", "f8")], align=True),
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    getattr(ml_dtypes, "float8_e3m4", "f4"),
    "T" if hasattr(getattr(np, "dtypes", None), "StringDType") else "U9",
]
LAYOUTS = [np.s_[...], np.s_[::-1, :, ::2], np.s_[0, 0, ::2], np.s_[1, 1, 1, ...], np.s_[:, :0]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("block_bytes", [3, 40, 1 << 20])
def test_every_type_and_layout(dtype, block_bytes, monkeypatch):
    set_thresholds(monkeypatch, array_block_bytes=block_bytes)
    for layout in LAYOUTS:
        array = GRID.astype(dtype)[layout].T
        for stored in (save(array), save(snapshot_of(array))):
            loaded = stored.load()
            assert loaded.shape == array.shape and loaded.dtype.name == array.dtype.name
            assert np.array_equal(loaded, array)
        target = np.zeros_like(array)
        stored.load(target)
        assert np.array_equal(target, array)


def test_how_unusual_types_are_stored():
    stored = save({"t": np.zeros(3, "M8[s]"), "s": np.array(["é"]), "v": np.zeros(1, "V3")})
    assert stored.tensors == {"t": ("uint8", (3, 8)), "s": ("string", (1,)), "v": ("uint8", (1, 3))}
    assert stored.arrays["s"][0] == "é".encode()
    assert stored.load()["v"].dtype == "V3"


@pytest.mark.parametrize("items", [["a\0", "\ud800"], [b"a\0", b""]])
def test_object_arrays_of_strings(items):
    assert round_trip(np.array(items, object)).tolist() == items


def test_what_cannot_be_filled_is_replaced():
    fixed = np.broadcast_to(0.0, (2,))
    loaded = round_trip([np.ones(2), np.array(["longer"])], [fixed, np.array(["a"])])
    assert [array.tolist() for array in loaded] == [[1, 1], ["longer"]]


def test_sources_view_the_live_memory():
    array = np.zeros(5_000_000, "f4")
    assert all(np.shares_memory(c, array) for c in chunks_of(array))


@pytest.mark.parametrize("shape", [(16_000_000,), (2, 8_000_000), (4000, 4000)])
def test_a_huge_awkward_array_is_streamed(shape):
    array = np.arange(16_000_000, dtype=">i4").reshape(shape)[::-1]
    expected = zlib.crc32(array.astype("<i4", order="C"))
    tracemalloc.start()
    try:
        crc = 0
        for chunk in chunks_of(array):
            crc = zlib.crc32(chunk, crc)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert crc == expected
    assert peak < 20e6


def test_a_snapshot_stays_still():
    state = {"big": np.arange(3e6), "small": np.ones(3, "u1"), "text": np.array(["a"], object)}
    snapshot = snapshot_of(state)
    for array in state.values():
        array[:] = 0
    loaded = save(snapshot).load()
    assert np.array_equal(loaded["big"], np.arange(3e6))
    assert (loaded["small"].tolist(), loaded["text"].tolist()) == ([1, 1, 1], ["a"])


def test_the_buffer_is_reused_grown_and_released():
    snapshots = Snapshots()

    def take(count):
        source = snapshots.take(np.arange(count)).tensors["value"]
        assert gather(source).tolist() == list(range(count))
        return next(source.chunks())

    first = take(100)
    assert np.shares_memory(first, take(100)) and np.shares_memory(first, take(50))
    larger = take(1000)
    snapshots.release()
    assert not np.shares_memory(larger, take(1000))
