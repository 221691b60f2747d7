import gzip
import os
import sys
import zlib

import pytest
from support import failpoints
from support.records import COMPRESS, framed, header, losses_in, numbered, read, write
from support.runs import flip, python, warnings_in
from support.thresholds import set_thresholds

import surefoot

pytestmark = pytest.mark.portable
each_compression = pytest.mark.parametrize("compression", COMPRESS)


def test_the_framing_is_tensorflows():
    assert framed([b"abc", b""]) == bytes.fromhex(
        "0300000000000000 b099490e 616263 6e57f121 0000000000000000 29039807 d8ea82a2"
    )


@each_compression
def test_a_cut_at_any_byte_is_reported(tmp_path, compression):
    records, path = [b"one", b"", b"three" * 9], tmp_path / "f"
    data = COMPRESS[compression](framed(records))
    boundaries = {len(framed(records[:n])): n for n in range(3)} if not compression else {0: 0}
    for size in range(len(data)):
        path.write_bytes(data[:size])
        if size in boundaries:
            assert read(path) == records[: boundaries[size]]
            continue
        got = []
        with pytest.raises(surefoot.DamagedError) as caught:
            got.extend(surefoot.read_records(path))
        assert got == records[: len(got)]
        assert f"record {len(got)}, offset {len(framed(got))}:" in str(caught.value)


def test_any_flipped_byte_costs_exactly_its_record(tmp_path):
    records, path = numbered(4), tmp_path / "f"
    for number in range(4):
        start = len(framed(records[:number]))
        for offset in range(start, len(framed(records[: number + 1]))):
            path.write_bytes(framed(records))
            flip(path, offset)
            reader = surefoot.read_records(path, skip_damaged=1)
            assert list(reader) == records[:number] + records[number + 1 :]
            assert [(gap.record, gap.offset) for gap in reader.gaps] == [(number, start)]


def test_a_damaged_length_in_record_5_of_100_leaves_99_and_one_gap(tmp_path, caplog):
    records = numbered(100)
    path, offset = write(tmp_path / "f", records), len(framed(records[:5]))
    flip(path, offset + 1)
    reader = surefoot.read_records(path, skip_damaged=1, epochs=2)
    assert list(reader) == (records[:5] + records[6:]) * 2
    (warning,) = warnings_in(caplog)
    assert len(reader.gaps) == 1
    assert f"'{path}' is damaged at record 5, offset {offset}:" in warning

    strict = surefoot.read_records(path)
    assert [next(strict) for _ in range(5)] == records[:5]
    for _ in range(2):  # A caught error must not turn into a clean end.
        with pytest.raises(surefoot.DamagedError, match=f"record 5, offset {offset}.*skip_damaged"):
            next(strict)
    flip(path, -1)
    with pytest.raises(surefoot.DamagedError, match=r"record 99.*makes 2"):
        read(path, skip_damaged=1)


def test_records_lost_in_one_long_gap_count_against_the_limit(tmp_path):
    records = [bytes([n]) * 9000 for n in range(30)]
    path = write(tmp_path / "f", records)
    data = path.read_bytes()
    path.write_bytes(data[:9016] + bytes(9016 * 20) + data[9016 * 21 :])
    assert read(path, skip_damaged=20) == records[:1] + records[21:]
    with pytest.raises(surefoot.DamagedError):
        read(path, skip_damaged=19)


@each_compression
def test_a_fault_in_one_read_loses_nothing(tmp_path, monkeypatch, compression):
    records = numbered(300)
    path = write(tmp_path / "f", records, compression=compression)
    set_thresholds(monkeypatch, record_block_bytes=256)
    calls = []

    def read_into(real, name, offset, buffer):
        count = real(name, offset, buffer)
        calls.append(offset)
        if len(calls) == faulty:
            buffer[0] ^= 1
        return count

    failpoints.intercept("store: read", read_into, monkeypatch)
    for faulty in (1, 2, 4):
        calls.clear()
        assert read(path) == records
        assert len(calls) > faulty


@each_compression
def test_a_shard_cut_at_a_record_boundary_has_the_wrong_count(tmp_path, compression):
    records = numbered(10)
    path = write(tmp_path / "f", records, compression=compression)
    for kept in (7, 0):
        path.write_bytes(COMPRESS[compression](framed(records[:kept])))
        for paths in (path, tmp_path, tmp_path / "f*"):
            with pytest.raises(surefoot.DamagedError, match="written with 10 records"):
                read(paths)
        assert losses_in(path) == [(kept, 10 - kept)]
    path.write_bytes(framed([b"by another program"]))
    assert read(path) == [b"by another program"]
    assert read(write(path, records[:3])) == records[:3]


def test_what_tensorflow_drops_from_compressed_files_is_read_or_reported(tmp_path):
    records, path = numbered(20), tmp_path / "f"
    data = framed(records)
    for compress in (gzip.compress, zlib.compress):
        path.write_bytes(compress(data[:99]) + compress(b"") + compress(data[99:]))
        assert read(path) == records
    unfinished = zlib.compressobj(wbits=31)
    whole = gzip.compress(data)
    for damaged in (
        unfinished.compress(data) + unfinished.flush(zlib.Z_SYNC_FLUSH),
        whole + bytes(50),
        whole[:-8] + bytes(4) + whole[-4:],
    ):
        path.write_bytes(damaged)
        with pytest.raises(surefoot.DamagedError, match=r"record 20.*gzip stream"):
            read(path)
        assert read(path, skip_damaged=1) == records


@pytest.mark.parametrize("length", [0x088B1F, 0x9C78])
def test_a_length_that_looks_like_compression_is_a_length(tmp_path, length):
    assert read(write(tmp_path / "f", [bytes(length)])) == [bytes(length)]


@each_compression
def test_the_limit_on_a_record_can_be_raised(tmp_path, compression):
    records = [b"a", bytes(5 << 20), b"b"]
    path = write(tmp_path / "f", records, compression=compression)
    for limit in (1 << 20, (5 << 20) - 1):
        with pytest.raises(surefoot.DamagedError, match=r"record 1.*max_record_bytes"):
            read(path, max_record_bytes=limit)
    assert read(path, max_record_bytes=5 << 20) == records
    with pytest.raises(surefoot.DamagedError, match=r"record 1.*max_record_bytes"):
        read(write(path, [b"a", bytes(11)], compression=compression), max_record_bytes=10)


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_huge_lengths_and_bombs_are_refused_under_a_memory_cap(tmp_path):
    zeros = gzip.compress(bytes(16 << 20)) * 256
    (tmp_path / "plain").write_bytes(header(2**60) + bytes(99))
    (tmp_path / "gzip").write_bytes(gzip.compress(header(2**60)) + zeros)
    (tmp_path / "whole").write_bytes(gzip.compress(header(2**32 - 4)) + zeros)
    (tmp_path / "zeros").write_bytes(zeros)
    code = """
        import pathlib, resource, sys, psutil
        from surefoot import DamagedError, read_records
        cap = psutil.Process().memory_info().vms + (64 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
            try:
                next(read_records(path))
            except DamagedError as error:
                print(error)
    """
    done = python(code, tmp_path)
    lines = done.stdout.splitlines()
    assert ["limit of 268.4 MB" in line for line in lines] == [True] * 3 + [False], done.stderr


@pytest.mark.parametrize("change", ["delete", "cut", "grow", "replace"])
def test_a_file_that_changes_meanwhile_is_an_error(tmp_path, monkeypatch, change):
    set_thresholds(monkeypatch, record_block_bytes=256)
    path = write(tmp_path / "f", numbered(100))
    os.utime(path, (1e9, 1e9))
    reader, data = surefoot.read_records(path), path.read_bytes()
    next(reader)
    path.unlink()
    error, words = surefoot.NotFoundError, "vanished"
    if change != "delete":
        path.write_bytes({"cut": data[:500], "grow": data * 2, "replace": data}[change])
        error, words = surefoot.PathError, "changed"
    with pytest.raises(error, match=f"f' {words} while"):
        list(reader)


def test_removing_the_oldest_of_some_daily_files_draws_no_warning(tmp_path, caplog):
    for day in ("20240101", "20240102", "20240105"):
        with surefoot.RecordWriter(tmp_path / f"clicks-{day}") as writer:
            writer.write(day.encode())
    (tmp_path / "clicks-20240101").unlink()
    assert sorted(surefoot.read_records(tmp_path / "clicks-*")) == [b"20240102", b"20240105"]
    assert warnings_in(caplog) == []


def test_a_kill_between_a_surplus_shard_and_its_count_draws_no_warning(tmp_path, caplog):
    def write_set(count):
        with surefoot.RecordWriter(tmp_path / "set", shard_records=1) as writer:
            for _ in range(count):
                writer.write(b"x")

    code = """
        import sys, surefoot
        from support import failpoints
        failpoints.die_at("store: delete", lambda name: name.startswith(".set-00002.1-"))
        with surefoot.RecordWriter(sys.argv[1], shard_records=1) as writer:
            writer.write(b"y"), writer.write(b"y")
    """
    write_set(3)
    assert python(code, tmp_path / "set").returncode == 9
    assert list(surefoot.read_records(tmp_path / "set-*")) == [b"y", b"y"]
    assert warnings_in(caplog) == []
    write_set(3)
    (tmp_path / "set-00002").unlink()
    with pytest.raises(surefoot.DamagedError, match="missing from its set"):
        surefoot.read_records(tmp_path / "set-*")


def write_shards(folder, numbers, total):
    """As another program leaves them, with no counts beside them."""
    for number in numbers:
        write(folder / f"data-{number:05}-of-{total:05}", [b"x"])
    for count in folder.glob(".*"):
        count.unlink()


@pytest.mark.parametrize("pattern", ["", "data-*", "data-0000[12]-*"])
def test_a_shard_that_would_have_been_included_is_an_error(tmp_path, pattern):
    write_shards(tmp_path, [0, 1, 3], 4)
    with pytest.raises(surefoot.DamagedError, match="data-00002-of-00004"):
        surefoot.read_records(tmp_path / pattern)
    assert len([*surefoot.read_records(sorted(tmp_path.iterdir()))]) == 3
    assert len([*surefoot.read_records(tmp_path / "data-0000[01]-*")]) == 2


def test_shards_of_two_totals_are_an_error_and_counting_from_one_is_not(tmp_path):
    write_shards(tmp_path, [1, 2], 2)
    assert len([*surefoot.read_records(tmp_path)]) == 2
    write_shards(tmp_path, range(4), 4)
    with pytest.raises(surefoot.DamagedError, match="sets of 2 and of 4"):
        surefoot.read_records(tmp_path)
    assert len([*surefoot.read_records(tmp_path / "*-of-00004")]) == 4


def test_a_set_that_is_half_written_over_an_older_one_is_an_error(tmp_path):
    def write_set(records):
        with surefoot.RecordWriter(tmp_path / "set", shard_records=1) as writer:
            for record in records:
                writer.write(record)

    write_set([b"old"] * 3)
    with pytest.raises(TypeError):
        write_set([b"new", None])
    with pytest.raises(surefoot.DamagedError, match="Only some shards"):
        surefoot.read_records(tmp_path)
    write_set([b"new"] * 2)
    assert [*surefoot.read_records(tmp_path)] == [b"new"] * 2
