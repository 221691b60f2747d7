"""Takes a safeguard away for the rest of the process, to show that a test would notice."""

from unittest.mock import ANY, Mock

from surefoot.formats import ranges
from surefoot.run.mirror.committers import Committer, MirroredCommitter


def accept_any_checksum():
    ranges.crc = Mock(wraps=ranges.crc, mask=lambda _: ANY)


def resume_without_the_mirror():
    MirroredCommitter._resume = Committer._resume
