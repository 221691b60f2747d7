"""What every store must do. A test class derives from this and supplies a `store` fixture."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from surefoot.storage import read_bytes, write_bytes


def content(store, name):
    return read_bytes(store, name, 0, store.stat(name).size + 10)


class StoreConformance:
    def test_an_absent_folder_lists_as_empty(self, store):
        assert store.list() == {}
        assert store.list("nowhere/deep") == {}

    @pytest.mark.parametrize("size", [0, 1, 4097, (17 << 20) + 3])
    @pytest.mark.parametrize("size_known", [True, False])
    def test_what_is_written_reads_back(self, store, size, size_known):
        data = random.Random(size).randbytes(size)
        with store.create("f", size if size_known else None) as sink:
            sink.write(data[:5])
            sink.write(np.frombuffer(data[5:3000], np.uint8))
            sink.write(memoryview(data)[3000:])
        assert store.list()["f"].size == store.stat("f").size == size
        assert content(store, "f") == data

    def test_a_buffer_may_be_reused_at_once(self, store):
        buffer = np.zeros(1 << 20, np.uint8)
        with store.create("f", 20 << 20) as sink:
            for value in range(20):
                buffer[:] = value
                sink.write(buffer)
        assert content(store, "f") == b"".join(bytes([value]) * (1 << 20) for value in range(20))

    def test_reads_fall_short_only_at_the_end(self, store):
        write_bytes(store, "f", b"0123456789")
        assert read_bytes(store, "f", 2, 3) == b"234"
        assert read_bytes(store, "f", 8, 5) == b"89"
        assert read_bytes(store, "f", 10, 5) == read_bytes(store, "f", 99, 5) == b""
        assert read_bytes(store, "f", 3, 0) == b""

    def test_an_absent_file_raises_file_not_found(self, store):
        write_bytes(store, "other", b"x")
        for name in ("f", "nowhere/f"):
            with pytest.raises(FileNotFoundError):
                store.stat(name)
            with pytest.raises(FileNotFoundError):
                read_bytes(store, name, 0, 1)

    def test_a_listing_is_one_level_deep(self, store):
        write_bytes(store, "a", b"1")
        write_bytes(store, "sub/deeper/b", b"22")
        assert {n: e.is_folder for n, e in store.list().items()} == {"a": False, "sub": True}
        assert store.list("sub/deeper")["b"].size == 2

    def test_parent_and_child_lead_to_the_same_files(self, store):
        write_bytes(store.child("sub"), "f", b"x")
        assert content(store, "sub/f") == b"x"
        above, name = store.child("sub").parent()
        assert (above.locate(), name) == (store.locate(), "sub")

    @pytest.mark.parametrize("name", ["模型", "Bördel", "my run", "run[1]", "a%20b", "#1+1"])
    def test_names_are_literal(self, store, name):
        if store.is_remote and sys.version_info < (3, 10) and not store.allows(name):
            with pytest.raises(OSError, match="another name"):
                store.stat(name)
            return
        write_bytes(store, f"{name}/{name}", b"x")
        assert list(store.list()) == list(store.list(name)) == [name]
        assert content(store, f"{name}/{name}") == b"x"

    def test_telling_the_time_leaves_nothing(self, store):
        write_bytes(store, "f", b"x")
        assert 0 <= store.now() - store.stat("f").modified < 300
        assert list(store.list()) == ["f"]

    def test_deleting_twice_is_no_error(self, store):
        write_bytes(store, "f", b"x")
        store.delete("f")
        store.delete("f", flush=True)
        store.delete("nowhere/f", flush=True)
        assert store.list() == {}

    def test_an_error_while_creating_leaves_nothing(self, store):
        with pytest.raises(KeyError), store.create("f", 40 << 20) as sink:
            sink.write(bytes(20 << 20))
            raise KeyError
        assert store.list() == {}

    def test_replace_shows_the_old_file_until_the_new_is_whole(self, store):
        for old, new in [(None, b"first"), (b"first", b"2nd")]:
            with store.replace("f") as sink:
                sink.write(new)
                assert (content(store, "f") if "f" in store.list() else None) == old
            assert content(store, "f") == new
        with pytest.raises(KeyError), store.replace("f") as sink:
            sink.write(b"never")
            raise KeyError
        assert list(store.list()) == ["f"]
        assert content(store, "f") == b"2nd"

    def test_threads_share_a_store(self, store):
        def round_trip(number):
            write_bytes(store, f"sub/{number}", bytes([number]) * 100)
            return content(store, f"sub/{number}")

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(round_trip, range(16))) == [bytes([n]) * 100 for n in range(16)]
