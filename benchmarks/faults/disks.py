"""A real ext4 file system to fill and to cut the power to. It takes root on Linux."""

import contextlib
import fcntl
import os
import shutil
import struct
import subprocess

_SHUT_DOWN, _WITHOUT_FLUSHING = 0x8004587D, 2  # EXT4_IOC_SHUTDOWN, EXT4_GOING_FLAGS_NOLOGFLUSH
_LOOP_DEVICE = 7


def _run(*command):
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


class Disk:
    def __init__(self, scratch):
        self._image, self.folder = scratch / "disk.img", scratch / "disk"

    def __enter__(self):
        self.folder.mkdir()
        _run("mkfs.ext4", "-q", "-b", "4096", "-m", "0", self._image, "256M")
        _run("mount", "-o", "loop", self._image, self.folder)
        return self

    def __exit__(self, *_):
        if self.folder.is_mount():
            _run("umount", self.folder)

    def cut_power(self):
        """Stops all writing at once, the journal's too. What is only in memory never lands.

        Copying a live image would not do: the copy's parts would be from different moments.
        """
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            if not self.folder.is_mount() or os.major(os.fstat(descriptor).st_dev) != _LOOP_DEVICE:
                raise RuntimeError(f"{self.folder} is not the image, and must not be shut down")
            fcntl.ioctl(descriptor, _SHUT_DOWN, struct.pack("I", _WITHOUT_FLUSHING))
        finally:
            os.close(descriptor)

    def restart(self):
        _run("umount", self.folder)
        _run("mount", "-o", "loop", self._image, self.folder)

    def fill(self, room):
        """Leaves about so many bytes free."""
        with open(self.folder / "ballast", "wb") as ballast:
            os.fsync(ballast.fileno())  # Deleted files give up their room when the journal commits.
            size, step = 0, 256 << 20
            while step >= 4096:
                with contextlib.suppress(OSError):
                    os.posix_fallocate(ballast.fileno(), size, step)
                size, step = os.fstat(ballast.fileno()).st_size, step // 2
            ballast.truncate(max(0, size - room))
            os.fsync(ballast.fileno())
        if (free := shutil.disk_usage(self.folder).free) > room + (16 << 10):
            raise RuntimeError(f"The disk would not fill: {free} bytes are free, not {room}")

    def empty(self):
        (self.folder / "ballast").unlink(missing_ok=True)
