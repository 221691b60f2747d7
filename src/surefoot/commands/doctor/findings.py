"""What `doctor` reports."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from surefoot.commands.aside import Aside
from surefoot.commands.doctor import resume_point
from surefoot.commands.foreign_checkpoints import Unchecked
from surefoot.errors import SurefootError


class Finding(NamedTuple):
    level: str  # problem, warning or note
    topic: str
    message: str
    remedy: str


@dataclasses.dataclass
class Diagnosis:
    path: str
    writable: bool = False
    free_bytes: int | None = None
    write_bytes_per_second: float | None = None
    checkpoints: int = 0
    latest: str | None = None
    latest_bytes: int | None = None
    findings: list[Finding] = dataclasses.field(default_factory=list)
    others: int = 0  # other libraries' checkpoints, here and below
    headers_only: int = 0  # those of them whose data was not read
    newest: list[resume_point.Newest] = dataclasses.field(default_factory=list)
    unchecked: Unchecked = dataclasses.field(default_factory=Unchecked)
    aside: list[Aside] = dataclasses.field(default_factory=list)


def from_error(level: str, topic: str, error: SurefootError) -> Finding:
    return Finding(level, topic, error.reason, error.remedy)
