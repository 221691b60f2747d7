import json

import pytest
from support.buckets import copy_tree

import surefoot

RECORDS = [b"%03d" % number * 50 for number in range(100)]


def write(path, records, **options):
    with surefoot.RecordWriter(path, **options) as writer:
        for record in records:
            writer.write(record)
    return writer.paths


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_shards_read_back_by_folder_pattern_and_list(bucket, compression):
    paths = write(f"{bucket.url}/train/a", RECORDS, compression=compression, shard_records=40)
    assert paths == [f"{bucket.url}/train/a-0000{number}" for number in range(3)]
    for path in (f"{bucket.url}/train", f"{bucket.url}/**/a-?????", paths):
        assert list(surefoot.read_records(path)) == RECORDS
    with pytest.raises(surefoot.NotFoundError):
        surefoot.read_records(f"{bucket.url}/absent")


def test_a_file_of_several_parts_resumes_in_the_middle(s3):
    records = [bytes([number]) * (1 << 20) for number in range(20)]
    (path,) = write(f"{s3.url}/a", records)
    assert len(s3.proxy.seen("PUT .*partNumber")) == 2
    first, second = surefoot.read_records(path), surefoot.read_records(path)
    taken = [next(first) for _ in range(7)]
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert taken + list(second) == records


def test_a_write_that_fails_leaves_the_old_file(s3):
    (path,) = write(f"{s3.url}/a", RECORDS)
    with pytest.raises(KeyError), surefoot.RecordWriter(path) as writer:
        writer.write(bytes(17 << 20))
        raise KeyError
    s3.proxy.refuse("PUT")
    with pytest.raises(surefoot.SaveError, match=r"503.*busy or down"):
        write(path, [b"new"])
    assert list(surefoot.read_records(path)) == RECORDS


def test_tensorflows_files_read_from_a_bucket(s3, corpus):
    copy_tree(corpus / "records", s3.url)
    files = [file for file in (corpus / "records").rglob("*") if file.is_file()]
    assert files
    for file in files:
        url = f"{s3.url}/{file.relative_to(corpus / 'records')}"
        assert list(surefoot.read_records(url)) == list(surefoot.read_records(file))
