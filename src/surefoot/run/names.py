"""Every file name in a run folder."""

import functools
import hashlib
import os
import re
from typing import NamedTuple

INDEX = ".index"
PENDING = ".pending"  # there from before a save's first byte until its index is flushed
PRIVATE = ".surefoot"
PROBE = ".surefoot-probe."
WRITER = "writer."  # in PRIVATE, before a writer's id
DAMAGED = "damaged."  # in PRIVATE, before a prefix
CALLS = "calls"  # a folder in PRIVATE, for what a leader tells its workers
RECEIPTS = "receipts"  # a folder in PRIVATE, for what they tell it

_ID_LETTERS = "0123456789abcdefghijklmnopqrstuvwxyz"
_OURS = re.compile(r"ckpt\.(\d{4}|[1-9]\d{4,18})\.([0-9a-z]{6})-(0|[1-9]\d{0,18})", re.ASCII)
_MEMBER = re.compile(r"(.+)(\.index|\.pending|\.meta|\.data-\d{5}-of-\d{5})", re.ASCII)
_V1_SHARD = re.compile(r"(.+)-(?:\d{5}|\?{5})-of-(\d{5})", re.ASCII)
_LEASE = re.compile(r"lease\.(at|from)\.(\d{1,19})(?:\.([0-9a-z]{6}))?\.[0-9a-z]{6}", re.ASCII)
_REPORT = re.compile(r"metrics\.(.+)\.(\d{20})\.[0-9a-z]{6}", re.ASCII)
_LETTER = re.compile(r"([0-9a-z]{6})\.(\d{1,19})\.(\d{1,9})\.(\w+)\.[0-9a-z]{6}", re.ASCII)
_STEP = re.compile(r"-(\d{1,18})(?:\.ckpt)?$", re.ASCII)


class Name(NamedTuple):
    """One attempt to save. Names compare in the order of commits, whatever their steps."""

    commit: int
    writer: str
    step: int

    @property
    def prefix(self) -> str:
        # TensorFlow's tools take what follows the last hyphen for the step.
        return f"ckpt.{self.commit:04d}.{self.writer}-{self.step}"


class Claim(NamedTuple):
    """What a lease covers: "at" one commit number, or "from" it on."""

    extent: str
    commit: int
    after_writer: str = ""  # Two writers can use one number. Ids up to this are left out.


class Letter(NamedTuple):
    """A note from one worker, about the `turn`th call of `save`."""

    writer: str
    turn: int
    rank: int
    subject: str


def new_id() -> str:
    """From the system, so that seeding neither repeats an id nor is disturbed by one."""
    return "".join(_ID_LETTERS[byte % 36] for byte in os.urandom(6))


@functools.lru_cache(maxsize=1 << 14)
def parse(prefix: str) -> Name | None:
    match = _OURS.fullmatch(prefix)
    return Name(int(match[1]), match[2], int(match[3])) if match else None


def data_file(prefix: str, shard: int, count: int) -> str:
    return f"{prefix}.data-{shard:05d}-of-{count:05d}"


def private(name: str) -> str:
    return f"{PRIVATE}/{name}"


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


def letter_file(letter: Letter) -> str:
    return ".".join(map(str, (*letter, new_id())))


def parse_letter(file: str) -> Letter | None:
    match = _LETTER.fullmatch(file)
    return Letter(match[1], int(match[2]), int(match[3]), match[4]) if match else None


def cursor_start(watcher: str) -> str:
    """Hashed, since a watcher's name is any text and a file's is not."""
    return f"cursor.{hashlib.sha256(watcher.encode('utf-8', 'replace')).hexdigest()[:16]}."


def split(file: str) -> tuple[str, str]:
    """The prefix and the suffix of a file of a V2 checkpoint; otherwise the name and nothing."""
    match = _MEMBER.fullmatch(file)
    return (match[1], match[2]) if match else (file, "")


def v1_pattern(file: str) -> str:
    """What TensorFlow takes for the V1 checkpoint that this file belongs to."""
    match = _V1_SHARD.fullmatch(file)
    return f"{match[1]}-?????-of-{match[2]}" if match else file


def v1_files(pattern: str) -> list[str]:
    match = _V1_SHARD.fullmatch(pattern)
    count = int(match[2]) if match else 0
    return [f"{stem(pattern)}-{shard:05d}-of-{count:05d}" for shard in range(count)] or [pattern]


def stem(prefix: str) -> str:
    """A prefix without the shard numbers that a V1 one may end in."""
    match = _V1_SHARD.fullmatch(prefix)
    return match[1] if match else prefix


def step_in(prefix: str) -> int:
    """The number that ends a prefix of TensorFlow's, or 0."""
    match = _STEP.search(stem(prefix))
    return int(match[1]) if match else 0
