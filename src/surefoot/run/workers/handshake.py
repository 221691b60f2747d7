"""Opens a run on every worker, once they have proved that they see one folder."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
from typing import Any

from surefoot.catalog import names
from surefoot.catalog.entries import Scan
from surefoot.catalog.retention import Keep
from surefoot.errors import PathError
from surefoot.run.destination import open_folder
from surefoot.run.workers.collectives import together
from surefoot.run.workers.follower import Follower
from surefoot.run.workers.leader import Leader
from surefoot.run.workers.team import HELLO, Team, polls
from surefoot.runtime import waits
from surefoot.runtime.distributed_engines import Group
from surefoot.runtime.wording import cause, quoted
from surefoot.storage import Store, open_store, outages, processes


def open_together(group: Group, path: object, keep: Keep | None) -> tuple[Team, Leader | Follower]:
    def look() -> tuple[Store, Scan | None]:
        store = outages.wait_out(lambda: open_store(path, writing=True))
        return store, None if group.rank else open_folder(store)

    def introduce(_: object) -> Any:
        return {"host": socket.gethostname(), "process": processes.identity(), "id": names.new_id()}

    (store, scan), members = together(group, "Run()", look, introduce)
    team = Team(group, store, members[0]["id"], members)
    _prove_shared(team)
    return team, Follower(team) if scan is None else Leader(team, scan, keep)


def _prove_shared(team: Team) -> None:
    """Each reads a new message from the other side, just as it will have to in every save."""
    sent = []

    def greet() -> None:
        try:
            sent.append(outages.wait_out(lambda: team.send(HELLO, True)))
        except OSError as error:
            raise PathError(
                f"Cannot save to {quoted(team.store.locate())}: {cause(error)}.",
                path=team.store.locate(),
                remedy="Every worker must be able to write there.",
            ) from error

    def listen() -> list[int]:
        """Which followers are cut off, as far as this worker can tell."""
        unheard = {0} if team.group.rank else set(range(1, team.group.size))
        for _ in polls(waits.SHOW_ON_OTHER_HOST):
            unheard -= {
                f.message.rank
                for f in team.messages()
                if f.message.rank in unheard and team.read(f)
            }
            if not unheard:
                break
        return [team.group.rank] if team.group.rank and unheard else sorted(unheard)

    try:
        together(team.group, "Run()", greet)
        _, answers = together(team.group, "Run()", listen, lambda ranks: ranks)
    finally:
        team.discard(sent)
    if apart := {rank for ranks in answers for rank in ranks}:
        _, paths = together(team.group, "Run()", team.store.locate, str)
        theirs = paths[min(apart)]
        difference = "" if theirs == paths[0] else f"; worker {min(apart)} has {quoted(theirs)}"
        raise PathError(
            f"Cannot save to {quoted(paths[0])}: {team.named(apart)} and {team.named([0])} do not "
            f"see each other's files there{difference}.",
            path=paths[0],
            remedy="Give every worker the same folder, on a shared file system or in a bucket."
            + _suggestion(),
        )


def _suggestion() -> str:
    """Where the platform means output to go."""
    offered = [(name, os.environ.get(name)) for name in ("AIP_CHECKPOINT_DIR", "AIP_MODEL_DIR")]
    for flag, following in zip(sys.argv, [*sys.argv[1:], None]):
        name, _, value = flag.partition("=")
        if name in ("--job-dir", "--job_dir"):
            offered.append((name, value or following))
    with contextlib.suppress(LookupError, ValueError, TypeError):
        offered.append(("TF_CONFIG", json.loads(os.environ["TF_CONFIG"])["job"]["job_dir"]))
    offered.append(("SLURM_SUBMIT_DIR", os.environ.get("SLURM_SUBMIT_DIR")))
    for name, place in offered:
        if place:
            return f" This job's {name} offers {quoted(place)}."
    if "SM_HOSTS" in os.environ:
        return " On SageMaker each host has its own /opt/ml/checkpoints, so use an s3:// URL."
    return ""
