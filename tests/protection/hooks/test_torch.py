"""`torch.save` under protection."""

import io
import os
import pickle
import shutil
import tempfile

import pytest
import torch
from support import background, failpoints, mounts
from support.protected import held, names_in, wait_until_tidy
from support.runs import flip

import surefoot

pytestmark = pytest.mark.usefixtures("no_pauses")


def test_the_file_is_stocks(tmp_path):
    ours, stock = tmp_path / "new" / "m.pt", tmp_path / "m.pt"
    torch.save(torch.ones(3), ours)
    torch.save.__wrapped__(torch.ones(3), stock)
    assert ours.read_bytes() == stock.read_bytes()
    assert names_in(tmp_path) == ["m.pt", "new", "new/m.pt"]


def test_links_permissions_devices_and_buffers(tmp_path):
    torch.save(1, tmp_path / "real.pt")
    (tmp_path / "real.pt").chmod(0o600)
    (tmp_path / "link.pt").symlink_to("real.pt")
    torch.save(obj=2, f=tmp_path / "link.pt")
    assert torch.load(tmp_path / "real.pt") == 2
    assert (tmp_path / "real.pt").stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "link.pt").is_symlink()

    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    torch.save(3, tmp_path / "pipe")
    assert torch.load(io.BytesIO(os.read(reader, 1 << 16))) == 3
    os.close(reader)


def test_a_temporary_file_is_read_back_through_its_own_handle(tmp_path):
    with tempfile.NamedTemporaryFile(dir=tmp_path) as file:
        for value in (1, 2):
            torch.save(value, file.name)
            file.seek(0)
            assert torch.load(io.BytesIO(file.read())) == value


def test_a_held_file(tmp_path):
    path = tmp_path / "m.pt"
    torch.save(1, path)
    with held(path):
        torch.save(2, path)
        torch.save(3, path)
        with io.FileIO(path) as in_place:  # `open` would be sent to the new version too.
            assert torch.load(in_place) == 1
        assert torch.load(path) == torch.load(shutil.copy(path, tmp_path / "best.pt")) == 3
        torch.save(4, path)
    wait_until_tidy(tmp_path)
    assert torch.load.__wrapped__(path) == 4


def test_a_save_that_fails_spares_the_old_file(tmp_path):
    with mounts.mounted(tmp_path / "disk") as disk:
        torch.save(1, disk / "m.pt")
        with pytest.raises(surefoot.SaveError, match="disk is full"):
            torch.save(torch.zeros(3_000_000), disk / "m.pt")
        with pytest.raises(TypeError, match="pickle"):
            torch.save((n for n in ()), disk / "m.pt")
        assert (torch.load(disk / "m.pt"), names_in(disk)) == (1, ["m.pt"])


@pytest.mark.parametrize("has_another_disk", [True, False])
def test_with_room_for_one_and_a_half_copies(tmp_path, monkeypatch, said, has_another_disk):
    others = [str(tmp_path)] * has_another_disk
    failpoints.replace("find other disks", lambda _: others, monkeypatch)
    with mounts.mounted(tmp_path / "disk") as disk:
        # The second fits beside the first, the third is expected to, and the fourth is not.
        for size in (500_000, 700_000, 1_500_000, 1_600_000):
            torch.save(torch.ones(size), disk / "last.pt")
            assert torch.load.__wrapped__(disk / "last.pt").sum() == size
        with pytest.raises(RuntimeError, match="Earlier saves are untouched"):
            torch.save(torch.ones(2_200_000), disk / "last.pt")
        assert torch.load(disk / "last.pt").sum() == size
        assert names_in(tmp_path) == ["disk", "disk/last.pt"]
    assert ("are staged in" if has_another_disk else "overwritten unprotected") in said()


def test_a_disk_with_no_room_even_for_a_journal(tmp_path):
    with mounts.mounted(tmp_path / "disk") as disk:
        torch.save(torch.ones(100_000), disk / "last.pt")
        (disk / "log").write_bytes(bytes(shutil.disk_usage(disk).free))
        torch.save(torch.zeros(100_000), disk / "last.pt")
        assert not torch.load(disk / "last.pt").any()


def test_a_read_only_disk(tmp_path):
    with (
        mounts.mounted(tmp_path / "disk", options="ro") as disk,
        pytest.raises(surefoot.SaveError, match=r"m\.pt': Read-only file system"),
    ):
        torch.save(1, disk / "m.pt")


def flipped(path):
    torch.save(torch.ones(10_000), path)
    flip(path, path.stat().st_size // 2)
    return path


@pytest.mark.parametrize("way", ["path", "mapped", "file", "memory", "after a header"])
def test_no_byte_that_fails_its_checksum_is_returned(tmp_path, way):
    def load(path):
        if way in ("path", "mapped"):
            return torch.load(path, mmap=way == "mapped")
        with open(path, "rb") as file:
            if way == "file":
                return torch.load(file)
            buffer = io.BytesIO(b"header" * (way != "memory") + file.read())
        buffer.seek(6 * (way != "memory"))
        return torch.load(buffer)

    torch.save(torch.ones(10_000), tmp_path / "good.pt")
    assert load(tmp_path / "good.pt").sum() == 10_000
    with pytest.raises(surefoot.DamagedError, match="fails its checksum") as caught:
        load(flipped(tmp_path / "x.pt"))
    assert isinstance(caught.value, RuntimeError)


def test_warn_only_loads_a_file_that_was_changed_in_place(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SUREFOOT_PROTECT", "warn")
    assert torch.load(flipped(tmp_path / "x.pt")).shape == (10_000,)
    assert "fails its checksum" in caplog.text


def test_files_with_no_checksums_still_load(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(10_000), tmp_path / "off.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    torch.save(torch.ones(10_000), tmp_path / "older.pt", _use_new_zipfile_serialization=False)
    with torch.serialization.skip_data():
        torch.save(torch.ones(10_000), tmp_path / "skipped.pt")
    for name in ("off.pt", "older.pt", "skipped.pt"):
        assert torch.load(tmp_path / name).shape == (10_000,)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (lambda whole: whole[:20_000], "cut short"),
        (lambda whole: b"", "zero bytes"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_that_is_no_checkpoint_is_named_in_an_error_of_the_usual_class(
    tmp_path, contents, words, is_zip
):
    torch.save(torch.ones(10_000), path := tmp_path / "x.pt", _use_new_zipfile_serialization=is_zip)
    path.write_bytes(contents(path.read_bytes()))
    with pytest.raises(Exception) as usual:
        torch.load.__wrapped__(path)
    with pytest.raises(usual.type, match=words) as caught:
        torch.load(path)
    assert isinstance(caught.value, surefoot.DamagedError) and "x.pt" in str(caught.value)


def test_other_failures_to_load_are_left_as_they_are(tmp_path):
    torch.save(tempfile.TemporaryDirectory, tmp_path / "x.pt")
    for name, kind in [("x.pt", pickle.UnpicklingError), ("absent.pt", FileNotFoundError)]:
        with pytest.raises(kind) as caught:
            torch.load(tmp_path / name)
        assert caught.type is kind


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("make", ["script", "trace"])
def test_torchscript_is_staged_and_checked(tmp_path, make):
    def module(value):
        layer = torch.nn.Linear(10_000, 1)
        layer.weight.data[:] = value
        is_traced = make == "trace"
        return torch.jit.trace(layer, torch.ones(10_000)) if is_traced else torch.jit.script(layer)

    module(1).save(path := tmp_path / "m.pt")
    with held(path):
        module(2).save(str(path))
        assert torch.jit.load.__wrapped__(path).weight[0, 0] == 1
        torch.jit.save(module(3), path)
        assert torch.jit.load(path).weight[0, 0] == 3
    background.retry_now()  # Polling could fall between the renames.
    assert torch.jit.load.__wrapped__(path).weight[0, 0] == 3
    flip(path, path.stat().st_size // 2)
    with pytest.raises(surefoot.DamagedError):
        torch.jit.load(path)
