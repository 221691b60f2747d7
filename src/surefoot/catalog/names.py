"""The names of the files that Surefoot keeps beside its checkpoints, most in `.surefoot`.

    writer.ID                  the host, process id and start time of an open Run
    damaged.PREFIX             empty; a resume found that checkpoint damaged
    lease.at.7.ID              a reader's process; spares commit 7 ("from": 7 and all later)
    lease.from.7.WRITER.ID     the same, for all that order after that writer's commit 7
    readers                    each lease's name and time again, for a collector on rclone
    cursor.HASH.ID             the prefix that a named watcher last finished, or overtaken ones
    metrics.PREFIX.ORDER.ID    reported metrics; a higher ORDER overrides
    mirror.ORDER.ID            what has reached the mirror; the highest ORDER counts
    calls/, receipts/          messages between workers, named WRITER.SAVE.RANK.SUBJECT.ID

Each that is not empty is JSON, a newline, and the JSON's CRC-32C in 8 hexadecimal digits. One that
does not verify is ignored.
"""

from __future__ import annotations

import hashlib
import os
import re
from typing import NamedTuple

from surefoot.formats.native import Name

PRIVATE = ".surefoot"
PROBE = ".surefoot-probe."  # beside the checkpoints, before a random ending
STAMP = ".surefoot-stamp."  # beside the checkpoints, before an id
BOARD = "readers"
PRUNING = PROBE + "pruning."  # before an id; it is cleared away as a probe is
WRITER = "writer."  # before a writer's id
DAMAGED = "damaged."  # before a prefix
CALLS = "calls"  # a folder, for what a leader tells its workers
RECEIPTS = "receipts"  # a folder, for what they tell it

_ID_LETTERS = "0123456789abcdefghijklmnopqrstuvwxyz"
_LEASE = re.compile(r"lease\.(at|from)\.(\d{1,19})(?:\.([0-9a-z]{6}))?\.[0-9a-z]{6}", re.ASCII)
_REPORT = re.compile(r"metrics\.(.+)\.(\d{20})\.[0-9a-z]{6}", re.ASCII)
_MIRROR = re.compile(r"mirror\.(\d{20})\.[0-9a-z]{6}", re.ASCII)
_MESSAGE = re.compile(r"([0-9a-z]{6})\.(\d{1,19})\.(\d{1,9})\.(\w+)\.[0-9a-z]{6}", re.ASCII)


class Claim(NamedTuple):
    """What a lease covers: "at" one commit number, or "from" it on.

    Every checkpoint of another library counts as commit 0.
    """

    extent: str
    commit: int
    after_writer: str = ""  # Two writers can use one number. Ids up to this one are left out.

    def covers(self, name: Name | None) -> bool:
        if name is None:
            return self.commit == 0
        is_in_reach = self.extent == "from" or name.commit == self.commit
        return is_in_reach and name[:2] > (self.commit, self.after_writer)


class Message(NamedTuple):
    """The name of a message from one worker, about the `turn`th call of `save`."""

    writer: str
    turn: int
    rank: int
    subject: str


def new_id() -> str:
    """It comes from the system, so that seeding neither repeats an id nor is disturbed by one."""
    return "".join(_ID_LETTERS[byte % 36] for byte in os.urandom(6))


def private(name: str) -> str:
    return f"{PRIVATE}/{name}"


def probe_file() -> str:
    """It is as long as a data file's name, so that a limit on the length of paths shows at once."""
    return PROBE + os.urandom(17).hex()


def lease_file(claim: Claim) -> str:
    return ".".join(filter(None, ("lease", *map(str, claim), new_id())))


def parse_lease(file: str) -> Claim | None:
    match = _LEASE.fullmatch(file)
    return Claim(match[1], int(match[2]), match[3] or "") if match else None


def report_file(prefix: str, order: int) -> str:
    return f"metrics.{prefix}.{order:020d}.{new_id()}"


def parse_report(file: str) -> tuple[str, int] | None:
    match = _REPORT.fullmatch(file)
    return (match[1], int(match[2])) if match else None


def mirror_file(order: int) -> str:
    return f"mirror.{order:020d}.{new_id()}"


def parse_mirror(file: str) -> int | None:
    match = _MIRROR.fullmatch(file)
    return int(match[1]) if match else None


def message_file(message: Message) -> str:
    return ".".join(map(str, (*message, new_id())))


def parse_message(file: str) -> Message | None:
    match = _MESSAGE.fullmatch(file)
    return Message(match[1], int(match[2]), int(match[3]), match[4]) if match else None


def cursor_start(watcher: str) -> str:
    """The name is hashed, since a watcher's name is any text and a file's is not."""
    return f"cursor.{hashlib.sha256(watcher.encode('utf-8', 'replace')).hexdigest()[:16]}."
