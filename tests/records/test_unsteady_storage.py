"""A look that fails, or a listing that lags, is never taken to mean that a file is absent."""

import errno

import pytest
from support.clock import set_waits
from support.records import framed, numbered, read, write
from support.runs import python, warnings_in

import surefoot

pytestmark = pytest.mark.usefixtures("no_pauses")


def test_a_cut_file_does_not_pass_for_whole_when_its_count_cannot_be_listed(drive):
    path = write(drive.path / "f", numbered(5))
    path.write_bytes(framed(numbered(3)))
    drive.set(fail=errno.EIO, only=["readdir"])
    with pytest.raises(surefoot.PathError, match="Input/output"):
        read(path)


def test_a_file_is_read_from_a_folder_that_may_not_be_listed(drive):
    path = write(drive.path / "f", numbered(5))
    drive.set(fail=errno.EACCES, only=["readdir"])
    assert read(path) == numbered(5)


@pytest.mark.parametrize("paths", ["a[1]", "f-*", "f", "."])
def test_a_failure_at_any_call_gives_the_right_records_or_a_path_error(drive, paths, monkeypatch):
    set_waits(monkeypatch, CALL=0)
    write(drive.path / "a[1]", [b"meant"])
    write(drive.path / "a1", [b"another"])
    write(drive.path / "f", numbered(2), shard_records=1)

    def outcome():
        try:
            return read(drive.path / paths)
        except surefoot.NotFoundError as error:
            return error.reason

    expected = outcome()
    for after in range(1000):
        drive.set(fail=errno.EIO, after=after, times=1)
        try:
            assert outcome() == expected
        except surefoot.PathError as error:
            assert "Input/output" in str(error)
        if not drive.heal():
            break


@pytest.mark.parametrize("paths", ["d", "d/f-*", "**/*"])
def test_what_this_process_has_just_written_is_read_before_it_lists(drive, paths, caplog):
    drive.set(list_lag=60)
    write(drive.path / "d" / "f", numbered(3), shard_records=1)
    assert read(drive.path / paths) == numbered(3)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("name", ["f-{:05}", "f-{:05}-of-00003.gz"])
def test_shards_that_do_not_list_yet_are_found_by_name(drive, name, caplog):
    drive.set(list_lag=60)
    for number, folder in enumerate([drive.backing, drive.path, drive.path]):
        (folder / name.format(number)).write_bytes(framed(numbered(1, number)))
    assert read(drive.path) == numbered(3)
    assert warnings_in(caplog) == []


def test_names_that_a_pattern_spells_out_are_found_before_they_list(drive):
    code = "import sys, support.records as r; r.write(sys.argv[1], [b'a', b'b'], shard_records=1)"
    (drive.path / "d").mkdir()
    drive.set(list_lag=60)
    assert python(code, drive.path / "d" / "f").returncode == 0
    assert read(drive.path / "d/f-*") == [b"a", b"b"]
    assert read(drive.path / "*/f-00001") == [b"b"]
    with pytest.raises(surefoot.NotFoundError, match="its shards do"):
        read(drive.path / "d/f")


def test_a_writer_replaces_a_set_that_does_not_list_yet(drive):
    drive.set(list_lag=60)
    write(drive.path / "f", numbered(6), shard_records=2)
    write(drive.path / "f", numbered(2), shard_records=1)
    drive.heal()
    assert read(drive.path) == numbered(2)
    assert len(list(drive.path.iterdir())) == 4


def test_a_dropped_mount_is_neither_missing_data_nor_a_place_to_write(drive):
    reader = surefoot.read_records(write(drive.path / "old", numbered(2)))
    writer = surefoot.RecordWriter(drive.path / "f", shard_records=1)
    writer.write(b"a")
    drive.unmount()
    with pytest.raises(surefoot.PathError):
        next(reader)
    with pytest.raises(surefoot.SaveError) as caught:
        writer.write(b"b")
    assert (caught.value.path, caught.value.remedy) == (f"{drive.path}/f-00001", "Mount it again.")
    assert list(drive.path.iterdir()) == []
    drive.mount()
    assert list(reader) == numbered(2)
