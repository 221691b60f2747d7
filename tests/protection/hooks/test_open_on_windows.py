"""Files that another program has open, and names that Windows forbids."""

import contextlib
import os
import sys

import pytest
from support.protected import names_in, run, wait_until_tidy
from support.toy_library import hooked

pytestmark = [pytest.mark.windows, pytest.mark.usefixtures("no_pauses")]


@contextlib.contextmanager
def spreadsheet(path, *, shares_reading=True):
    import _winapi as api

    share = int(shares_reading)
    handle = api.CreateFile(str(path), api.GENERIC_READ, share, 0, api.OPEN_EXISTING, 0, 0)
    try:
        yield
    finally:
        api.CloseHandle(handle)


def add(log, line):
    with open(log, "a", encoding="utf-16") as file:
        file.write(line + "\n" if file.tell() else f"header\n{line}\n")


@pytest.mark.parametrize("shares_reading", [True, False])
def test_lines_wait_and_are_appended_in_order(tmp_path, said, shares_reading):
    log = tmp_path / "results.csv"
    add(log, "1")
    with spreadsheet(log, shares_reading=shares_reading):
        add(log, "2")
        add(log, "3")
        if shares_reading:
            assert log.read_text("utf-16") == "header\n1\n2\n3\n"
    add(log, "4")
    assert log.read_text("utf-16") == "header\n1\n2\n3\n4\n"
    assert names_in(tmp_path) == ["results.csv"] and "New lines wait" in said()


def test_a_log_that_stays_open_moves_over_by_itself(tmp_path):
    (log := tmp_path / "results.csv").write_bytes(b"1")
    with spreadsheet(log):
        file = open(log, "ab")  # noqa: SIM115
        file.write(b"2")
        file.flush()
        file.write(b"3")
    wait_until_tidy(tmp_path)
    assert (file.name, file.mode, log.read_bytes()) == (str(log), "ab", b"12")
    file.close()
    assert log.read_bytes() == b"123"


def test_lines_outlast_the_process(tmp_path):
    (log := tmp_path / "results.csv").write_text("1")
    with spreadsheet(log):
        code = "log = open('results.csv', 'a'); log.write('2')"
        result = run("-c", code, command=[sys.executable], cwd=tmp_path)
    assert result.returncode == 0 and "lacks its last lines" in result.stderr
    with open(log, "a") as file:
        file.write("3")
    assert (log.read_text(), names_in(tmp_path)) == ("123", ["results.csv"])


def test_a_held_checkpoint_waits_and_is_read_back(tmp_path):
    (path := tmp_path / "last.pt").write_bytes(b"1")
    with spreadsheet(path):
        for content in (b"2", b"3"):
            path.write_bytes(content)
            assert path.read_bytes() == content
    wait_until_tidy(tmp_path)
    assert path.read_bytes() == b"3"


def test_a_checkpoint_that_was_held_to_the_end_is_put_in_place_by_the_next_reader(tmp_path):
    (path := tmp_path / "last.pkl").write_text("old")
    with spreadsheet(path):
        code = "open('last.pkl', 'wb').write(b'new')"
        result = run("-c", code, command=[sys.executable], cwd=tmp_path)
    assert result.returncode == 120 and "still the OLD version" in result.stderr
    assert (path.read_bytes(), names_in(tmp_path)) == (b"new", ["last.pkl"])


def test_a_mere_reader_does_not_hold_a_save_back(tmp_path, said):
    (path := tmp_path / "last.pt").write_bytes(b"old")
    with open(path, "rb") as reader:
        path.write_bytes(b"new")
        assert (reader.read(), names_in(tmp_path), said()) == (b"new", ["last.pt"], "")


def test_a_forbidden_name_is_saved_under_a_legal_one(tmp_path, said):
    (tmp_path / "best?.pkl").write_bytes(b"model")
    assert (tmp_path / "best?.pkl").read_bytes() == b"model"
    assert os.listdir(tmp_path) == ["best%3F.pkl"] and "best%3F.pkl" in said()


def test_a_stage_does_not_take_a_saver_past_the_longest_path(tmp_path):
    """Wine has no such limit, so this saver keeps to it."""

    def save(path):
        assert len(path) < 260 or path.startswith("\\\\?\\")
        with open(path, "wb") as file:
            file.write(b"new")

    hooked(save)(str(path := tmp_path / ("m" * (250 - len(str(tmp_path))) + ".pt")))
    assert path.read_bytes() == b"new"
