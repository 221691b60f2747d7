import contextlib
import json

import pytest

from surefoot.codec import state_file
from surefoot.codec.wire import MalformedError

pytestmark = pytest.mark.portable

BOMS = "", "\ufeff"
CLEAN = 'model_checkpoint_path: "é-2"\nall_model_checkpoint_paths: "é-1"\n'


@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.encode(e) for e in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.strip().encode(),
        CLEAN.replace('"', "'").encode(),
        CLEAN.replace("é", r"\303\251").encode(),
        CLEAN.replace("é", r"\xc3\xa9").encode(),
        CLEAN.replace("é", r"\u00e9").encode(),
        f'# it\'s "mine"\n{CLEAN}\n\nnote: "unknown field"\n'.encode(),
        f'model_checkpoint_path: "the last wins"\n{CLEAN}'.encode(),
    ],
)
def test_reads_as_the_clean_file(data):
    assert state_file.parse(data) == state_file.StateFile("é-2", ("é-1",))


@pytest.mark.parametrize("ending", ["", "\n", "\r\n\x1a", "\n" + "\0" * 400], ids=len)
@pytest.mark.parametrize("name", ["ckpt-1", "ÅÄÖ-408", "RÉSUMÉ/€-1", "model_v2/実験-125", "🙂-9"])
def test_every_promised_encoding_reads_whatever_the_name(name, ending):
    """Left to judge these names as prose, the library takes some for another encoding."""
    text = f'model_checkpoint_path: "{name}"{ending}'
    files = [(bom + text).encode(e) for e in ("utf-8", "utf-16-le", "utf-16-be") for bom in BOMS]
    with contextlib.suppress(UnicodeEncodeError):
        files.append(text.encode("cp1252"))
    assert {state_file.parse(data).latest for data in files} == {name}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r"C:\\Users\\me\\ckpt-1", r"C:\Users\me\ckpt-1"),
        (r"C:\Users\me\ckpt-1", r"C:\Users\me\ckpt-1"),
        (r"D:\data\new", r"D:\data\new"),
        (r"D:\101\102", r"D:\101\102"),
        (r"runs\test\new-1", r"runs\test\new-1"),
        (r"runs\2024\ckpt-1", r"runs\2024\ckpt-1"),
        (r"\\server\share\ckpt-1", r"\\server\share\ckpt-1"),
        (r"F:\\\346\250\241/a#b", "F:\\模/a#b"),
        (r"it\'s \"x\"", 'it\'s "x"'),
    ],
)
def test_backslashes(written, meant):
    assert state_file.parse(f'model_checkpoint_path: "{written}"'.encode()).latest == meant
    assert state_file.parse(state_file.render([meant])).latest == meant


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf\r\n", "empty"),
        (bytes(80), "zero bytes"),
        ('model_checkpoint_path: "丄-1"'.encode("gbk"), "not UTF-8, UTF-16 or Windows-1252"),
        (b"# nothing", "names no checkpoint"),
        (b'model_checkpoint_path: "cut', "does not parse"),
        (b"a {" * 5000, "does not parse"),
    ],
)
def test_the_cause_is_named(data, words):
    with pytest.raises(MalformedError, match=words):
        state_file.parse(data)


def test_the_corpus(corpus):
    expected = json.loads((corpus / "expected.json").read_text("utf-8"))["state"]
    assert expected
    for case in expected:
        assert state_file.parse((corpus / case["path"]).read_bytes()) == (
            case["model_checkpoint_path"],
            tuple(case["all_model_checkpoint_paths"]),
        )
