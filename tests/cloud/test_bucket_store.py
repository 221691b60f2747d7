import errno
import pickle
import threading

import pytest
from support.bucket_servers import BUCKET, SECRET, aws_client, signed_for_azure
from support.clock import set_waits
from support.proxy import Reply
from support.store_conformance import StoreConformance, content

from surefoot.runtime import threads
from surefoot.storage import open_store, read_bytes, write_bytes
from surefoot.storage.bucket import upload

PART = r"PUT .*(partNumber=|comp=block&)"
COMPLETION = r"POST .*uploadId=|PUT .*comp=blocklist"
LARGE = bytes(range(256)) * (9 << 12)  # two parts


@pytest.fixture
def store(bucket):
    return open_store(bucket.url)


class TestBucket(StoreConformance):
    pass


@pytest.mark.parametrize("bucket", ["s3", "gs"], indirect=True)
def test_a_listing_goes_on_past_its_first_page(bucket, store):
    names = {f"f{number}" for number in range(1010)}
    threads.for_each(lambda name: write_bytes(store, name, b""), names, 4)
    assert set(store.list()) == names
    assert len(bucket.proxy.seen("GET .*continuation-token")) == 1


@pytest.mark.parametrize("bucket", ["az"], indirect=True)
def test_a_listing_of_azure_follows_its_marker(bucket, store):
    """Its pages hold 5,000 names, so the proxy asks for shorter ones, and signs for that."""

    def in_pages_of_three(request):
        target = request.target + "&maxresults=3"
        headers = signed_for_azure("GET", target, request.headers)
        return bucket.proxy.forward(request._replace(target=target, headers=headers))

    for name in "abcdefgh":
        write_bytes(store, name, b"")
    pages = bucket.proxy.on("GET .*comp=list", in_pages_of_three)
    assert (sorted(store.list()), pages.hits) == (list("abcdefgh"), 3)


def test_a_folder_whose_name_begins_anothers_is_separate(store):
    write_bytes(store, "run10/f", b"x")
    write_bytes(store, "run1.index", b"x")
    assert store.list("run1") == {}


def test_the_root_of_a_bucket_is_a_folder(s3):
    write_bytes(open_store(s3.url), "f", b"x")
    root = open_store(f"s3://{BUCKET}/")
    assert root.list()[s3.key.split("/")[0]].is_folder
    assert content(root, f"{s3.key}/f") == b"x"
    assert (root.parent()[0].locate(), root.parent()[1]) == (f"s3://{BUCKET}", "")


def test_markers_of_folders_are_not_files(s3):
    aws = aws_client("s3", s3.port)
    for key in ("", "empty/", "sub/", "sub/f"):
        aws.put_object(Bucket=BUCKET, Key=f"{s3.key}/{key}", Body=b"")
    store = open_store(s3.url)
    assert {name: e.is_folder for name, e in store.list().items()} == {"empty": True, "sub": True}
    assert store.list("empty") == {}
    assert list(store.list("sub")) == ["f"]


def test_a_large_file_goes_up_in_parts_and_comes_down_in_ranges(bucket, store):
    write_bytes(store, "f", LARGE)
    assert len(bucket.proxy.seen(PART)) == 2
    assert read_bytes(store, "f", 3, len(LARGE)) == LARGE[3:]
    assert len(bucket.proxy.seen("GET")) == 2


@pytest.mark.parametrize("size", [0, 1, 84 * 10**9, 10**12 + 1, 5 << 40])
def test_parts_stay_within_every_clouds_limits(size):
    part = upload.part_size(size)
    assert 5 << 20 <= part <= 4000 << 20
    assert part * 10_000 >= size


def test_an_abandoned_upload_leaves_no_parts(s3):
    with pytest.raises(KeyError), open_store(s3.url).create("f", 99 << 20) as sink:
        sink.write(LARGE)
        raise KeyError
    assert s3.proxy.seen(r"POST .*\?uploads")
    pending = aws_client("s3", s3.port).list_multipart_uploads(Bucket=BUCKET, Prefix=f"{s3.key}/f")
    assert "Uploads" not in pending


def test_writing_on_after_an_error_publishes_nothing(s3):
    store = open_store(s3.url)
    with pytest.raises(OSError, match="earlier write"), store.create("f", 99 << 20) as sink:
        s3.proxy.refuse("POST .*uploads", 403, "AccessDenied", times=1)
        with pytest.raises(PermissionError):
            sink.write(LARGE)
    assert store.list() == {}


@pytest.mark.parametrize("data", [b"small", LARGE], ids=["put", "parts"])
def test_a_lost_reply_is_settled_by_reading_back(bucket, store, data):
    lost = bucket.proxy.lose_reply(COMPLETION if data is LARGE else "PUT")
    write_bytes(store, "f", data)
    assert lost.hits
    assert content(store, "f") == data


def test_an_older_file_of_the_same_size_does_not_pass_for_the_new_one(bucket, store):
    write_bytes(store, "f", b"old")
    bucket.proxy.refuse("PUT")
    with pytest.raises(OSError, match="503") as caught, store.replace("f") as sink:
        sink.write(b"new")
    assert caught.value.errno == errno.EAGAIN
    assert content(store, "f") == b"old"


def test_a_download_that_is_cut_is_never_taken_for_the_end_of_the_file(s3):
    store = open_store(s3.url)
    write_bytes(store, "f", LARGE[:100_000])

    def half(request):
        reply = s3.proxy.forward(request)
        return Reply(reply.status, reply.headers, reply.body[: len(reply.body) // 2])

    s3.proxy.on("GET", half, times=1)
    assert content(store, "f") == LARGE[:100_000]
    s3.proxy.on("GET", half)
    with pytest.raises(OSError) as caught:
        content(store, "f")
    assert caught.value.errno == errno.ECONNRESET


def test_a_server_that_never_answers_times_out(s3, monkeypatch):
    set_waits(monkeypatch, BUCKET_REQUEST=0.05)
    given_up = threading.Event()
    s3.proxy.on("HEAD", lambda _: given_up.wait() and None)
    with pytest.raises(TimeoutError, match="did not answer"):
        open_store(s3.url).stat("f")
    given_up.set()


def test_a_refusal_to_say_that_a_file_is_absent(s3):
    store = open_store(s3.url)
    write_bytes(store, "there", b"x")
    s3.proxy.refuse("HEAD", 403, "AccessDenied")
    with pytest.raises(FileNotFoundError):
        store.stat("absent")
    with pytest.raises(PermissionError):
        store.stat("there")


def test_a_pickled_store_holds_no_credentials(s3):
    store = open_store(s3.url)
    write_bytes(store, "f", b"x")
    data = pickle.dumps(store)
    assert SECRET.encode() not in data
    assert content(pickle.loads(data), "f") == b"x"


def test_a_list_of_urls_shares_one_client():
    stores = [open_store(f"s3://b/{name}") for name in "ab"]
    assert stores[0]._client is stores[1]._client
