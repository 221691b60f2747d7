"""Checkpoints that are written through `open`."""

import builtins
import contextlib
import gc
import gzip
import io
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import background, failpoints, mounts
from support.forgeries import draft_of
from support.protected import files_in, names_in, run, wait_until_tidy
from support.thresholds import threshold
from support.toy_library import path_to_load

pytestmark = [
    pytest.mark.portable,
    pytest.mark.usefixtures("no_pauses"),
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
]
posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses this to plain Python")

LARGE = bytes(threshold("small_file_bytes"))
WHOLE = pickle.dumps([b"row" * 50_000, b"end"])
TORN = WHOLE[:100_000]


def plain_open(*args, **kwargs):
    return open.__wrapped__(*args, **kwargs)


def on_disk(path):
    """What another process would find. The hooks do not know the file by this name."""
    try:
        with background.diverting_nothing(), plain_open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None


def aside(path, kind="earlier"):
    return on_disk(path.parent / ".surefoot-aside" / kind / path.name)


@pytest.fixture
def old(tmp_path):
    (tmp_path / "last.pt").write_bytes(b"old")
    return tmp_path / "last.pt"


@pytest.mark.parametrize("buffering", [-1, 0, 16])
@pytest.mark.parametrize("mode", ["wb", "w+b"])
def test_it_is_a_real_file_that_leaves_nothing_behind_when_closed(old, mode, buffering):
    with plain_open(old.with_name("plain"), mode, buffering) as usual:
        file = open(old, mode, buffering)  # noqa: SIM115
        assert isinstance(file, type(usual))
        assert (file.name, file.mode) == (str(old), usual.mode)
        assert not os.get_inheritable(file.fileno())
    file.write(b"xew")
    np.arange(2, dtype="u1").tofile(file)
    file.seek(0)
    file.write(b"n")
    file.flush()
    assert (old.read_bytes(), old.stat().st_size, os.path.getsize(old)) == (b"new\0\1", 5, 5)
    assert aside(old) == b"old"
    file.close()
    file.close()
    assert (on_disk(old), names_in(old.parent)) == (b"new\0\1", ["last.pt", "plain"])


def test_a_file_whose_descriptor_was_closed_by_its_number(old):
    file = open(old, "wb")  # noqa: SIM115
    os.write(file.fileno(), b"new")
    os.close(file.fileno())
    with pytest.warns(ResourceWarning):
        del file
    assert on_disk(old) == b"new"


def test_open_itself_passes_for_the_builtin():
    class Accessor:
        method = open

    assert builtins.open is io.open is tarfile.bltn_open is Accessor().method
    assert pickle.loads(pickle.dumps(open)) is open
    assert pickle.loads(pickle.dumps(os.stat)) is os.stat


class Bomb:
    def __reduce__(self):
        raise ZeroDivisionError

    def __array__(self, *args, **kwargs):
        raise ZeroDivisionError


def with_block(path, value):
    with open(path, "wb") as file:
        pickle.dump(value, file)


def finally_block(path, value):
    file = open(path, "wb")  # noqa: SIM115
    try:
        pickle.dump(value, file)
    finally:
        file.close()


def dropped(path, value):
    pickle.dump(value, open(path, "wb"), protocol=4)  # noqa: SIM115


def dropped_midway(path, value):
    pickle.dump([LARGE, value], open(path, "wb"), protocol=4)  # noqa: SIM115


def zipped(path, value):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("first", b"1")
        archive.writestr("second", pickle.dumps(value))


def lent_to_zipfile(path, value):
    """Stable-Baselines3 saves like this."""
    file = open(path, "wb")  # noqa: SIM115
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("data", pickle.dumps(value))
    file.close()


def gzipped(path, value):
    with gzip.open(path, "wb") as file:
        pickle.dump(value, file)


def by_numpy(path, value):
    np.savez(path, first=np.ones(3), second=value)


def by_joblib(path, value):
    pytest.importorskip("joblib").dump([np.ones(3), value], path, compress=3)


@pytest.mark.parametrize(
    "save",
    [
        with_block,
        finally_block,
        dropped,
        dropped_midway,
        zipped,
        lent_to_zipfile,
        gzipped,
        by_numpy,
        by_joblib,
    ],
)
def test_a_failed_save_spares_the_old_file_and_one_in_a_handler_succeeds(tmp_path, save, said):
    path = tmp_path / "last.npz"
    path.write_bytes(b"old")
    with contextlib.suppress(ZeroDivisionError):
        save(path, Bomb())
    gc.collect()
    assert on_disk(path) == b"old" and "earlier version stands" in said()
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        save(path, 1)
        assert on_disk(path) != b"old"
    assert names_in(tmp_path) == ["last.npz"]


def test_saving_again_in_the_handler_of_a_failed_save_is_protected_too(old):
    try:
        lent_to_zipfile(old, Bomb())
    except ZeroDivisionError:
        assert old.read_bytes() == b"old"
        with open(old, "wb") as file:
            file.write(b"new")
            assert on_disk(old) == b"old"
    assert (on_disk(old), files_in(old.parent)) == (b"new", [old])


def test_after_an_exception_a_file_of_no_known_format_takes_the_name(old):
    file = open(old, "wb")  # noqa: SIM115
    try:
        file.write(b"all there is")
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        file.close()
    assert (on_disk(old), aside(old)) == (b"all there is", b"old")

    def sink():
        with open(old, "wb") as file:
            while True:
                file.write((yield))

    next(writer := sink())
    writer.send(b"sent")
    writer.close()
    assert (on_disk(old), aside(old), aside(old, "unfinished")) == (
        b"sent",
        b"old",
        b"all there is",
    )
    old.write_bytes(b"clean")
    assert names_in(old.parent) == ["last.pt"]


@pytest.mark.parametrize(
    ("content", "named", "earlier", "unfinished"),
    [
        (WHOLE, WHOLE, b"old", None),
        (WHOLE + TORN, WHOLE + TORN, b"old", None),
        (TORN, b"old", None, TORN),
        (b"", b"old", None, None),
    ],
    ids=["whole", "log", "torn", "empty"],
)
def test_the_contents_decide_once_an_exception_has_ended_a_file(
    old, said, content, named, earlier, unfinished
):
    with pytest.raises(SystemExit), open(old, "wb") as file:
        file.write(content)
        sys.exit()
    assert (on_disk(old), aside(old), aside(old, "unfinished")) == (named, earlier, unfinished)
    assert (".surefoot-aside" in said()) == bool(content)


def test_a_dropped_file_replaces_the_earlier_one_only_with_a_whole_record(old):
    for content, named in ((TORN, b"old"), (b"", b"old"), (WHOLE, WHOLE), (b"raw", b"raw")):
        open(old, "wb").write(content)  # noqa: SIM115
        assert on_disk(old) == named
    assert names_in(old.parent) == ["last.pt"]


def test_an_npz_that_an_old_numpy_drops_spares_the_earlier_one(tmp_path):
    (path := tmp_path / "last.npz").write_bytes(b"old")
    zipfile.ZipFile(path, "w").writestr("first.npy", b"1")
    assert on_disk(path) == b"old"


def test_a_failed_file_takes_a_name_that_has_no_whole_earlier_one(tmp_path):
    for content in (TORN, TORN[:-1]):
        with pytest.raises(KeyError), open(tmp_path / "new.pt", "wb") as file:
            file.write(content)
            raise KeyError
        assert on_disk(tmp_path / "new.pt") == content


@pytest.mark.parametrize("name", ["last.pt", "new.pkl"])
@pytest.mark.parametrize("mode", ["ab", "r+b"])
def test_a_download_that_breaks_off_can_be_continued(old, name, mode):
    with contextlib.suppress(ConnectionError), open(path := old.with_name(name), "wb") as file:
        file.write(TORN)
        raise ConnectionError
    with open(path, mode) as file:
        file.seek(len(TORN))
        file.write(WHOLE[len(TORN) :])
    assert on_disk(path) == WHOLE and b"old" in (aside(old), on_disk(old))


@pytest.mark.parametrize("take", [pickle.load, next])
def test_a_new_file_is_whole_when_its_source_runs_out(tmp_path, take):
    source, path = io.BytesIO(pickle.dumps(LARGE)), tmp_path / "new.pkl"
    with contextlib.suppress(EOFError, StopIteration), open(path, "wb") as file:
        while True:
            pickle.dump(take(source), file)
    assert len(on_disk(path) or b"") > len(LARGE)


def test_only_small_new_files_are_spared_the_flush(old, monkeypatch):
    flushed = []
    failpoints.before(
        "flush descriptor", lambda n: flushed.append(os.fstat(n).st_size), monkeypatch
    )
    before = background.saves_counted()["open"]
    old.with_name("sample.npy").write_bytes(b"1")
    assert flushed == []
    old.with_name("epoch1.pt").write_bytes(LARGE)
    old.write_bytes(b"12")
    assert len(LARGE) in flushed and 2 in flushed
    assert background.saves_counted()["open"] == before + 3


def forks(path, file):
    if not (pid := os.fork()):
        file.write(b" child")
        file.close()
        os._exit(0)
    os.waitpid(pid, 0)


def maps(path, file):
    np.memmap(path, "u1", "r+")[0] = ord("N")


def locks(path, file):
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX)
    with open(path, "rb") as other, pytest.raises(BlockingIOError):
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


def appends(path, file):
    with open(path, "ab") as other:
        other.write(b" and a long tail")


MEDDLING = {
    "stat": lambda path, file: (path.exists(), path.is_file(), os.lstat(path).st_size),
    "access": lambda path, file: os.access(path, os.R_OK),
    "list": lambda path, file: sorted(n for n in os.listdir(path.parent) if n[0] != "."),
    "glob": lambda path, file: sorted(each.name for each in path.parent.glob("[!.]*")),
    "chmod": lambda path, file: path.chmod(0o640),
    "copy": lambda path, file: bool(shutil.copy2(path, path.with_name("best.pt"))),
    "twice": lambda path, file: path.write_bytes(b"second writer"),
    "text": lambda path, file: path.read_text("latin-1"),
    "append": appends,
    "chdir": lambda path, file: os.chdir(path.parent.parent),
}
POSIX_MEDDLING = {
    "rename": lambda path, file: os.rename(path, path.with_name("moved.pt")),
    "replace": lambda path, file: os.replace(path.with_name("other"), path),
    "delete": lambda path, file: path.unlink(),
    "link": lambda path, file: os.link(path, path.with_name("linked")),
    "move folder": lambda path, file: os.rename(path.parent, path.parent.with_name("moved")),
    "delete folder": lambda path, file: shutil.rmtree(path.parent),
    "command": lambda path, file: subprocess.check_output(["cat", path]),
    "fork": forks,
    "map": maps,
    "lock": locks,
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize(
    "how", [*MEDDLING, *(pytest.param(name, marks=posix) for name in POSIX_MEDDLING)]
)
def test_meddling_with_the_path_while_it_is_open_is_as_in_plain_python(
    tmp_path, monkeypatch, how, is_new
):
    def outcome(top, opener):
        (folder := top / "run").mkdir(parents=True)
        monkeypatch.chdir(folder)
        for name in ("other",) if is_new else ("other", "last.pt"):
            (folder / name).write_text("old")
        with opener("last.pt", "wb") as file:
            file.write(TORN)  # Flushing this shows nothing.
            file.flush()
            monkeypatch.chdir(top)
            result = (MEDDLING | POSIX_MEDDLING)[how](folder / "last.pt", file)
            file.write(b" end")
        if how == "move folder":  # What was aside has moved with it, and waits for a save there.
            shutil.rmtree(top / "moved/.surefoot-aside", ignore_errors=True)
        wait_until_tidy(top)
        found = [each for each in top.rglob("*") if each.is_file()]
        return result, {e.relative_to(top): (e.read_bytes(), e.stat().st_mode) for e in found}

    assert outcome(tmp_path / "a", open) == outcome(tmp_path / "b", plain_open)


def test_a_temporary_name_that_is_then_moved(old):
    old.with_name("tmp.pt").write_bytes(b"new")
    os.replace(old.with_name("tmp.pt"), old)
    assert (on_disk(old), names_in(old.parent)) == (b"new", ["last.pt"])


def test_a_library_that_writes_by_the_path_of_the_open_file(old):
    code = "import sys; open(input(), 'wb').write(b'by path')"
    helper = subprocess.Popen([sys.executable, "-IS", "-c", code], stdin=subprocess.PIPE, text=True)
    with open(old, "wb") as file:
        helper.communicate(file.name)
        assert old.read_bytes() == b"by path"
    assert (on_disk(old), names_in(old.parent)) == (b"by path", ["last.pt"])


def test_a_save_in_the_background_stays_protected_while_the_folder_is_listed(old):
    with open(old, "wb"):
        (lister := threading.Thread(target=os.listdir, args=[old.parent])).start()
        lister.join()
        assert on_disk(old) == b"old"


def test_a_flush_gives_the_name_to_a_whole_record_and_not_to_a_part(old, monkeypatch):
    failpoints.replace("probe the storage", os.path.realpath, monkeypatch)  # as now and then
    with open(old, "wb") as file:
        file.write(TORN)
        file.flush()
        background.retry_now()  # Surefoot's own looks show nothing either.
        assert on_disk(old) == b"old"
        file.write(WHOLE[len(TORN) :])
        file.flush()
        assert (on_disk(old), aside(old)) == (WHOLE, b"old")
    assert names_in(old.parent) == ["last.pt"]


def test_without_hard_links_one_flushed_record_waits_and_a_log_does_not(old, monkeypatch):
    failpoints.replace("hard link", lambda *_: False, monkeypatch)
    with open(old, "wb") as file:
        for expected in (b"old", WHOLE * 2):
            file.write(WHOLE)
            file.flush()
            assert on_disk(old) == expected
        assert aside(old) == b"old"


@pytest.mark.parametrize("write", [pickle.dump, lambda row, file: np.save(file, row)])
def test_a_new_file_takes_its_name_as_it_goes_on_after_a_whole_record(tmp_path, write):
    with open(path := tmp_path / "rows.th", "wb") as file:
        write(np.ones(100_000), file)
        assert on_disk(path) is None
        write(np.ones(100_000), file)
        assert len(on_disk(path)) > 1_600_000


def test_a_reader_takes_the_earlier_file_in_place_of_a_torn_one(old, said):
    with contextlib.suppress(KeyError), open(old, "wb") as file:
        file.write(TORN)
        assert old.exists() and old.read_bytes() == TORN  # Its writer finds what it has written.
        raise KeyError
    assert (old.read_bytes(), on_disk(old)) == (b"old", TORN) and "is unfinished" in said()
    assert Path(path_to_load(old)).read_bytes() == b"old"


@posix
def test_a_file_that_a_mirror_has_pinned_is_not_written_into(old, monkeypatch):
    monkeypatch.setenv("SUREFOOT_MIRRORS", "{}")
    os.link(old, pinned := old.with_name("pinned"))
    old.write_bytes(b"new")
    assert (on_disk(old), on_disk(pinned)) == (b"new", b"old")


def test_a_folder_is_not_emptied_while_another_thread_writes_there(tmp_path):
    (folder := tmp_path / "out").mkdir()
    with open(folder / "new.pt", "wb") as file:
        file.write(b"new")
        with ThreadPoolExecutor(1) as pool:  # That thread's listings hide the draft.
            assert isinstance(pool.submit(os.rmdir, folder).exception(), OSError)
    assert on_disk(folder / "new.pt") == b"new"


def test_errors_are_plain_pythons(old):
    old.with_name("folder.pt").mkdir()
    names = ("missing/m.pt", "folder.pt", "last.pt/m.pt", "m" * 300 + ".pt", "nul\0.pt")
    calls = [((old.parent / name, "wb"), {}) for name in names]
    calls += [((old, "xb"), {}), ((old, "wb"), {"encoding": "ascii"}), ((old, "wb", "1"), {})]
    calls += [((old, "wb"), {"closefd": False}), ((old, "wb"), {"colour": 1}), ((old, b"wb"), {})]
    for args, kwargs in calls:
        errors = []
        for opener in (plain_open, open):
            with pytest.raises((OSError, ValueError, TypeError)) as caught:
                opener(*args, **kwargs)
            errors.append((caught.type, str(caught.value), caught.value.__context__))
        assert errors[0] == errors[1]
    assert (on_disk(old), names_in(old.parent)) == (b"old", ["folder.pt", "last.pt"])


def test_what_is_left_alone(old):
    def is_plain(file):
        with file:
            return type(file).__module__ == "_io" and not background.is_rewriting()

    assert is_plain(open(old, "wb", opener=os.open))  # noqa: SIM115
    assert is_plain(open(os.open(old, os.O_WRONLY), "wb"))  # noqa: SIM115
    assert is_plain(open(old.with_name("x.pt"), "xb"))  # noqa: SIM115
    assert is_plain(open(old.with_name("a.png"), "wb"))  # noqa: SIM115
    for mode in ("w", "ab", "r+b"):
        assert is_plain(open(old, mode))  # noqa: SIM115


def test_a_mapped_array_is_written_to_the_file_that_has_the_name(old):
    (mapped := np.memmap(old, "u1", "w+", shape=3))[:] = 7
    mapped.flush()
    assert (on_disk(old), names_in(old.parent)) == (b"\7\7\7", ["last.pt"])


@posix
def test_pipes_and_temporary_files_are_written_in_place(tmp_path):
    os.mkfifo(tmp_path / "pipe.bin")
    reader = os.open(tmp_path / "pipe.bin", os.O_RDONLY | os.O_NONBLOCK)
    (tmp_path / "pipe.bin").write_bytes(b"piped")
    assert os.read(reader, 10) == b"piped"
    os.close(reader)
    with tempfile.NamedTemporaryFile(suffix=".pt") as file:
        Path(file.name).write_bytes(b"new")
        assert file.read() == b"new"


@posix
def test_links_permissions_and_owner_are_kept(old):
    (link := old.with_name("link.pt")).symlink_to(old.name)
    old.chmod(0o640)
    if not os.geteuid():
        os.chown(old, 1234, 4321)
    before = old.stat()
    with open(link, "wb") as file:
        file.write(b"new")
        assert on_disk(old) == b"old" and link.is_symlink()
    after = old.stat()
    assert link.is_symlink() and on_disk(old) == b"new"
    assert (after.st_mode, after[4:6]) == (before.st_mode, before[4:6])
    os.link(old, old.with_name("hard"))
    old.write_bytes(b"both")
    assert on_disk(old.with_name("hard")) == b"both"
    assert names_in(old.parent) == ["hard", "last.pt", "link.pt"]


@posix
def test_a_disk_with_room_for_one_copy(tmp_path):
    with mounts.mounted(tmp_path / "disk") as disk:
        path = disk / "last.npy"
        path.write_bytes(bytes(2_500_000))
        path.write_bytes(b"1" * 7_000_000)  # It finds the disk full midway.
        assert on_disk(path) == b"1" * 7_000_000
        np.save(path, np.ones(6_000_000, "u1"))
        with pytest.raises(OSError, match="full") as caught:
            path.write_bytes(bytes(9_000_000))
        assert caught.value.errno == 28
        assert (np.load(path).sum(), names_in(disk)) == (6_000_000, ["last.npy"])


def script(folder, code):
    return run("-c", code, command=[sys.executable], cwd=folder)


def test_the_end_of_a_script(tmp_path):
    names = ["daemon.pt", "failing.pt", "handler.pt", "left.pt"]
    for name in names:
        (tmp_path / name).write_bytes(b"old")
    code = """if True:
        import atexit, pickle, threading
        atexit.register(lambda: open("handler.pt", "wb").write(b"new"))
        left = open("left.pt", "wb")
        left.write(b"new")
        begun = threading.Event()
        def save():
            with open("daemon.pt", "wb"):
                begun.set()
                threading.Event().wait()
        threading.Thread(target=save, daemon=True).start()
        begun.wait()
        def dump(file):
            file.write(pickle.dumps(bytes(99))[:50])
            raise KeyError
        dump(open("failing.pt", "wb"))
    """
    result = script(tmp_path, code)
    assert result.returncode == 1 and "1 by open" in result.stderr, result.stderr
    assert [on_disk(tmp_path / name) for name in names] == [b"old", b"old", b"new", b"new"]
    assert aside(tmp_path / "left.pt") == b"old" and not list(tmp_path.glob("*draft"))


def test_files_that_a_script_never_closes_are_finished_as_in_plain_python(tmp_path):
    for name in ("left.pkl", "left.zip"):
        (tmp_path / name).write_bytes(b"old")
    code = """if True:
        import pickle, zipfile
        pickle.dump(7, left := open("left.pkl", "wb"))
        (archive := zipfile.ZipFile("left.zip", "w")).writestr("first", b"1")
    """
    assert script(tmp_path, code).returncode == 0
    assert pickle.loads(on_disk(tmp_path / "left.pkl")) == 7 and not aside(tmp_path / "left.pkl")
    assert zipfile.ZipFile(io.BytesIO(on_disk(tmp_path / "left.zip"))).read("first") == b"1"


@posix
def test_what_a_pools_worker_has_flushed_outlives_the_pool(tmp_path):
    code = """if True:
        import multiprocessing, os, signal
        def work():
            global log
            log = open("results.pkl", "wb")
            log.write(b"result")
            log.flush()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(work)
            pool.apply_async(signal.pause)
            # The worker is busy or about to be, so leaving the block ends it with a signal.
            print(os.listdir())
    """
    assert script(tmp_path, code).stdout.strip() == "['results.pkl']"
    assert on_disk(tmp_path / "results.pkl") == b"result"


def test_a_kill_spares_old_files_and_logs_and_the_next_save_tidies_up(old, said):
    code = """if True:
        import os, pickle
        log = open("episodes.pkl", "wb")
        log.write(b"last")
        log.flush()
        files = [open(name, "wb") for name in ("last.pt", "raw.bin", "torn.pkl")]
        for file, content in zip(files, (b"1", b"2", pickle.dumps(bytes(999_999))[:50])):
            file.write(content + bytes(100_000))
        os.kill(os.getpid(), 9)
    """
    (folder := old.parent / "run").mkdir()
    old = old.rename(folder / "last.pt")
    assert script(folder, code).returncode
    assert (old.read_bytes(), on_disk(folder / "episodes.pkl")) == (b"old", b"last")
    assert len(list(folder.glob("*.surefoot-draft"))) == 3  # A reader settles nothing.
    with open(old, "wb") as file:
        file.write(b"new")
        assert aside(old, "unfinished") == b"1" + bytes(100_000)
    [raw] = folder.glob(".*")
    assert raw.read_bytes() == b"2" + bytes(100_000) and raw.name in said()


KILLED = """if True:
    import os, pathlib, pickle, resource, shutil, signal
    import joblib, numpy as np
    def write_all(step):
        values = np.full(100_000, step, "f4")
        np.save("source.npy", values)
        for write in (
            lambda: pickle.dump(values, open("agent.pkl", "wb")),
            lambda: pathlib.Path("best.pt").write_bytes(pickle.dumps(values)),
            lambda: np.savez("state.npz", w=values),
            lambda: joblib.dump(values, "model.joblib"),
            lambda: shutil.copyfile("source.npy", "best.npy"),
        ):
            if step == 1:
                write()
            elif pid := os.fork():
                assert os.waitpid(pid, 0)[1] == signal.SIGXFSZ
            else:  # The process dies a quarter of the way through any file.
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
                write()
                os._exit(0)
    write_all(1)
    write_all(2)
"""


@posix
def test_a_kill_while_a_library_writes_leaves_the_earlier_save(tmp_path):
    import joblib

    result = script(tmp_path, KILLED)
    assert result.returncode == 0, result.stderr
    loaded = [joblib.load(tmp_path / name) for name in ("agent.pkl", "best.pt", "model.joblib")]
    loaded += [np.load(tmp_path / "state.npz")["w"], np.load(tmp_path / "best.npy")]
    assert [each[-1] for each in loaded] == [1] * 5
    script(tmp_path, "open('other.pkl', 'wb').close()")
    kept = sorted(path.name.split("-")[4] for path in tmp_path.glob(".*"))
    assert kept == ["model.joblib.surefoot", "state.npz.surefoot"]  # The others are proved useless.


@posix
def test_other_processes_can_fill_a_file_that_is_given_its_size(old):
    code = "file = open(input(), 'r+b'); file.seek(2); file.write(b'12')"
    helper = subprocess.Popen([sys.executable, "-IS", "-c", code], stdin=subprocess.PIPE, text=True)
    with open(old, "wb") as file:
        file.truncate(4)
        helper.communicate(file.name)
    assert (on_disk(old), names_in(old.parent)) == (b"\0\00012", ["last.pt"])


def test_records_that_a_daemon_thread_has_written_take_the_name(tmp_path):
    (path := tmp_path / "rows.pkl").write_bytes(b"old")
    code = """if True:
        import pickle, threading
        written = threading.Event()
        def collect():
            with open("rows.pkl", "wb") as file:
                file.write(pickle.dumps(7))
                written.set()
                threading.Event().wait()
        threading.Thread(target=collect, daemon=True).start()
        written.wait()
    """
    assert script(tmp_path, code).returncode == 0
    assert (pickle.loads(on_disk(path)), aside(path)) == (7, b"old")


@pytest.mark.parametrize("is_this_host", [False, True])
def test_drafts_of_the_first_release_go_only_on_proof(tmp_path, is_this_host):
    host = draft_of("any").name[1:9] if is_this_host else "00000000"
    for path in (Path(__file__).parents[2] / "fixtures/drafts-1").iterdir():
        with plain_open(tmp_path / path.name.replace("00000000", host), "wb") as file:
            file.write(on_disk(path))
    assert script(tmp_path, "open('other.pkl', 'wb').close()").returncode == 0
    left = sorted(path.read_bytes()[:4] for path in tmp_path.glob(".*"))
    if is_this_host:  # The torn pickle has gone, and the log has its lines.
        assert (left, (tmp_path / "log.csv").read_bytes()) == ([b"kept", b"raw "], b"1\n2\n")
    else:
        assert left == [b"1\n2\n", b"kept", b"raw ", b"\x80\x04B\x20"]
