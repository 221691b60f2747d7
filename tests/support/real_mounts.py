"""Mounts made by the programs that people use, of servers on loopback.

Two mounts of one server, each used under a host name of its own, stand for two hosts.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import textwrap
import urllib.request
from pathlib import Path

from support.mounts import cannot_mount, require_root
from support.protected import wait_until

KINDS = ("sshfs", "rclone", "rclone write-back", "s3fs")
SFTP_SERVER = "/usr/lib/openssh/sftp-server"


class Mount:
    def __init__(self, path, process):
        self.path, self._process = path, process

    def kill(self):
        """As when its host is lost: what it has not sent yet never arrives."""
        self._process.kill()
        self._process.wait()
        subprocess.run(["umount", "-l", self.path], check=False, stderr=subprocess.DEVNULL)


class Server:
    """One store. `backing` is the plain folder that it serves, but s3fs's bucket has none."""

    def __init__(self, kind, folder, stack):
        self._kind, self._folder, self._stack, self._mounts = kind, Path(folder), stack, 0
        self.backing = self._folder / "backing"
        self.backing.mkdir()
        for program in [kind.split()[0]] + [SFTP_SERVER] * (kind == "sshfs"):
            if not shutil.which(program):
                cannot_mount(f"{program} is missing")
        if kind == "s3fs":
            self._listen(
                lambda port: [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
            )
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            opener.open(urllib.request.Request(f"{self._url}/bucket", method="PUT")).close()
        elif kind != "sshfs":  # Only the mounts are to have caches, and not the server.
            serve = ["rclone", "serve", "webdav", self.backing, "--dir-cache-time=0s"]
            self._listen(lambda port: [*serve, f"--addr=127.0.0.1:{port}"])

    def mount(self):
        """Another mount, with the program's default options and caches of its own."""
        self._mounts += 1
        path = self._folder / f"mount{self._mounts}"
        path.mkdir()
        if self._kind == "sshfs":
            near, far = socket.socketpair()
            with near, far:
                self._start([SFTP_SERVER], stdin=far, stdout=far)
                process = self._start(
                    ["sshfs", "-f", "-o", "passive", f":{self.backing}", path], near, near
                )
        elif self._kind == "s3fs":
            options = f"url={self._url},use_path_request_style,endpoint=us-east-1"
            process = self._start(["s3fs", "bucket", path, "-f", "-o", options])
        else:
            flags = [f"--webdav-url={self._url}", f"--cache-dir={path}-cache"]
            flags += ["--vfs-cache-mode=writes"] * (self._kind == "rclone write-back")
            process = self._start(["rclone", "mount", ":webdav:", path, *flags])
        mount = Mount(path, process)
        self._stack.callback(mount.kill)
        wait_until(lambda: process.poll() is not None or os.path.ismount(path))
        assert process.poll() is None, f"could not mount; see {self._folder / 'servers.log'}"
        return mount

    def _listen(self, words_for):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}"
        self._start(words_for(port))

        def answers():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_until(answers)

    def _start(self, words, stdin=subprocess.DEVNULL, stdout=None):
        """It gets none of the user's settings, proxies or credentials."""
        env = {
            name: value for name, value in os.environ.items() if name.startswith(("PATH", "PYTHON"))
        }
        env |= {"HOME": str(self._folder), "AWS_EC2_METADATA_DISABLED": "true"}
        env |= dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "dummy")
        env |= dict.fromkeys(["AWSACCESSKEYID", "AWSSECRETACCESSKEY"], "dummy")
        with open(self._folder / "servers.log", "ab") as log:
            words = [str(word) for word in words]
            process = subprocess.Popen(
                words, stdin=stdin, stdout=stdout or log, stderr=log, env=env
            )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process


@contextlib.contextmanager
def served(kind, folder):
    require_root()
    with contextlib.ExitStack() as stack:
        yield Server(kind, folder, stack)


def start_on(host, code, folder, *args, protected=False):
    """Like `scripts.start`, with a host name and process ids of its own."""
    script = folder / f"{host}.py"
    script.write_text(textwrap.dedent(code))
    # The shell stays, since the first process of a namespace could not kill itself.
    apart = [
        "unshare",
        "--uts",
        "--pid",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-c",
        'hostname "$0" && "$@"; exit',
    ]
    launcher = ["-m", "surefoot", "run"] if protected else []
    words = [str(word) for word in (*apart, host, sys.executable, *launcher, script, *args)]
    pipes = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
    }
    return subprocess.Popen(words, cwd=folder, **pipes)
