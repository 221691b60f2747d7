"""PyTorch's and NumPy's files in a bucket."""

import io
from pathlib import Path

import numpy as np
import pytest
from support import failpoints
from support.places import write_file

import surefoot

SAVED = Path(__file__).parents[1] / "fixtures/torch-save"


@pytest.mark.parametrize("name", ["zip.pt", "older.pt"])
def test_a_torch_file_loads_and_a_cut_one_is_damaged(s3, name):
    data = (SAVED / name).read_bytes()
    write_file(s3.url, "whole.pt", data)
    write_file(s3.url, "cut.pt", data[:-9])
    assert surefoot.load(f"{s3.url}/whole.pt")["view"][0].tolist() == [6, 12, 18]
    with pytest.raises(surefoot.DamagedError, match="cut short"):
        surefoot.load(f"{s3.url}/cut.pt")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_many_small_members_take_few_requests(s3, save, monkeypatch):
    save(file := io.BytesIO(), *(np.full(100, n) for n in range(500)))
    write_file(s3.url, "x.npz", file.getvalue())
    reads = []
    failpoints.before("bucket: read", lambda *_: reads.append(1), monkeypatch)
    assert surefoot.load(f"{s3.url}/x.npz")["arr_499"][0] == 499
    assert 0 < len(reads) < 12
