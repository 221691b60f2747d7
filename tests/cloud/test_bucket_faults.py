"""Saves through a proxy that refuses requests, loses replies and drops connections."""

import base64
import errno

import pytest
from support.bucket_servers import BUCKET
from support.clock import Clock
from support.places import write_file
from support.proxy import Reply
from support.runs import assert_state_at, litter, resumed_step, state_at, steps_in, train
from support.thresholds import set_thresholds

import surefoot

pytestmark = pytest.mark.usefixtures("no_pauses")

LARGE = 2_200_000  # floats, which make two parts
PART = r"PUT .*(partNumber=|comp=block&)"


def let_two_minutes_pass(monkeypatch):
    Clock(monkeypatch, running=True).advance(120)


def entry_points(url):
    return [
        lambda: surefoot.Run(url),
        lambda: surefoot.check(url),
        lambda: surefoot.load(url),
        lambda: surefoot.checkpoints(url),
        lambda: surefoot.watch(url, timeout=0),
        lambda: surefoot.read_records(url),
        lambda: surefoot.RecordWriter(f"{url}/a"),
    ]


def assert_all_refuse(url, number, words):
    for call in entry_points(url):
        with pytest.raises(surefoot.PathError, match=words) as caught:
            call()
        assert url in str(caught.value)
        assert len(str(caught.value)) < 600
        assert caught.value.__cause__.errno == number
    with pytest.raises(OSError) as caught:
        write_file(url, "f", b"x")
    assert caught.value.errno == number


def test_a_missing_bucket_is_no_empty_folder(bucket):
    url = bucket.url.replace(BUCKET, "absent")
    assert_all_refuse(url, errno.ENXIO, "There is no bucket 'absent'.*Create it")


@pytest.mark.parametrize("bucket", ["s3", "az"], indirect=True)
def test_wrong_credentials(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", base64.b64encode(b"wrong").decode())
    variable = {"s3": "AWS_ACCESS_KEY_ID", "az": "AZURE_STORAGE_ACCOUNT_KEY"}[bucket.scheme]
    assert_all_refuse(bucket.url, errno.EACCES, f"answered 403.*{variable}")


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_an_endpoint_that_takes_no_calls(scheme):
    words = r"Could not connect to 127\.0\.0\.1:\d+.*Check the network"
    assert_all_refuse(f"{scheme}://{BUCKET}/run", errno.ECONNREFUSED, words)


def test_the_wrong_region(s3):
    s3.proxy.refuse("", 301, "PermanentRedirect")
    assert_all_refuse(s3.url, errno.ENXIO, "Set AWS_REGION")


@pytest.mark.parametrize("status", [403, 404, 503])
def test_a_refused_listing_never_starts_from_scratch(bucket, status):
    train(bucket.url, [1])
    with surefoot.Run(bucket.url) as run:
        bucket.proxy.refuse("GET .*prefix=", status, "Injected")
        with pytest.raises(surefoot.PathError):
            run.resume(state_at(0))


def test_an_outage_is_not_damage(s3):
    train(s3.url, [1, 2])
    s3.proxy.refuse(r"GET .*-2\.data")
    with pytest.raises(surefoot.PathError, match="503 SlowDown"):
        resumed_step(s3.url)
    s3.proxy.faults.clear()
    assert resumed_step(s3.url) == 2


def test_two_503s_are_ridden_out_and_endless_ones_raise_at_the_limit(bucket):
    with surefoot.Run(bucket.url, max_failures=2) as run:
        passing = bucket.proxy.refuse(r"PUT .*\.data", times=2)
        run.save(1, state_at(1)).result()
        assert passing.hits == 2
        bucket.proxy.refuse("PUT")
        for step in (2, 3):
            assert "503 SlowDown" in str(run.save(step, state_at(step)).exception())
        with pytest.raises(surefoot.SaveError, match=r"last 2 saves failed.*busy or down"):
            run.save(4, state_at(4))
        assert steps_in(bucket.url) == [1]
        bucket.proxy.faults.clear()
        run.save(4, state_at(4))
    assert steps_in(bucket.url) == [1, 4]
    assert litter(bucket.url) == []


def test_a_lost_reply_to_the_index_costs_nothing(bucket):
    lost = bucket.proxy.lose_reply(r"PUT .*\.index")
    (saved,) = train(bucket.url, [1])
    assert lost.hits
    assert "/ckpt.0001." in saved.path  # the first try
    assert resumed_step(bucket.url) == 1


@pytest.mark.parametrize("arrives", ["at once", "after the save has failed"])
def test_the_data_stays_while_the_index_is_in_doubt(bucket, arrives, monkeypatch):
    held = []
    train(bucket.url, [1])
    with pytest.raises(surefoot.SaveError), surefoot.Run(bucket.url, keep=1) as run:
        run.resume(state_at(0))
        if arrives == "at once":
            bucket.proxy.lose_reply(r"PUT .*\.index")
            bucket.proxy.refuse(r"HEAD .*-2\.index")
        else:
            bucket.proxy.on(r"PUT .*\.index", held.append)
        run.save(2, state_at(2))
    bucket.proxy.faults.clear()
    assert all(bucket.proxy.forward(request).status < 300 for request in held)
    assert steps_in(bucket.url) == [1, 2, 2, 2]
    assert resumed_step(bucket.url) == 2
    let_two_minutes_pass(monkeypatch)
    train(bucket.url, [3], keep=1)
    assert steps_in(bucket.url) == [3]
    assert litter(bucket.url) == []


def test_data_whose_index_never_comes_is_swept_once_the_doubt_is_over(s3, monkeypatch):
    with surefoot.Run(s3.url) as run:
        s3.proxy.refuse(r"PUT .*ckpt\.0001\..*\.index")
        run.save(1, state_at(1)).result()
        assert any(".data-" in name for name in litter(s3.url))
        let_two_minutes_pass(monkeypatch)
        run.save(2, state_at(2))
    assert litter(s3.url) == []


def test_a_connection_dropped_in_mid_upload(bucket):
    with surefoot.Run(bucket.url, keep=1) as run:
        once = bucket.proxy.cut_upload(PART, times=1)
        run.save(1, state_at(1, LARGE)).result()
        assert once.hits == 1
        bucket.proxy.cut_upload(PART)
        run.save(2, state_at(2, LARGE))
        with pytest.raises(surefoot.SaveError, match=r"connection to .* was lost"):
            run.wait()
        assert_state_at(surefoot.load(bucket.url), 1, LARGE)
        run.save(3, state_at(3))
    assert litter(bucket.url) == []


def test_a_service_that_acknowledges_and_discards_fails_the_save(s3):
    with pytest.raises(surefoot.SaveError, match="does not list"), surefoot.Run(s3.url) as run:
        s3.proxy.on(
            r"PUT .*\.data", lambda _: Reply(200, {"etag": "0", "content-length": "0"}, b"")
        )
        run.save(1, state_at(1))
    assert steps_in(s3.url) == []


@pytest.mark.parametrize("fault", ["refuse", "lose_reply"])
def test_an_outage_from_any_request_on_loses_nothing_acknowledged(s3, fault, monkeypatch):
    set_thresholds(monkeypatch, bucket_retries=0)
    outcomes = set()
    for healthy in range(1, 100):
        url = f"{s3.url}/{healthy}"
        run = surefoot.Run(url, keep=1)
        run.save(1, state_at(1)).result()
        s3.proxy.on("", s3.proxy.forward, times=healthy)
        outage = getattr(s3.proxy, fault)("")
        acknowledged = run.save(2, state_at(2)).exception() is None
        s3.proxy.faults.clear()
        state = surefoot.load(url)
        assert_state_at(state, 2 if acknowledged else state["seen"])
        outcomes.add(acknowledged)
        run.save(3, state_at(3))
        run.close()
        assert_state_at(surefoot.load(url), 3)
        if not outage.hits:
            break
    assert outcomes == {True, False}
    assert not outage.hits
