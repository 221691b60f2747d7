"""MinIO, Azurite and moto on loopback, and the environment that leads a client to each.

Every environment has an endpoint and dummy credentials. A client without them would look for
credentials at its cloud's metadata address, so no test may build one.
"""

import base64
import contextlib
import email.utils
import functools
import hmac
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.parse
from pathlib import Path

import pytest

from support.proxy import GcsAdapter

BUCKET = "ckpt"
USER, SECRET = "testkey", "testsecret123"
AZURE_KEY = base64.b64encode(SECRET.encode()).decode()


def environment(scheme, port):
    url = f"http://127.0.0.1:{port}"
    google = {"gcs_base_url": url, "disable_oauth": True}
    google |= dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
    return {
        "s3": {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": USER, "AWS_SECRET_ACCESS_KEY": SECRET},
        "gs": {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(google)},
        "az": {
            "AZURE_STORAGE_ENDPOINT": f"{url}/{USER}",
            "AZURE_STORAGE_ACCOUNT_NAME": USER,
            "AZURE_STORAGE_ACCOUNT_KEY": AZURE_KEY,
        },
    }[scheme]


def aws_client(service, port):
    """For what obstore cannot do: make a bucket, a key of any name, or narrower credentials."""
    import botocore.config
    import botocore.session

    return botocore.session.Session().create_client(
        service,
        region_name="us-east-1",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id=USER,
        aws_secret_access_key=SECRET,
        config=botocore.config.Config(proxies={}),
    )


def signed_for_azure(method, target, headers):
    """The headers for a request that has no body."""
    path, _, query = target.partition("?")
    kept = {name: headers[name] for name in sorted(headers) if name.startswith("x-ms-")}
    lines = [method, *[""] * 5, headers.get("date", ""), *[""] * 5, *map(":".join, kept.items())]
    lines += [f"/{USER}{path}", *map(":".join, sorted(urllib.parse.parse_qsl(query)))]
    signature = hmac.digest(SECRET.encode(), "\n".join(lines).encode(), "sha256")
    return headers | {"authorization": f"SharedKey {USER}:{base64.b64encode(signature).decode()}"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@functools.cache
def _tools():
    if not shutil.which("micromamba") and os.environ.get("CI") != "true":
        pytest.skip("micromamba, which fetches MinIO, is not on PATH")
    script = Path(__file__).parents[2] / "scripts" / "install-bucket-servers"
    return Path(subprocess.check_output([script], text=True).strip())


def _status(port, method, target, headers=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
        link.request(method, target, headers=headers or {})
        return link.getresponse().status


@contextlib.contextmanager
def _serving(command, port, folder, ready="/", **variables):
    log = folder / "log"
    with log.open("wb") as out:
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | variables, stdout=out, stderr=out
        )
    try:
        while True:
            assert process.poll() is None, log.read_text()
            with contextlib.suppress(OSError):
                if _status(port, "GET", ready) < 500:
                    break
            time.sleep(0.05)
        yield
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(folder)


@contextlib.contextmanager
def minio(folder):
    port = free_port()
    command = [_tools() / "minio/bin/minio", "server", "data", "--certs-dir", "certs", "--quiet"]
    with _serving(
        [*command, "--address", f"127.0.0.1:{port}"],
        port,
        folder,
        "/minio/health/cluster",
        MINIO_ROOT_USER=USER,
        MINIO_ROOT_PASSWORD=SECRET,
        MINIO_UPDATE="off",
        MINIO_BROWSER="off",
        MINIO_CALLHOME_ENABLE="off",
    ):
        aws_client("s3", port).create_bucket(Bucket=BUCKET)
        yield port


@contextlib.contextmanager
def azurite(folder):
    port, home = free_port(), _tools() / "azurite"
    command = [shutil.which("node", path=home / "bin") or "node"]
    command += [home / "node_modules/azurite/dist/src/blob/main.js"]
    command += ["--blobHost", "127.0.0.1", "--blobPort", str(port), "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    with _serving(command, port, folder, AZURITE_ACCOUNTS=f"{USER}:{AZURE_KEY}"):
        target = f"/{USER}/{BUCKET}?restype=container"
        headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
        assert _status(port, "PUT", target, signed_for_azure("PUT", target, headers)) == 201
        yield port


@contextlib.contextmanager
def gcs_on_moto(folder):
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with _serving(command, port, folder, "/moto-api/", MOTO_SERVICE="s3"):
        aws_client("s3", port).create_bucket(Bucket=BUCKET)
        with contextlib.closing(GcsAdapter(port)) as adapter:
            yield adapter.port


SERVERS = {"s3": minio, "az": azurite, "gs": gcs_on_moto}
