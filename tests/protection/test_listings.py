"""A protected script never trips over what is aside or unfinished."""

import os

import pytest
from support.scripts import protected, said

pytestmark = pytest.mark.portable


@pytest.fixture
def out(tmp_path):
    (aside := tmp_path / "out/.surefoot-aside/earlier").mkdir(parents=True)
    for path in (aside / "1.pt", tmp_path / "out/1.pt"):
        path.write_bytes(b"weights")
    return tmp_path / "out"


def test_no_way_of_listing_shows_what_is_aside(out):
    code = """
        import glob, os, pathlib, shutil
        shutil.copytree("out", "copy")
        found = [
            os.listdir("out"),
            map(os.fsdecode, os.listdir(b"out")),
            [entry.name for entry in os.scandir("out")],
            [name for _, folders, files in os.walk("out") for name in folders + files],
            [path.name for path in pathlib.Path("out").iterdir()],
            [path.name for path in pathlib.Path("out").rglob("*")],
            map(os.path.basename, glob.glob("out/*") + glob.glob("out/.*")),
        ]
        print(*("+".join(names) for names in found))
    """
    assert said(protected(code, out.parent)).split() == ["1.pt"] * 7
    assert [path.name for path in (out.parent / "copy").iterdir()] == ["1.pt"]


@pytest.mark.parametrize("how", ["shutil.rmtree('out')", "os.remove('out/1.pt'); os.rmdir('out')"])
def test_deleting_the_folder_deletes_what_is_aside(out, how):
    said(protected(f"import os, shutil; {how}; print('done')", out.parent))
    assert not out.exists()


def test_rmdir_of_a_folder_that_has_files_fails_and_deletes_nothing(out):
    result = protected("import os; os.rmdir('out')", out.parent)
    assert result.returncode == 1 and "OSError" in result.stderr
    assert len([*out.rglob("1.pt")]) == 2


def test_a_seal_does_not_keep_a_folder_that_was_emptied_by_a_pattern(out):
    (out / ".surefoot-seal").write_bytes(b"")
    code = "import glob, os; [*map(os.remove, glob.glob('out/*'))]; os.rmdir('out'); print('done')"
    said(protected(code, out.parent))
    assert not out.exists()


def test_an_unfinished_folder_is_listed_once_any_process_has_finished_it(tmp_path):
    code = """
        import os
        from support import background
        os.makedirs("out/step-1/.surefoot-0123abcd")  # a killed save's stage
        background.remember_as_unfinished("out/step-1")
        seen = [os.listdir("out")]
        for name in (".surefoot-unsealed", "model.dat"):
            open(f"out/step-1/{name}", "w").close()
            seen.append(os.listdir("out"))
        os.remove("out/step-1/.surefoot-unsealed")
        print(*seen, os.listdir("out"))
    """
    assert said(protected(code, tmp_path)) == "[] [] [] ['step-1']"


@pytest.mark.skipif(os.name == "nt", reason="Windows never renames onto a folder")
def test_a_folder_that_looks_empty_can_be_renamed_onto_and_no_other(out):
    code = """
        import os
        os.makedirs("new/2")
        try:
            os.rename("new", "out")
        except OSError:
            os.remove("out/1.pt")
            os.rename("new", "out")
            print("done")
    """
    said(protected(code, out.parent))
    assert [path.name for path in out.iterdir()] == ["2"]


def test_a_sealed_file_that_the_script_replaces_in_any_way_is_no_damage(tmp_path):
    code = """
        import os, pathlib, shutil
        from support.toy_library import saving_a_checkpoint, sealed_in

        def write(path, last):
            pathlib.Path(path).write_bytes(b"1" * 500 + last)

        with saving_a_checkpoint("out", None):
            for name in "abcd":
                write(f"out/{name}.bin", b"1")
        for name, move in (("a", os.replace), ("b", shutil.move)):
            write("new", b"2")
            move("new", f"out/{name}.bin")
        os.remove("out/c.bin")
        write("out/c.bin", b"2")
        print(*sealed_in("out"))
    """
    assert said(protected(code, tmp_path)) == "d.bin"


@pytest.mark.parametrize("names", ["os.listdir('out')", "[e.name for e in os.scandir('out')]"])
def test_a_listing_finishes_a_save_that_was_killed_between_its_renames(tmp_path, names):
    """A script that found the folder empty would start over."""
    saver = """
        import os, pathlib, sys
        from support.toy_library import save_pretrained

        def save(text):
            def write(to):
                os.makedirs(to, exist_ok=True)
                for name in "ab":
                    pathlib.Path(to, name).write_text(text)

            save_pretrained("out", write, files=["?"], needs=["a"])

        save("old")
        is_arrival = lambda event, args: event == "os.rename" and args[1][-2:] in ("/a", "\\\\a")
        sys.addaudithook(lambda event, args: is_arrival(event, args) and os._exit(9))
        save("new")
    """
    assert protected(saver, tmp_path).returncode == 9
    assert not (tmp_path / "out/a").exists()
    reader = f"import os; print(*sorted({names}), open('out/b').read())"
    assert said(protected(reader, tmp_path)) == ".surefoot-seal a b new"
