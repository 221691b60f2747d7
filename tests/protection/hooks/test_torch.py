"""`torch.save` under protection."""

import io
import os
import shutil
import tempfile

import pytest
import torch
from support import mounts
from support.protected import held, names_in, wait_until_tidy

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
        assert torch.load.__wrapped__(path) == 1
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


def test_a_read_only_disk(tmp_path):
    with (
        mounts.mounted(tmp_path / "disk", options="ro") as disk,
        pytest.raises(surefoot.SaveError, match=r"m\.pt': Read-only file system"),
    ):
        torch.save(1, disk / "m.pt")
