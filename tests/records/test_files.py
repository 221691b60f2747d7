import errno
import hashlib
import json
import os
import shutil

import psutil
import pytest
from support import failpoints
from support.places import path_of, treat_folders_as_remote
from support.records import COMPRESS, framed, numbered, read, write
from support.runs import child, warnings_in
from support.thresholds import set_thresholds

import surefoot

pytestmark = pytest.mark.portable


def test_the_corpus(corpus):
    entries = json.loads((corpus / "expected.json").read_text(encoding="utf-8"))["records"]
    assert entries
    for entry in entries:
        records = read(corpus / entry["path"])
        digest = hashlib.sha256(b"".join(len(r).to_bytes(8, "little") + r for r in records))
        assert (len(records), digest.hexdigest()) == (entry["count"], entry["sha256"])


def test_a_shard_that_is_wholly_missing_is_an_error(tmp_path, caplog):
    write(tmp_path / "ours" / "f", numbered(4), shard_records=1)
    (tmp_path / "ours" / "f-00003").unlink()
    assert read(tmp_path / "ours/f-0000[0-2]") and read(tmp_path / "ours/f-00001")
    assert warnings_in(caplog) == []
    for paths in ("ours", "ours/f-*", "**/f-?????"):
        with pytest.raises(surefoot.DamagedError, match=r"f-00003' is missing.*\.count'"):
            read(tmp_path / paths)


@pytest.mark.parametrize(
    ("names", "pattern", "said"),
    [
        (["a/f-00000-of-00004.gz", "a/f-00002-of-00004.gz"], "a", "only 2 of the 4 shards"),
        (["a/f-00001-of-00002"], "a/f-*", "only 1 of the 2 shards"),
        (["a/f-00001-of-00002"], "a/f-00001-of-00002", None),
        (["a/f-00000-of-00002", "a/f-00001-of-00002"], "a/f-00000-*", None),
        (["a/f-00001-of-00002", "a/f-00002-of-00002.gz"], "a", None),
        (["a/f-00000-of-00002", "b/f-00001-of-00002"], "*/f-*", None),
        (["a/f-00000-of-00002", "a/g"], "a/g*", None),
    ],
)
def test_shards_that_are_named_for_their_number_are_counted(tmp_path, caplog, names, pattern, said):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(framed([b"x"]))
    if said:
        with pytest.raises(surefoot.DamagedError, match=said):
            read(tmp_path / pattern)
    else:
        assert read(tmp_path / pattern) and warnings_in(caplog) == []


def test_counts_that_ordinary_tidying_leaves_behind_are_no_loss(tmp_path, caplog):
    write(tmp_path / "single", [b"x"]).rename(tmp_path / "renamed")
    for name in ("packed", "again"):
        write(tmp_path / name, numbered(4), shard_records=1)
    for file in list(tmp_path.glob("packed-*")):
        file.rename(f"{file}.gz")
    for file in list(tmp_path.glob("again-*")):
        file.unlink()
    write(tmp_path / "again", numbered(2), shard_records=1)
    for file in list(tmp_path.iterdir()):  # What macOS adds on a foreign disk.
        (tmp_path / f"._{file.name}").touch()
    assert len(read(tmp_path)) == 7
    assert warnings_in(caplog) == []


def test_files_folders_lists_and_patterns(tmp_path, monkeypatch):
    for name in ("d/a1", "d/a[1]", "d/b", "d/sub/c", "e[x]/f"):
        write(tmp_path / name, [name.encode()], compression="gzip" if name == "d/b" else None)
    for name in ("_SUCCESS", ".DS_Store"):
        (tmp_path / "d" / name).write_text("not records")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    for paths, expected in [
        ("d", "d/a1 d/a[1] d/b"),
        ("d/a[1]", "d/a[1]"),
        ("d/a[12]", "d/a1"),
        (tmp_path / "d" / "?", "d/b"),
        ("*/[bf]", "d/b e[x]/f"),
        ("e[x]/*", "e[x]/f"),
        ("**/c", "d/sub/c"),
        (["d/b", tmp_path / "d/sub", "d/a1"], "d/b d/sub/c d/a1"),
    ]:
        assert read(paths) == expected.encode().split()
    for paths in ("absent", "d/z*", "absent/*", "empty", [], ["d", "absent"], "d/b/c"):
        with pytest.raises(surefoot.NotFoundError):
            surefoot.read_records(paths)
    with pytest.raises(surefoot.PathError):
        surefoot.read_records(None)


def test_a_bucket_gets_few_requests(tmp_path, monkeypatch):
    write(tmp_path / "d" / "f", numbered(30), shard_records=10)
    calls = []

    def counted(name):
        def call(real, *arguments):
            calls.append(name)
            result = real(*arguments)
            if name == "stat" and result.is_folder:
                raise FileNotFoundError
            return result

        failpoints.intercept(f"store: {name}", call, monkeypatch)

    treat_folders_as_remote(monkeypatch)
    for name in ("stat", "list", "read"):
        counted(name)
    assert read(tmp_path / "d") == numbered(30)
    assert calls == ["stat", "list"] + ["read", "stat"] * 3


@pytest.mark.parametrize("compression", COMPRESS)
def test_an_abandoned_reader_locks_nothing(tmp_path, monkeypatch, compression):
    set_thresholds(monkeypatch, record_block_bytes=256)
    folder = tmp_path / "data"
    write(folder / "f", [{"n": n} for n in range(400)], shard_records=200, compression=compression)
    readers = [surefoot.read_records(folder), surefoot.read_examples(folder, shuffle=4)]
    assert all(next(reader) for reader in readers)
    if os.name != "nt":
        assert not [f for f in psutil.Process().open_files() if f.path.startswith(str(folder))]
    shutil.rmtree(folder)
    assert os.listdir(tmp_path) == []


def test_shards_show_once_whole_and_replace_a_longer_set(tmp_path, caplog):
    with surefoot.RecordWriter(tmp_path / "f", shard_records=4) as writer:
        for record in numbered(10):
            writer.write(record)
        assert read(tmp_path) == numbered(8)
    assert [len(read(path)) for path in writer.paths] == [4, 4, 2]
    (tmp_path / "f-00007").write_bytes(framed([b"foreign"]))
    write(tmp_path / "f", [bytes(84)] * 4, shard_bytes=200)
    assert read(tmp_path) == [bytes(84)] * 4 + [b"foreign"]
    assert len(os.listdir(tmp_path)) == 5
    (warning,) = warnings_in(caplog)
    assert "f-00007" in warning


def test_a_file_that_only_looks_like_a_surplus_shard_is_kept(tmp_path, caplog):
    dated = write(tmp_path / "f-20240101", [b"a day's work"])
    write(tmp_path / "f", numbered(3), shard_records=1)
    write(tmp_path / "f", [b"new"], shard_records=1)
    assert read(tmp_path) == [b"new", b"a day's work"]
    assert [dated.name in warning for warning in warnings_in(caplog)] == [True, True]


@pytest.mark.parametrize(("old", "new", "left"), [(None, 2, "f'"), (2, None, "f-00000'")])
def test_turning_shards_on_or_off_warns_of_the_old_data(tmp_path, caplog, old, new, left):
    write(tmp_path / "f", numbered(4), shard_records=old)
    write(tmp_path / "f", numbered(4), shard_records=new)
    (warning,) = warnings_in(caplog)
    assert left in warning
    assert read(tmp_path) == numbered(4) * 2


def test_reading_the_path_given_to_a_sharded_writer_names_the_pattern(tmp_path):
    path = write(tmp_path / "f", numbered(4), shard_records=2)
    with pytest.raises(surefoot.NotFoundError, match=r"shards.*f-\*"):
        read(path)
    assert read(f"{path}-*") == numbered(4)


def test_a_killed_writer_leaves_no_file_and_the_next_clears_up(tmp_path):
    code = """
        import sys, surefoot
        writer = surefoot.RecordWriter(sys.argv[1])
        writer.write(bytes(1 << 20))
        print("ready", flush=True)
        sys.stdin.read()
    """
    with child(code, tmp_path / "f") as process:
        process.kill()
    (staged,) = os.listdir(tmp_path)
    with pytest.raises(surefoot.NotFoundError):
        read(tmp_path)
    write(tmp_path / "f", [b"a"])
    assert staged not in os.listdir(tmp_path)


def test_an_exception_or_a_forgotten_close_keeps_the_old_file(tmp_path, caplog):
    path = write(tmp_path / "f", [b"old"])
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(KeyError), surefoot.RecordWriter(path) as writer:
        writer.write(b"new")
        raise KeyError
    with pytest.raises(ValueError, match="closed"):
        writer.write(b"late")
    surefoot.RecordWriter(path).write(b"new")
    assert "never closed" in warnings_in(caplog)[0]
    assert (read(path), sorted(os.listdir(tmp_path))) == ([b"old"], before)


def test_a_closed_file_survives_a_power_cut_and_a_failed_one_never_shows(disk, mount):
    path = path_of(disk.folder, "f")
    write(path, numbered(5))
    disk = mount(disk.restarted(lambda: False))
    assert read(path) == numbered(5)
    disk.capacity = 1000
    writer = surefoot.RecordWriter(path)
    for call in (lambda: writer.write(bytes(1 << 20)), lambda: writer.write(b""), writer.close):
        with pytest.raises(surefoot.SaveError, match=os.strerror(errno.ENOSPC)):
            call()
    assert read(path) == numbered(5)


def test_bad_arguments_fail_at_once(tmp_path):
    path = write(tmp_path / "f", [])
    for target in (tmp_path, path / "below", f"{tmp_path}/new/", ""):
        with pytest.raises(surefoot.PathError):
            surefoot.RecordWriter(target)
    for options in ({"compression": "zip"}, {"shard_records": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            surefoot.RecordWriter(path, **options)
    for options in ({"shuffle": True}, {"worker": 1}, {"worker": (2, 2)}, {"epochs": 0}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            surefoot.read_records(path, **options)
    assert read(path, epochs=None) == []


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
def test_a_pipe_does_not_pass_for_an_empty_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(surefoot.PathError, match="is a pipe"):
        surefoot.read_records(tmp_path / "pipe")
