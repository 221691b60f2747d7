"""PyTorch's and NumPy's files when they are damaged or hostile. No test here needs PyTorch."""

import errno
import io
import json
import os
import pickle
import shutil
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import surefoot
from surefoot.catalog.lookup import resolve
from surefoot.codec import pickles
from surefoot.formats.foreign import sample_of
from surefoot.formats.npy import NPZ
from surefoot.formats.pytorch import TORCH
from surefoot.storage import open_store
from surefoot.storage.local import LocalStore

pytestmark = pytest.mark.portable

SAVED = Path(__file__).parents[1] / "fixtures/torch-save"
VIEW = [[6, 12, 18], [8, 14, 20], [10, 16, 22]]


def zipped(path, members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method, compresslevel=9) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return path


def with_pickle(path, data, method=zipfile.ZIP_STORED):
    members = {"x/data.pkl": b"\x80\2" + data + b".", "x/version": "3", "x/data/0": bytes(4096)}
    return zipped(path, members, method)


def text(value):
    return b"X" + struct.pack("<I", len(value)) + value


def tensor(shape, strides, offset=0, key=b"0"):
    storage = b"(%bctorch\nByteStorage\n%bNM\0\x10tQ" % (text(b"storage"), text(key))
    rest = b"".join(pickle.dumps(each, 2)[2:-1] for each in (offset, shape, strides))
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + rest + b"\x89NtR"


def sample(tmp_path, name):
    if name.endswith(".pt"):
        return Path(shutil.copy(SAVED / name, tmp_path))
    save = {"a.npy": np.save, "stored.npz": np.savez, "deflated.npz": np.savez_compressed}[name]
    save(tmp_path / name, np.arange(40.0))
    return tmp_path / name


@pytest.mark.parametrize("name", ["zip.pt", "older.pt", "protocol-5.pt"])
def test_a_torch_file_is_read_without_torch(name):
    code = "import sys, surefoot as s; print(s.load(sys.argv[1])['view'].tolist(), *sys.modules)"
    said = subprocess.check_output([sys.executable, "-c", code, SAVED / name], text=True)
    assert said.startswith(str(np.array(VIEW, float).tolist())) and "torch" not in said.split()


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_file_that_was_zipped_again_with_zip64(tmp_path, monkeypatch, method):
    with zipfile.ZipFile(SAVED / "zip.pt") as file:
        members = {"zip/": "", **{name: file.read(name) for name in sorted(file.namelist())}}
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    path = zipped(tmp_path / "x.bin", members, method)
    assert b"PK\6\6" in path.read_bytes() and surefoot.load(path)["view"].tolist() == VIEW


@pytest.mark.parametrize("name", ["zip.pt", "older.pt", "a.npy", "stored.npz", "deflated.npz"])
def test_a_cut_anywhere_is_called_one(tmp_path, name):
    path = sample(tmp_path, name)
    size = path.stat().st_size
    for length in [size - 1, *range(size - 2, 40, -47), 17, 5, 2, 1]:
        os.truncate(path, length)
        with pytest.raises(surefoot.DamagedError, match="cut short"):
            resolve(path).open()


@pytest.mark.parametrize("name", ["zip.pt", "stored.npz", "deflated.npz"])
def test_no_flipped_bit_changes_what_is_loaded(tmp_path, name):
    path = sample(tmp_path, name)
    data, expected, caught = path.read_bytes(), pickle.dumps(repr(surefoot.load(path))), 0
    for place in range(0, len(data), 1 + len(data) // 400):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :])
        try:
            resolve(path).open().verify()
        except surefoot.SurefootError:
            caught += 1
        else:
            assert pickle.dumps(repr(surefoot.load(path))) == expected, place
    assert caught > 100


def test_an_older_file_whose_end_was_never_written(tmp_path):
    data = (SAVED / "older.pt").read_bytes()
    (tmp_path / "x.pt").write_bytes(data[:-150] + bytes(150))
    with pytest.raises(surefoot.DamagedError, match="length of storage"):
        resolve(tmp_path / "x.pt").open().verify()


@pytest.mark.parametrize("name", ["zip.pt", "older.pt", "deflated.npz", "a.npy"])
def test_a_read_that_fails_is_not_damage(tmp_path, monkeypatch, name):
    path, real = sample(tmp_path, name), LocalStore.read_into

    def read_into(*arguments):
        if next(outcomes, False):
            raise OSError(errno.EIO, "Input/output error")
        return real(*arguments)

    monkeypatch.setattr(LocalStore, "read_into", read_into)
    for good in range(100):
        outcomes = iter([False] * good + [True] * 100)
        try:
            surefoot.load(path)
            break
        except surefoot.PathError:
            pass
    assert 2 < good < 99


def test_other_pickles_and_zips_are_not_claimed(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"a": 1}, 2))
    zipped(tmp_path / "b.bin", {"notes.txt": "a"})
    zipped(tmp_path / "c.pkl", {"results/data.pkl": pickle.dumps(1)})
    for path in tmp_path.iterdir():
        found = sample_of(open_store(tmp_path), path.name, path.stat().st_size)
        assert not TORCH.claims(found) and not NPZ.claims(found), path


def test_a_zip_with_another_method_is_refused_with_a_remedy(tmp_path):
    with pytest.raises(surefoot.SurefootError, match=r"bzip2.*zip it again") as raised:
        surefoot.load(with_pickle(tmp_path / "x.pt", b"N", zipfile.ZIP_BZIP2))
    assert not isinstance(raised.value, surefoot.DamagedError)


@pytest.mark.parametrize(
    "data",
    [
        tensor((4097,), (1,)),
        tensor((2,), (4096,)),
        tensor((1,), (1,), 4096),
        tensor((2,), (-1,), 5),
        tensor((2, 2), (1,)),
        tensor((1,), (1,), key=b"../version"),
        b"ccollections\nOrderedDict\n}b",
        b"\x8e" + struct.pack("<Q", 1 << 60),
        b"\x96" + struct.pack("<Q", 1 << 40),
    ],
    ids=range(9),
)
def test_a_pickle_that_cannot_be_true_is_damage(tmp_path, data):
    assert surefoot.load(with_pickle(tmp_path / "x.pt", tensor((4096,), (1,)))).shape == (4096,)
    with pytest.raises(surefoot.DamagedError):
        resolve(with_pickle(tmp_path / "x.pt", data)).open()


def test_extension_codes_and_huge_memo_indexes_are_inert():
    assert pickles.read(b"\x80\2\x82\1)R.").type == "copyreg.extension_1"
    assert pickles.read(b"\x80\2K\7r\xff\xff\xff\x7f.") == 7


DOUBLED = b"N" + b"2\x86" * 50
COLLIDING = b"".join(pickle.dumps(n * (2**61 - 1), 2)[2:-1] + b"N" for n in range(50_000))
BOMBS = {
    "deep lists": lambda: b"]" * 100_000 + b"a" * 99_999,
    "deep key": lambda: b"}N" + b"\x85" * 200_000 + b"Ns",
    "doubled": lambda: DOUBLED,
    "doubled key": lambda: b"}" + DOUBLED + b"Ns",
    "doubled member": lambda: b"(" + DOUBLED + b"\x91",
    "colliding keys": lambda: b"}(" + COLLIDING + b"u",
    "many values": lambda: b"(" + b"N" * 20_000_000 + b"l",
    "long pickle": lambda: text(bytes(60 << 20)),
    "expanded tensor": lambda: tensor((1 << 40,), (0,)),
    "tied tensors": lambda: tensor((1 << 20,), (0,)) + b"2\x86" * 12,
    "many dicts": lambda: b"(" + b"}" * 1_990_000 + b"l",
    "many names": lambda: b"ca\nb\n" * 1_990_000,
    "many lists": lambda: b"(" + b"]" * 1_990_000 + b"l",
    "many axes": lambda: tensor((1,) * 100, (1,) * 100),
    "copied bytes": lambda: (
        b"(c_codecs\nencode\nq\0%b%b\x86q\1R" % (text(bytes(1 << 20)), text(b"latin1"))
        + b"h\0h\1R" * 10_000
        + b"l"
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="It needs a cap on the address space.")
def test_bombs_are_refused_at_once_in_little_memory(tmp_path):
    for name, make in BOMBS.items():
        with_pickle(tmp_path / f"{name}.pt", make(), zipfile.ZIP_DEFLATED)
    np.savez_compressed(one := io.BytesIO(), w=np.zeros(1 << 20, "u1"))
    data = bytearray(one.getvalue())
    start, end = data.rindex(b"PK\1\2"), data.rindex(b"PK\5\6")
    data[end + 12 : end + 16] = struct.pack("<I", (end - start) * 300_000)
    (tmp_path / "members.npz").write_bytes(data[:start] + data[start:end] * 300_000 + data[end:])
    np.savez_compressed(tmp_path / "zeros.npz", w=np.broadcast_to(np.uint8(0), 360 << 20))
    code = """if True:
        import json, pathlib, resource, sys, time, psutil, surefoot
        surefoot.load(sys.argv[2])
        cap = psutil.Process().memory_info().vms + (200 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        for path in pathlib.Path(sys.argv[1]).iterdir():
            start = time.thread_time()
            try:
                surefoot.load(path)
            except surefoot.SurefootError as error:
                print(json.dumps([type(error).__name__, str(error), time.thread_time() - start]))
    """
    said = subprocess.check_output([sys.executable, "-c", code, tmp_path, SAVED / "zip.pt"])
    outcomes = list(map(json.loads, said.splitlines()))
    assert len(outcomes) == len(BOMBS) + 2
    for kind, message, processor_seconds in outcomes:
        assert kind == "SurefootError" and "the limit of" in message, message
        assert processor_seconds < 1, message
