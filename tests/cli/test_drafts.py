"""What a killed script had written through `open`, as the commands see it."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
from support.forgeries import draft_of
from support.scripts import protected

pytestmark = pytest.mark.portable


def visible(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name[0] != "."}


def test_a_killed_draft_is_listed_and_named_and_a_live_one_is_left_alone(tmp_path, command):
    code = """
        import os, pickle
        whole, files = pickle.dumps(bytes(99_999)), []
        for name, content in (("last", whole), ("new", whole), ("torn", whole[:-1])):
            files.append(open(f"out/{name}.pkl", "wb"))
            os.write(files[-1].fileno(), content)
        os.kill(os.getpid(), 9)
    """
    (out := tmp_path / "out").mkdir()
    (out / "last.pkl").write_bytes(b"old")
    assert protected(code, tmp_path).returncode
    (live := draft_of(out / "live.pkl")).write_bytes(b"live")
    aside = command("ls", out, "--json").json["aside"]
    listed = [(row["kind"], os.path.basename(row["original"])) for row in aside]
    assert sorted(listed) == [("draft", f"{name}.pkl") for name in ("last", "new", "torn")]
    result, whole = command("repair", out, "--json").json, pickle.dumps(bytes(99_999))
    assert visible(out) == {"last.pkl": b"old", "new.pkl": whole, "recovered-1-last.pkl": whole}
    assert (len(result["done"]), len(result["notes"]), result["problems"]) == (2, 1, [])
    command("prune", out, "--aside", "--yes")
    assert list(out.glob(".*")) == [live]


def test_the_first_releases_drafts_from_another_host_are_copied_once(tmp_path, command):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/drafts-1", out := tmp_path / "out")
    for expected in (2, 0):
        assert len(command("repair", out, "--json").json["done"]) == expected
    recovered = {content for name, content in visible(out).items() if "recovered" in name}
    assert recovered == {b"kept episodes", b"raw tokens"} and len(list(out.glob(".*"))) == 4
