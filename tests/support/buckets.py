"""Fixtures for buckets. A folder's conftest.py imports `no_real_cloud` with any of the others."""

import contextlib
import functools
import os
import socket
import uuid
from typing import NamedTuple

import pytest

from support.bucket_servers import BUCKET, SERVERS, environment
from support.clock import set_waits
from support.proxy import Proxy
from surefoot.storage import open_store, read_bytes, write_bytes
from surefoot.storage.bucket import client


class Bucket(NamedTuple):
    scheme: str
    key: str  # a folder that no other test uses
    port: int  # the server's own
    proxy: Proxy  # through which Surefoot reaches it

    @property
    def url(self):
        return f"{self.scheme}://{BUCKET}/{self.key}"


@pytest.fixture(autouse=True)
def no_real_cloud(monkeypatch):
    """Gives every client dummy credentials, and a port of the test's own that takes no calls."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        variables = dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
        for name in ("AWS_METADATA_ENDPOINT", "AZURE_MSI_ENDPOINT"):
            variables[name] = f"http://127.0.0.1:{port}"
        variables["AWS_EC2_METADATA_DISABLED"] = "true"
        for scheme in SERVERS:
            variables |= environment(scheme, port)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(client, "RETRIES", 2)
        set_waits(monkeypatch, BUCKET_FIRST_PAUSE=0.002, BUCKET_REWRITE=0)
        yield


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """From a scheme to its server's port. A server starts when it is first asked for."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda scheme: stack.enter_context(SERVERS[scheme](tmp_path_factory.mktemp(scheme)))
        )


def _reach(scheme, servers, monkeypatch):
    port = servers(scheme)
    with contextlib.closing(Proxy(port)) as proxy:
        for name, value in environment(scheme, proxy.port).items():
            monkeypatch.setenv(name, value)
        yield Bucket(scheme, f"{uuid.uuid4().hex[:8]}/run", port, proxy)


@pytest.fixture(params=list(SERVERS))
def bucket(request, servers, no_real_cloud, monkeypatch):
    yield from _reach(request.param, servers, monkeypatch)


@pytest.fixture
def s3(servers, no_real_cloud, monkeypatch):
    """For what does not differ between the clouds, or needs MinIO's access control."""
    yield from _reach("s3", servers, monkeypatch)


def copy_tree(source, target):
    """As a cloud's command line would, between any two places."""
    source, target = open_store(source), open_store(target)
    folders = [""]
    for folder in folders:
        for name, entry in source.list(folder).items():
            path = f"{folder}/{name}".lstrip("/")
            if entry.is_folder:
                folders.append(path)
            else:
                write_bytes(target, path, read_bytes(source, path, 0, entry.size))
