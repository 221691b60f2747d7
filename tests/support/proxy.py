"""Reverse proxies on loopback: one that injects faults, and one that makes S3 speak as GCS."""

from __future__ import annotations

import contextlib
import dataclasses
import http.client
import http.server
import itertools
import re
import socket
import threading
import time
import urllib.parse
from collections.abc import Callable
from typing import NamedTuple


class Request(NamedTuple):
    method: str
    target: str  # as sent
    headers: dict[str, str]  # names in lower case
    body: bytes
    time: float

    def __str__(self):
        return f"{self.method} {urllib.parse.unquote(self.target)}"


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


def refusal(status, code):
    body = f"<Error><Code>{code}</Code><Message>Injected.</Message></Error>".encode()
    return Reply(status, {"content-length": str(len(body))}, body)


@dataclasses.dataclass
class Fault:
    pattern: str  # searched for in "METHOD /path?query"
    act: Callable[[Request], Reply | None] | None  # A reply of None drops the connection.
    times: float
    hits: int = 0


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        proxy = self.server.proxy
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, b"", time.monotonic())
        fault, size = proxy.admit(request), int(headers.get("content-length", 0))
        if fault and fault.act is None:
            self.rfile.read(size // 2)
            reply = None
        else:
            request = request._replace(body=self.rfile.read(size))
            whole = len(request.body) == size
            reply = (fault.act if fault else proxy.forward)(request) if whole else None
        if reply is None:
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)
            return
        self.send_response_only(reply.status)
        for name, value in reply.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else reply.body)
        self.close_connection = len(reply.body) < int(reply.headers["content-length"])
        self.close_connection &= self.command != "HEAD"

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def handle(self):
        with contextlib.suppress(OSError):  # The client was killed, or gave up.
            super().handle()


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


class Proxy:
    """Forwards to a port, `Host` and all, so that signatures still hold."""

    def __init__(self, upstream):
        self._upstream = upstream
        self._lock = threading.Lock()
        self.faults = []
        self.requests = []  # without their bodies
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def admit(self, request):
        with self._lock:
            self.requests.append(request)
            for fault in self.faults:
                if fault.hits < fault.times and re.search(fault.pattern, str(request)):
                    fault.hits += 1
                    return fault
        return None

    def forward(self, request):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._upstream)) as link:
            link.request(request.method, request.target, request.body or None, request.headers)
            response = link.getresponse()
            body = response.read()
        headers = {name.lower(): value for name, value in response.getheaders()}
        for name in ("connection", "transfer-encoding", "keep-alive"):
            headers.pop(name, None)
        if request.method != "HEAD" or "content-length" not in headers:
            headers["content-length"] = str(len(body))
        return Reply(response.status, headers, body)

    def seen(self, pattern):
        return [request for request in self.requests if re.search(pattern, str(request))]

    def on(self, pattern, act, times=float("inf")):
        self.faults.append(Fault(pattern, act, times))
        return self.faults[-1]

    def refuse(self, pattern, status=503, code="SlowDown", **options):
        return self.on(pattern, lambda _: refusal(status, code), **options)

    def lose_reply(self, pattern, **options):
        """The server acts on the request, and the client never hears of it."""
        return self.on(pattern, lambda request: self.forward(request) and None, **options)

    def cut_upload(self, pattern, **options):
        """Drops the connection halfway through the request's body."""
        return self.on(pattern, None, **options)


class GcsAdapter(Proxy):
    """GCS's XML API in front of moto's S3, which differs only in its headers.

    This exercises obstore's GCS client, and shows nothing of how the real service behaves.
    """

    _SIGNED = "AWS4-HMAC-SHA256 Credential=test/20200101/us-east-1/s3/aws4_request, Signature=0"
    _generations = itertools.count(1)
    _turn = threading.Lock()  # moto's objects are not safe to read from two threads.

    def forward(self, request):
        headers = {n.replace("x-goog-meta-", "x-amz-meta-"): v for n, v in request.headers.items()}
        headers["authorization"] = self._SIGNED
        path, mark, query = request.target.partition("?")
        # The client escapes every '-' and '/' of a name, which moto does not expect.
        target = urllib.parse.quote(urllib.parse.unquote(path)) + mark + query
        with self._turn:
            reply = super().forward(request._replace(headers=headers, target=target))
        headers = {n.replace("x-amz-meta-", "x-goog-meta-"): v for n, v in reply.headers.items()}
        headers["x-goog-generation"] = str(next(self._generations))
        return reply._replace(headers=headers)
