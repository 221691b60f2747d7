"""URLs, the environment, and the extra."""

import errno
import json
import os
import sys
from urllib.parse import urlsplit

import pytest
from support.bucket_servers import AZURE_KEY, SECRET, USER
from support.proxy import Reply
from support.runs import python, steps_in, train

import surefoot
from surefoot.storage import open_store
from surefoot.storage.bucket import errors, settings


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("s3://b", "s3://b"),
        ("S3://b/Run/", "s3://b/Run"),
        ("gs://b//runs/./a//", "gs://b/runs/a"),
        ("az://b/a%20b?c#d", "az://b/a%20b?c#d"),
    ],
)
def test_a_url_is_literal_but_for_spare_slashes(typed, meant):
    assert open_store(typed).locate() == meant


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3://", "not a bucket's name"),
        ("gs:///run", "not a bucket's name"),
        ("gs://$BUCKET/run", "not a bucket's name"),
        ("s3://localhost:9000/b/run", "not a bucket's name"),
        ("s3://b/run\n", "strip it"),
        ("s3://b/\ud800", "character"),
        ("s3://b/runs\\a", "os.path.join"),
        ("s3://b/a/../c", "no '..'"),
        ("gcs://b/run", "Write gs://"),
        ("abfss://c@account.example/run", "Write az://"),
        ("s3://key:hunter2@b/run", "credential"),
        ("az://c/run?sv=1&sig=hunter2", "credential"),
    ],
)
def test_a_url_that_cannot_be_meant(url, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(surefoot.PathError, match=words) as caught:
        surefoot.Run(url)
    assert "hunter2" not in str(caught.value)
    assert str(caught.value).isprintable()
    assert os.listdir() == []


def test_without_the_extra_a_url_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(surefoot.PathError, match=r"'gs://b/run'.*'cloud'.*pip install obstore"):
        surefoot.Run("gs://b/run")


def test_local_use_never_imports_obstore(tmp_path):
    code = """
        import sys
        from surefoot import *
        from support.runs import train
        train(sys.argv[1], [1])
        load(sys.argv[1])
        assert "obstore" not in sys.modules
    """
    done = python(code, tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def aws_files(tmp_path, monkeypatch):
    def write(config, credentials=""):
        for name, text in [("CONFIG", config), ("SHARED_CREDENTIALS", credentials)]:
            (tmp_path / name).write_text(text)
            monkeypatch.setenv(f"AWS_{name}_FILE", str(tmp_path / name))

    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return write


def test_an_aws_profile(s3, aws_files, monkeypatch):
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    aws_files(
        f"[default]\nregion = other\n[profile lab]\nregion = eu-west-1\nendpoint_url = {endpoint}",
        f"[lab]\naws_access_key_id = {USER}\naws_secret_access_key = {SECRET}\n",
    )
    # First, since a client that lacked these would look elsewhere.
    assert settings.for_scheme("s3") == {
        "disable_bulk_delete": True,
        "region": "eu-west-1",
        "endpoint": endpoint,
        "access_key_id": USER,
        "secret_access_key": SECRET,
    }
    surefoot.check(s3.url)
    assert "/eu-west-1/" in s3.proxy.requests[-1].headers["authorization"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "wins")
    assert "access_key_id" not in settings.for_scheme("s3")


def test_an_aws_profile_that_renews_its_credentials(s3, aws_files, tmp_path):
    answer = tmp_path / "answer"
    answer.write_text(json.dumps({"Version": 1, "AccessKeyId": USER, "SecretAccessKey": SECRET}))
    aws_files(f"[profile lab]\ncredential_process = cat {answer}\n")
    assert settings.for_scheme("s3")["credential_provider"]()["access_key_id"] == USER
    assert surefoot.check(s3.url).path == s3.url


@pytest.mark.parametrize(("text", "words"), [("", "no such profile"), ("hunter2", "not parse$")])
def test_an_aws_profile_that_cannot_be_used(aws_files, text, words):
    aws_files("", text)
    with pytest.raises(ValueError, match=words):
        settings.for_scheme("s3")


@pytest.mark.parametrize("bucket", ["az"], indirect=True)
def test_an_azure_connection_string(bucket, monkeypatch):
    endpoint = os.environ["AZURE_STORAGE_ENDPOINT"]
    for name in ("ENDPOINT", "ACCOUNT_NAME", "ACCOUNT_KEY"):
        monkeypatch.delenv(f"AZURE_STORAGE_{name}")
    with pytest.raises(ValueError, match="no storage account"):
        settings.for_scheme("az")
    text = f"AccountName={USER};AccountKey={AZURE_KEY};BlobEndpoint={endpoint};"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    expected = {"account_name": USER, "account_key": AZURE_KEY, "endpoint": endpoint}
    assert settings.for_scheme("az") == expected
    assert surefoot.check(bucket.url).path == bucket.url


@pytest.mark.parametrize("bucket", ["az"], indirect=True)
def test_a_token_stays_out_of_errors(bucket, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", "sv=2021-08-06&sig=hunter2")
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    for act in (bucket.proxy.forward, lambda _: None):
        bucket.proxy.faults.clear()
        bucket.proxy.on("sig=hunter2", act)
        with pytest.raises(surefoot.PathError) as caught:
            surefoot.check(bucket.url)
        assert bucket.proxy.faults[0].hits
        assert "hunter2" not in f"{caught.value} {caught.value.__cause__}"
        assert caught.value.__cause__.__suppress_context__


@pytest.mark.parametrize(
    "text",
    [
        "Generic S3 error: Error performing PUT http://host/latest/api/token in 2s - HTTP error",
        "Generic GCS error: Error performing token request: Error performing GET http://host/token "
        "in 2s - Server returned non-2xx status code: 404 Not Found: ",
    ],
)
def test_finding_no_credentials_is_not_taken_for_an_absent_file(text):
    """By the text alone, since a real client would ask the machine's metadata address."""
    error = errors.translate(Exception(text), "gs", "b", of_file=True)
    assert error.errno == errno.EACCES
    assert "GOOGLE_APPLICATION_CREDENTIALS" in error.remedy


def test_a_provider_without_the_call_for_several_deletions_is_pruned(s3):
    s3.proxy.refuse(r"\?delete", 501, "NotImplemented")
    train(s3.url, [1, 2], keep=1)
    assert steps_in(s3.url) == [2] and not s3.proxy.seen(r"\?delete")


def test_a_profile_from_aws_login_is_left_to_boto3(aws_files, monkeypatch):
    """Signing in takes Amazon's own service, so boto3 is not really asked."""
    monkeypatch.setattr(settings, "_renewing_credentials", lambda name: f"boto3's {name}")
    aws_files("[profile lab]\nlogin_session = arn:aws:iam::1:user/me\n")
    assert settings.for_scheme("s3")["credential_provider"] == "boto3's lab"


@pytest.mark.parametrize("bucket", ["gs"], indirect=True)
def test_an_external_account_of_googles(bucket, tmp_path, monkeypatch):
    answer = json.dumps({"access_token": "exchanged", "expires_in": 3600}).encode()
    bucket.proxy.on("/exchange", lambda _: Reply(200, {"content-length": str(len(answer))}, answer))
    (tmp_path / "token").write_text("own")
    here = f"http://127.0.0.1:{bucket.proxy.port}"
    account = {
        "type": "external_account",
        "audience": "test",  # With a project's number in it, Google's library would look that up.
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{here}/exchange",
        "credential_source": {"file": str(tmp_path / "token")},
    }
    (tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.delenv("GOOGLE_SERVICE_ACCOUNT_KEY")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
    monkeypatch.setenv("GOOGLE_BASE_URL", here)
    monkeypatch.setenv("HTTPS_PROXY", here)  # Nothing meant for Google could then leave the host.
    # First, since a client that lacked them would look elsewhere.
    assert settings.for_scheme("gs")["credential_provider"]()["token"] == "exchanged"
    store = open_store(bucket.url)
    assert store.list() == {}
    assert bucket.proxy.requests[-1].headers["authorization"] == "Bearer exchanged"


def test_a_login_in_a_folder_that_gcloud_was_given(tmp_path, monkeypatch):
    from obstore.store import GCSStore

    login = {
        "type": "authorized_user",
        "client_id": "a",
        "client_secret": "b",
        "refresh_token": "c",
    }
    (file := tmp_path / "application_default_credentials.json").write_text(json.dumps(login))
    for name in [name for name in os.environ if name.startswith("GOOGLE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    store = GCSStore("unused", **settings.for_scheme("gs"))  # This sends nothing.
    assert str(file) in store.config.values()


@pytest.mark.parametrize("is_excepted", [False, True])
def test_the_proxy_variables_are_heeded(s3, monkeypatch, is_excepted):
    def relay(request):
        target = urlsplit(request.target)._replace(scheme="", netloc="").geturl()
        return s3.proxy.forward(request._replace(target=target))

    relayed = s3.proxy.on("http://", relay)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{s3.port}")
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{s3.proxy.port}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1" if is_excepted else "")
    surefoot.check(s3.url)
    assert bool(relayed.hits) != is_excepted
