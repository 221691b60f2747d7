import errno
import os
import pathlib
import tempfile

import pytest
from support.runs import resumed_step, state_at, steps_in, train, warnings_in
from support.simulated_disk import Directory, SimulatedDisk, os_error

import surefoot

pytestmark = pytest.mark.portable
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def refusal(path):
    with pytest.raises(surefoot.PathError) as from_check:
        surefoot.check(path)
    with pytest.raises(surefoot.PathError) as from_run:
        surefoot.Run(path)
    assert str(from_run.value) == str(from_check.value)
    return str(from_run.value)


def test_check_makes_parents_and_leaves_no_file(here):
    report = surefoot.check("a/b/c")
    assert report.path == str(here / "a" / "b" / "c")
    assert report.free_bytes > 0
    assert os.listdir(report.path) == []


@pytest.mark.parametrize("path", ["taken", "taken/run", "taken/deep/run"])
def test_a_file_where_a_folder_should_be(here, path):
    (here / "taken").write_text("mine")
    assert f"'{here / 'taken'}' is a file" in refusal(path)
    assert (here / "taken").read_text() == "mine"


@pytest.mark.parametrize(
    ("path", "words"),
    [
        (None, "flag"),
        ("", "flag"),
        ("  ", "flag"),
        (7, "as a path"),
        ("C:\temp\new", r"a tab and a newline. If a backslash was meant, write r'C:\temp\new'"),
        ("runs\x00x", "character 0"),
        ("runs/\x1b[2J", r"'runs/\x1b[2J'"),
        *([("\ud800", "cannot hold")] if os.name == "posix" else []),
        ("ftp://host/run", "ftp://"),
        (pathlib.Path("gs://bucket/run"), "lost a slash"),
    ],
)
def test_a_path_that_cannot_be_meant_creates_nothing(here, path, words):
    message = refusal(path)
    assert words in message
    assert message.isprintable()
    assert os.listdir(here) == []


@posix_only
@pytest.mark.parametrize("path", [r"C:\runs\a", "C:/runs", "e:./x", r"\\srv\share\run", r"runs\a"])
def test_a_windows_path_elsewhere(here, path):
    assert "is a Windows path" in refusal(path)
    assert os.listdir(here) == []


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("10:52:46", "forbids ':'"),
        ("a?b", "forbids '?'"),
        ("aux", "reserves"),
        ("NUL.txt", "reserves"),
        ("com1", "reserves"),
        ("run.", "drops the dot"),
        ("run ", "drops the space"),
    ],
)
def test_names_that_windows_forbids(mount, name, words):
    disk = mount(SimulatedDisk(windows=True))
    assert words in refusal(f"C:\\runs\\{name}")
    assert words in refusal(f"C:/runs/{name}/inner")
    assert disk.log == []


@pytest.mark.parametrize(
    ("code", "words"),
    [(errno.EACCES, "permissions"), (errno.EROFS, "writable disk"), (errno.ENOSPC, "Free some")],
)
def test_a_place_that_takes_no_writes(disk, code, words):
    def refuse(operation, path):
        if operation == "open_new":
            raise os_error(code)

    disk.before = refuse
    assert words in refusal(disk.folder)


def test_a_place_that_discards_writes(disk):
    disk.discards_writes = lambda path: True
    assert "reads back differently" in refusal(disk.folder)


@pytest.mark.parametrize("name", ["模型", "Bördel", "my run", "run[1]", "😀"])
def test_any_name_is_literal(here, name):
    train("run1", [7], keep=1)
    train(name, [1, 2], keep=1)
    assert (resumed_step(name), steps_in(name), steps_in("run1")) == (2, [2], [7])


def test_a_long_path_on_the_real_disk(tmp_path):
    path = tmp_path.joinpath(*["x" * 60] * 5)
    train(path, [1, 2], keep=1)
    assert resumed_step(path) == 2


def test_long_and_unc_paths_under_windows_rules(mount):
    disk = mount(SimulatedDisk(windows=True))
    disk.root.entries["UNC"].entries["srv"] = server = Directory()
    server.entries["share"] = Directory()
    for path in ("C:\\" + "r" * 227, r"\\srv\share\run", "//srv/share/other"):
        (_, saved) = train(path, [1, 2], keep=1)
        assert saved.path.startswith(path.replace("/", "\\"))
        assert (resumed_step(path), steps_in(path)) == (2, [2])


@pytest.mark.windows
def test_a_unc_share_that_wine_maps(tmp_path):
    if "WINEPREFIX" not in os.environ:
        pytest.skip("making a share on Windows takes an administrator")
    shares = pathlib.Path("Z:" + os.environ["WINEPREFIX"], "dosdevices", "unc", "surefoot-test")
    (shares / tmp_path.name).mkdir(parents=True, exist_ok=True)
    path = rf"\\surefoot-test\{tmp_path.name}\run{os.urandom(4).hex()}"
    train(path, [1, 2], keep=1)
    assert (resumed_step(path), steps_in(path)) == (2, [2])


@pytest.mark.windows
def test_a_drive_relative_path_is_made_absolute_and_said_once(here, caplog):
    path = f"{here.drive}./model"
    train(path, [1])
    assert resumed_step(path) == resumed_step(here / "model") == 1
    (warning,) = warnings_in(caplog)
    assert str(here / "model") in warning


def test_a_relative_path_is_fixed_at_open(here, monkeypatch):
    (here / "elsewhere").mkdir()
    with surefoot.Run("run") as run:
        monkeypatch.chdir("elsewhere")
        run.save(1, state_at(1))
    assert steps_in(here / "run") == [1]
    assert os.listdir(here / "elsewhere") == []


def test_the_home_folder_is_expanded(here, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(here / "home"))
    train("~/run", [1])
    assert steps_in(here / "home" / "run") == [1]


def test_warns_of_a_temporary_folder_only(here, monkeypatch, caplog):
    monkeypatch.setattr(tempfile, "tempdir", str(here))
    surefoot.Run("run").close()
    assert "temporary folder" in caplog.text


def test_an_ordinary_folder_draws_no_warning(disk):
    assert surefoot.check(disk.folder).warnings == ()


@pytest.mark.parametrize("name", ["OneDrive", "OneDrive - Contoso", "Dropbox", "My Drive"])
def test_warns_of_a_synced_folder(disk, name):
    (warning,) = surefoot.check(f"{disk.folder}/{name}/run").warnings
    assert f"synced folder ('{name}')" in warning


def test_warns_of_too_little_space(disk):
    disk.capacity = 5_000_000
    (warning,) = surefoot.check(disk.folder).warnings
    assert "only 5.0 MB" in warning


def test_a_folder_named_checkpoint_is_left_alone(tmp_path, caplog):
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint" / "x").write_text("mine")
    train(tmp_path, [1, 2, 3], keep=1)
    (warning,) = warnings_in(caplog)
    assert "folder named 'checkpoint'" in warning
    assert (resumed_step(tmp_path), steps_in(tmp_path)) == (3, [3])
    assert (tmp_path / "checkpoint" / "x").read_text() == "mine"


@pytest.mark.parametrize("content", [b"PK\3\4" + bytes(range(256)) * 400, b"epoch 5\n"], ids=len)
def test_a_users_own_file_named_checkpoint_is_left_alone(tmp_path, caplog, content):
    (tmp_path / "checkpoint").write_bytes(content)
    train(tmp_path, [1, 2], keep=1)
    (warning,) = warnings_in(caplog)
    assert "file of another kind" in warning
    assert (steps_in(tmp_path), (tmp_path / "checkpoint").read_bytes()) == ([2], content)


@pytest.mark.parametrize("content", [b"", bytes(90), b"model_che", b'model_checkpoint_path: "c'])
def test_a_torn_state_file_is_replaced(tmp_path, content):
    (tmp_path / "checkpoint").write_bytes(content)
    (saved,) = train(tmp_path, [1])
    assert os.path.basename(saved.path) in (tmp_path / "checkpoint").read_text()


def test_a_checkpoints_prefix_is_no_folder(tmp_path):
    (saved,) = train(tmp_path, [1])
    assert "one checkpoint" in refusal(saved.path)
    assert not os.path.exists(saved.path)
