"""Nothing that Surefoot writes or prints shows more than its source did."""

import os
import pathlib
import sys
import traceback

import numpy as np
import pytest
from support.places import forbid_clients

import surefoot

SECRET = "Zq7hunter2Xw"
URLS = [
    f"s3://dummy:{SECRET}/K7MD@bucket/run",
    f"s3a://dummy:{SECRET}@bucket/run",
    f"az://container/run?sv=1&sig={SECRET}",
    f"https://127.0.0.1:9/container/run?sv=2024-11-04&sig={SECRET}",
    f"https://{SECRET}@127.0.0.1:9/run",
    pathlib.PurePosixPath(f"s3://dummy:{SECRET}@bucket/run"),
]


@pytest.fixture
def usual_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644], ids=oct)
@pytest.mark.parametrize("way", ["cp", "export", "export a folder", "mirror"])
def test_a_copy_is_as_private_as_its_source(tmp_path, command, usual_umask, way, mode):
    source, copy, weights = tmp_path / "run", tmp_path / "copy", np.full(64, 7, "f4")
    with surefoot.Run(source) as run:
        run.save(7, {"w": weights})
    for file in source.glob("ckpt*"):
        file.chmod(mode)
    copy.mkdir()
    if way == "mirror":
        with surefoot.Run(source, mirror=copy) as run:
            run.resume({"w": weights})
    else:
        command(way.split()[0], source, copy / "model.safetensors" if way == "export" else copy)
    files = [each for each in copy.iterdir() if each.is_file()]
    [holder] = [each for each in files if weights.tobytes() in each.read_bytes()]
    assert holder.stat().st_mode & 0o777 == mode


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")
def test_files_that_only_their_folder_kept_private_stay_private(tmp_path, command, usual_umask):
    with surefoot.Run(source := tmp_path / "run") as run:
        run.save(7, {"w": np.ones(4)})
    source.chmod(0o750)
    command("cp", source, tmp_path / "copy")
    assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("copy/ckpt*")} == {0o640}


@pytest.mark.parametrize("url", URLS, ids=range(len(URLS)))
def test_a_url_that_is_refused_is_not_repeated_with_its_secret(command, monkeypatch, caplog, url):
    forbid_clients(monkeypatch)
    with pytest.raises(surefoot.PathError) as refused:
        surefoot.Run(url)
    shown = traceback.format_exception(refused.type, refused.value, refused.tb)
    for name in ("doctor", "ls", "verify"):
        for flags in ([], ["--json"]):
            result = command(name, url, *flags, status=1)
            shown += [result.out, result.err]
    assert SECRET not in f"{shown} {refused.value.path} {caplog.text}"
