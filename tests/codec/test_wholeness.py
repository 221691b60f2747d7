"""Whether a file begins with a whole record, as its own library writes it."""

import bz2
import gzip
import io
import lzma
import pickle
import random
import zipfile

import numpy as np
import pytest

from surefoot.codec.whole_records import UNKNOWN, first_record

pytestmark = pytest.mark.portable

# Full stops end its strings and frames, as they end a pickle.
VALUE = [b"." * 70_000, ["." * 50 + "." * n for n in range(400)], {1: 2.5}, np.ones(9), set, 10**30]


def written(write, *args):
    write(file := io.BytesIO(), *args)
    return file.getvalue()


def safetensors():
    return pytest.importorskip("safetensors.numpy").save({"w": np.ones(99)}, {"of": "x"})


RECORDS = {
    **{f"pickle {n}": lambda n=n: pickle.dumps(VALUE, n) for n in range(2, 6)},
    "npy": lambda: written(np.save, np.ones((9, 9), ">f4")),
    "npy of text": lambda: written(np.save, np.array(["one", "three"])),
    "npy of fields": lambda: written(np.save, np.zeros(4, [("a", "M8[s]"), ("b", "u2", (2, 3))])),
    "npy of objects": lambda: written(np.save, np.array([{}, None])),
    "safetensors": safetensors,
}


def judged(content, resume=0):
    return first_record(io.BytesIO(content), resume)


@pytest.mark.parametrize("kind", RECORDS)
def test_a_record_is_whole_from_its_last_byte_on(kind):
    content, resume = RECORDS[kind](), 0
    cuts = random.Random(0).choices(range(16, len(content)), k=60)
    for cut in sorted([*cuts, len(content) - 1]):
        assert judged(content[:cut]).is_useless, cut
        resume = judged(content[:cut], resume).resume
    for more in (b"", content[:30], content):
        assert judged(content + more)[:2] == (True, len(content)) == judged(content, resume)[:2]


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_a_compressed_file_is_judged_by_what_it_holds(compress):
    content = pickle.dumps(random.Random(0).randbytes(9999))
    assert judged(compress(content)).is_whole and judged(compress(b"text")).is_whole
    assert not judged(compress(content[:-1])).is_whole
    assert not judged(compress(content)[:5000]).is_whole


def test_a_zip_needs_its_own_directory():
    inner = written(np.savez, np.ones(9))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("inner.npz", inner)
        unfinished = judged(file.getvalue())
        archive.comment = b"a comment"
    assert not (unfinished.is_whole or unfinished.is_useless)
    assert judged(file.getvalue()).is_whole and judged(inner).is_archive


@pytest.mark.parametrize("level", [0, 3])
def test_joblibs_raw_arrays_are_not_taken_for_opcodes(level):
    dump = pytest.importorskip("joblib").dump
    content = written(lambda file: dump([np.full(999, 0x42, "u1")], file, level))
    assert judged(content).is_whole and judged(content).is_archive


def test_any_other_file_is_whole_unless_it_is_empty():
    assert judged(b"").is_useless
    for content in (b"raw", bytes(99), b"\x80\x04\xff", b"BZh no", b"x^ no", b"\x93NUMPY\1\0\1\0("):
        assert judged(content) == UNKNOWN


def test_no_damage_makes_it_raise():
    rng = random.Random(0)
    samples = [RECORDS[kind]()[:400] for kind in RECORDS if kind != "safetensors"]
    samples += [written(np.savez, np.ones(9)), gzip.compress(samples[0]), lzma.compress(samples[4])]
    samples.append(b'\x21\0\0\0\0\0\0\0{"w": {"data_offsets": [0, 1e9]}}')
    for _ in range(3000):
        content = bytearray(rng.choice(samples))
        for _ in range(3):
            content[rng.randrange(min(len(content), 130))] = rng.choice([rng.randrange(256), 57])
        assert judged(bytes(content)).is_whole in (True, False)
