"""TF-Hub's cache under protection."""

import contextlib
import errno
import functools
import gc
import http.server
import importlib.util
import io
import os
import shutil
import socket
import sys
import tarfile
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import background, failpoints
from support.protected import files_in, held, names_in

pytestmark = [pytest.mark.portable, pytest.mark.current, pytest.mark.usefixtures("no_pauses")]
CONTENTS = {
    "saved_model.pb": b"VarHandleOp",
    "variables/variables.index": b"index",
    "variables/variables.data-00000-of-00001": b"data",
}


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    if "pkg_resources" not in sys.modules and not importlib.util.find_spec("pkg_resources"):
        from packaging.version import parse  # all that the hub wants of it

        monkeypatch.setitem(
            sys.modules, "pkg_resources", types.SimpleNamespace(parse_version=parse)
        )
    from tensorflow_hub import resolver

    def fetch(meanwhile=lambda folder: None, cache=tmp_path):
        def download(handle, folder):
            fetch.count += 1
            os.mkdir(Path(folder, "variables"))
            for name, data in CONTENTS.items():
                Path(folder, name).write_bytes(data)
            meanwhile(folder)

        entry = Path(resolver.atomic_download("handle", download, str(cache / "entry")))
        assert {name: (entry / name).read_bytes() for name in CONTENTS} == CONTENTS
        return entry

    fetch.count = 0
    return fetch


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("lost", [*([name] for name in CONTENTS), [*CONTENTS][1:], [*CONTENTS]])
def test_a_half_emptied_entry_is_fetched_again(fetch, tmp_path, lost, has_record):
    entry = fetch()
    if not has_record:
        (tmp_path / "entry.descriptor.txt").unlink()
    fetch()
    assert fetch.count == 1
    for name in lost:
        (entry / name).unlink()
    fetch()
    assert fetch.count == 2
    # Without a record, its shape is only a guess, so what was left of it is kept.
    kept = {name: data for name, data in CONTENTS.items() if name not in lost and not has_record}
    aside = tmp_path / ".surefoot-aside/kept-1/entry"
    assert {n: (aside / n).read_bytes() for n in CONTENTS if (aside / n).exists()} == kept
    beside = [".surefoot-aside"] if kept else []
    assert sorted(os.listdir(tmp_path)) == [*beside, "entry", "entry.descriptor.txt"]


def test_a_file_that_the_user_put_in_an_entry_is_kept(fetch, tmp_path):
    (fetch() / "saved_model.pb").rename(tmp_path / "entry/mine.pb")
    fetch()
    assert (tmp_path / ".surefoot-aside/kept-1/entry/mine.pb").exists()


def test_a_deleted_file_that_an_earlier_load_still_holds_is_missed(fetch):
    """On Windows it looks present until the garbage that has it open is collected."""
    data = fetch() / "variables/variables.data-00000-of-00001"
    if os.name == "nt":
        import _winapi
        import msvcrt

        handle = _winapi.CreateFile(str(data), _winapi.GENERIC_READ, 7, 0, 3, 0, 0)
        descriptor = msvcrt.open_osfhandle(handle, os.O_RDONLY)
    else:
        descriptor = os.open(data, os.O_RDONLY)

    def garbage():
        pass

    garbage.itself = garbage
    weakref.finalize(garbage, os.close, descriptor)
    gc.disable()
    try:
        del garbage
        data.unlink()
        fetch()
    finally:
        gc.enable()
    assert fetch.count == 2


@pytest.mark.parametrize("has_record", [True, False])
def test_an_entry_is_not_evicted_over_errors(fetch, tmp_path, has_record, monkeypatch):
    def failing(path):
        if path.endswith("variables.index"):
            raise OSError(errno.EIO, "Input/output error", path)

    fetch()
    if not has_record:
        (tmp_path / "entry.descriptor.txt").unlink()
    failpoints.before("stat", failing, monkeypatch)
    with contextlib.suppress(OSError):
        fetch()
    assert fetch.count == 1 and len(files_in(tmp_path / "entry")) == len(CONTENTS)


@pytest.mark.parametrize("has_record", [True, False])
def test_an_entry_is_not_evicted_where_listings_lag(fetch, drive, has_record):
    entry = fetch(cache=drive.path)
    if not has_record:
        (drive.path / "entry.descriptor.txt").unlink()
    drive.set(list_lag=0.5)
    (entry / "saved_model.pb").unlink()
    (entry / "saved_model.pb").write_bytes(CONTENTS["saved_model.pb"])
    fetch(cache=drive.path)
    assert fetch.count == 1


@pytest.mark.usefixtures("fetch")
def test_a_real_download_is_repaired(tmp_path, monkeypatch):
    import tensorflow_hub as hub

    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as archive:
        folder = tarfile.TarInfo("variables")
        folder.type = tarfile.DIRTYPE
        archive.addfile(folder)
        for name, data in CONTENTS.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    monkeypatch.setenv("TFHUB_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/model.tar.gz"
        try:
            Path(hub.resolve(url), "saved_model.pb").unlink()
            hub.resolve(url)
        finally:
            server.shutdown()
    entry = Path(hub.resolve(url))  # With the server gone, only the cache can answer.
    assert {name: (entry / name).read_bytes() for name in CONTENTS} == CONTENTS


def test_a_held_download_folder(fetch, tmp_path):
    holding = []

    def hold(folder):
        if os.name == "nt":
            import _winapi

            handle = _winapi.CreateFile(folder, _winapi.GENERIC_READ, 3, 0, 3, 0x02000000, 0)
            holding.append(lambda: _winapi.CloseHandle(handle))
        else:
            holder = held(folder)
            holder.__enter__()
            holding.append(lambda: holder.__exit__(None, None, None))

    fetch(hold)
    holding[0]()
    background.finish_as_at_exit()
    assert sorted(os.listdir(tmp_path)) == ["entry", "entry.descriptor.txt"]


def test_a_dead_downloaders_lock(fetch, tmp_path):
    unused_id = (1 << 22) + 4  # Windows gives out the id of a process that has ended at once.
    (tmp_path / "entry.lock").write_text(f"{socket.gethostname()}.{unused_id}.0123abcd")
    fetch()
    assert "entry.lock" not in names_in(tmp_path)


@pytest.mark.parametrize("half_emptied", [False, True])
def test_eight_at_once(fetch, tmp_path, half_emptied):
    """Processes where forking spares eight imports of TensorFlow, and threads elsewhere."""
    if half_emptied:
        shutil.rmtree(fetch() / "variables")
    if hasattr(os, "fork"):
        import multiprocessing

        children = [multiprocessing.get_context("fork").Process(target=fetch) for _ in range(8)]
        for child in children:
            child.start()
        for child in children:
            child.join()
        assert [child.exitcode for child in children] == [0] * 8
    else:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda _: fetch(), range(8)))
    background.finish_as_at_exit()
    assert len(files_in(tmp_path)) == len(CONTENTS) + 1
