import errno
import os
import random
import stat
import sys
import tempfile
import threading

import psutil
import pytest
from support.clock import set_waits
from support.runs import child, resumed_step, train
from support.simulated_disk import os_error
from support.store_conformance import StoreConformance, content

from surefoot.storage import (
    local,
    open_store,
    paths,
    private_names,
    processes,
    read_bytes,
    write_bytes,
)

pytestmark = pytest.mark.portable
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

HOLDER = """
    import sys
    file = open(sys.argv[1], "rb")
    print("ready", flush=True)
    sys.stdin.read()
"""


class TestRealDisk(StoreConformance):
    @pytest.fixture
    def store(self, tmp_path):
        return open_store(tmp_path / "new" / "store")


class TestSimulatedDisk(StoreConformance):
    @pytest.fixture
    def store(self, disk):
        return open_store(disk.folder)


class TestMountThatCannotRename(StoreConformance):
    @pytest.fixture
    def store(self, disk):
        def refuse(operation, path):
            if operation == "rename":
                raise os_error(errno.ENOTSUP)

        disk.before = refuse
        return open_store(disk.folder)


def test_a_name_is_never_written_twice(tmp_path):
    store = open_store(tmp_path)
    write_bytes(store, "f", b"first")
    with pytest.raises(FileExistsError):
        write_bytes(store, "f", b"second")
    assert content(store, "f") == b"first"


def test_a_created_file_and_its_new_folders_survive_a_power_cut(disk, mount):
    store = open_store(disk.folder)
    write_bytes(store, "deep/kept", b"flushed")
    write_bytes(store, "deep/lost", b"not flushed", flush=False)
    after = open_store(mount(disk.restarted(lambda: False)).folder)
    assert list(after.list("deep")) == ["kept"]
    assert content(after, "deep/kept") == b"flushed"


def test_short_writes_are_completed(tmp_path, monkeypatch):
    write = os.write
    monkeypatch.setattr(os, "write", lambda fd, data: write(fd, data[:7]))
    train(tmp_path / "测试", [1])
    monkeypatch.undo()
    assert resumed_step(tmp_path / "测试") == 1


def test_a_write_of_nothing_raises_rather_than_spins(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "write", lambda fd, data: 0)
    with pytest.raises(OSError, match="no bytes"):
        write_bytes(open_store(tmp_path), "f", b"x")


@linux_only
@pytest.mark.parametrize("fault", ["short", "refused", "cannot reserve"])
def test_direct_writes_fall_back(tmp_path, monkeypatch, fault):
    import fcntl

    from surefoot.storage import direct

    pwrite = os.pwrite

    def faulty(fd, data, offset):
        assert fault != "cannot reserve", "such a mount takes only writes in order"
        if fault == "refused" and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            raise os_error(errno.EINVAL)
        return pwrite(fd, data[: (1 << 20) + (512 if fault == "short" else 0)], offset)

    monkeypatch.setattr(os, "pwrite", faulty)
    if fault == "cannot reserve":
        monkeypatch.setattr(direct, "_reserve", lambda fd, size: False)
    data = random.Random(0).randbytes((18 << 20) + 1)
    write_bytes(open_store(tmp_path), "f", data)
    assert (tmp_path / "f").read_bytes() == data


@linux_only
def test_an_error_on_a_writing_thread_fails_the_file(tmp_path, monkeypatch):
    def fail_last(fd, data, offset):
        if offset == 16 << 20:
            raise os_error(errno.EIO)
        return len(data)

    monkeypatch.setattr(os, "pwrite", fail_last)
    threads = set(threading.enumerate())
    with pytest.raises(OSError, match="Input/output"):
        write_bytes(open_store(tmp_path), "f", bytes(17 << 20))
    assert os.listdir(tmp_path) == []
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
    assert set(threading.enumerate()) <= threads


@posix_only
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_umask_is_respected(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        train(tmp_path / "run", [1])
    finally:
        os.umask(before)
    files = [path for path in (tmp_path / "run").iterdir() if path.is_file()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in files] == [mode] * 3
    assert stat.S_IMODE((tmp_path / "run").stat().st_mode) == 0o777 & ~umask


def test_nothing_is_staged_in_the_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    train(tmp_path / "run", [1, 2])
    assert os.listdir(tmp_path) == ["run"]


@posix_only
def test_saving_works_where_a_folder_cannot_be_flushed(tmp_path, monkeypatch):
    real_open, real_fsync = os.open, os.fsync

    def no_folders(path, *arguments):
        if os.path.isdir(path):
            raise os_error(errno.EACCES)
        return real_open(path, *arguments)

    def only_files(fd):
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            raise os_error(errno.EBADF)
        real_fsync(fd)

    for step, (name, fake) in enumerate([("open", no_folders), ("fsync", only_files)], 1):
        with monkeypatch.context() as patch:
            patch.setattr(os, name, fake)
            train(tmp_path, [step])
        assert resumed_step(tmp_path) == step


@linux_only
def test_a_real_save_flushes_the_data_then_the_index(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda fd: flushed.append(os.readlink(f"/proc/self/fd/{fd}")))
    (saved,) = train(tmp_path, [1])
    first = flushed.index(saved.path + ".data-00000-of-00001")
    assert flushed[first + 1 : first + 4] == [str(tmp_path), saved.path + ".index", str(tmp_path)]


def test_a_passing_lock_is_outwaited(disk, monkeypatch):
    set_waits(monkeypatch, CALL=30)
    store = open_store(disk.folder)
    write_bytes(store, "f", b"x")
    disk.hold(store.locate("f"))
    start = len(disk.log)
    disk.before = lambda operation, path: len(disk.log) > start + 6 and disk.release_all()
    store.delete("f")
    assert store.list() == {}


def test_a_holder_that_stays_is_waited_for_only_once(disk):
    store = open_store(disk.folder)
    for name in "ab":
        write_bytes(store, name, b"x")
        disk.hold(store.locate(name))
        disk.log.clear()
        with pytest.raises(PermissionError):
            store.delete(name)
    assert sum(operation == "remove" for operation, _ in disk.log) == 1


@pytest.mark.windows
def test_our_handles_never_stand_in_the_way(tmp_path):
    (tmp_path / "read").write_bytes(b"x")
    store = open_store(tmp_path)
    with local.SYSTEM.open_existing(str(tmp_path / "read")), store.create("written"):
        for name in ("read", "written"):
            os.rename(tmp_path / name, tmp_path / f"{name}2")
            os.remove(tmp_path / f"{name}2")
    assert store.list() == {}


@pytest.mark.windows
def test_a_real_passing_lock_is_outwaited(tmp_path):
    (tmp_path / "f").write_bytes(b"old")
    with open(tmp_path / "f") as held:
        threading.Timer(0.2, held.close).start()
        with open_store(tmp_path).replace("f") as sink:
            sink.write(b"new")
    assert (tmp_path / "f").read_bytes() == b"new"


def test_a_holder_is_named(tmp_path):
    (tmp_path / "f").write_bytes(b"x")
    with child(HOLDER, tmp_path / "f") as holder:
        found = open_store(tmp_path).holders("f")
        pids = [holder.pid, *(p.pid for p in psutil.Process(holder.pid).children())]
    if found == () and "WINEPREFIX" in os.environ:
        pytest.skip("Wine's Restart Manager names nobody")
    assert any(f"(pid {pid})" in found[0] for pid in pids)


def test_a_process_is_proved_alive_or_dead_only_on_its_own_host():
    code = """
        import json, sys
        from surefoot.storage import processes
        print("ready"); print(json.dumps(processes.identity()), flush=True)
        sys.stdin.read()
    """
    import json

    with child(code) as process:
        who = json.loads(process.stdout.readline())
        assert processes.is_alive(who) is True
        assert processes.is_alive({**who, "started": who["started"] - 60}) is False
    assert processes.is_alive(who) is False
    for unknown in ({**who, "host": "another"}, {**who, "pid": "x"}, [], None):
        assert processes.is_alive(unknown) is None


@pytest.mark.skipif(sys.platform != "linux", reason="direct I/O is used on Linux alone")
@pytest.mark.parametrize("refused", [False, True])
@pytest.mark.parametrize(("offset", "size"), [(0, 1 << 20), (4032, 2_000_001), (2 << 20, 2 << 20)])
def test_reading_past_the_cache(tmp_path, monkeypatch, refused, offset, size):
    import fcntl
    import mmap

    from surefoot.storage import direct

    data, store = os.urandom(3_000_001), open_store(tmp_path)
    write_bytes(store, "file", data)
    if not os.major(tmp_path.stat().st_dev):
        pytest.skip("needs a local disk")
    preadv, direct_reads = os.preadv, []

    def spy(fd, *arguments):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            direct_reads.append(arguments[1])
            if refused:
                raise OSError(errno.EINVAL, "Invalid argument")
        return preadv(fd, *arguments)

    monkeypatch.setattr(os, "preadv", spy)
    monkeypatch.setattr(direct, "_is_cached", lambda *_: False)
    view = memoryview(mmap.mmap(-1, size + 4096))[offset % 4096 :][:size]
    assert view[: store.read_into("file", offset, view)] == data[offset : offset + size]
    assert direct_reads == [offset + -offset % 4096]


@pytest.mark.skipif(sys.platform == "win32", reason="hidepid is Linux's")
def test_a_process_that_is_hidden_is_not_proved_dead(monkeypatch):
    """Simulated, since nothing is hidden from root."""
    who = processes.identity()

    def hidden(pid):
        raise psutil.NoSuchProcess(pid)

    def forbidden(pid, number):
        raise os_error(errno.EPERM)

    with monkeypatch.context() as patched:
        patched.setattr(psutil, "Process", hidden)
        patched.setattr(os, "kill", forbidden)
        assert processes.is_alive(who) is None


def test_a_replacement_survives_a_failure_on_a_mount_with_no_rename(disk):
    store = open_store(disk.folder)
    write_bytes(store, "data", b"old")

    def before(operation, path):
        if operation == "rename":
            raise os_error(errno.ENOTSUP)
        if operation == "write" and path.endswith("data"):
            raise os_error(errno.ENOSPC)

    disk.before = before
    with pytest.raises(OSError, match="the new file is whole at"), store.replace("data") as sink:
        sink.write(b"new")
    [kept] = store.list()
    assert private_names.is_leftover(kept, of="data") and read_bytes(store, kept, 0, 9) == b"new"


def test_a_unc_path_is_extended_once():
    assert paths.extended(r"\\srv\share\run") == r"\\?\UNC\srv\share\run"
    assert paths.extended(r"\\?\C:\run") == r"\\?\C:\run"
