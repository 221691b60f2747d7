"""Short, seeded versions of the campaign in benchmarks/faults, each in a process of its own.

The guarantees in docs/guarantees.md are also tested with these:

- Kills and power cuts: a simulated crash at every storage operation, and SIGKILL at every file
  operation.
- Damage: every byte of both files in turn.
- Held files: 200 saves on Windows Python beside a process that holds every file.
- A full disk: a small tmpfs.
- Leases: `keep=1` and an evaluator that is five times slower, on Linux and Windows Python.
- Outages: errors at every operation of a real FUSE mount, and a simulated lost share on Windows.
- Old listings and late uploads: real rclone mounts.
- A job that is submitted twice: two writers, interleaved at every operation.
- Buckets: a faulty proxy before local servers.
- Privacy: files of mode 0600.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.mounts import flaky, mounted
from support.runs import python

ROOT = Path(__file__).parents[2]


def campaign(tmp_path, before="", **counts):
    """The exit status and the line that it printed. `before` is code to run first."""
    if sys.platform != "linux":
        pytest.skip("the campaign needs Linux")
    if counts.keys() & {"bursts", "lags", "drops", "outages"}:
        with flaky(tmp_path):
            pass  # It skips where there is no FUSE.
    if counts.keys() & {"cuts", "full_disks"}:
        with mounted(tmp_path / "probe", image=tmp_path / "probe.img"):
            pass  # It skips where nothing can be mounted.
    flags = [f"--{fault.replace('_', '-')}={count}" for fault, count in counts.items()]
    code = f"{before}\nimport runpy; runpy.run_module('benchmarks.faults', run_name='__main__')"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = python(code, "--savers=surefoot", *flags, "--only", *counts, cwd=ROOT, env=environment)
    assert done.stdout, done.stderr
    return done.returncode, done.stdout.strip().partition(": ")[2]


@pytest.mark.parametrize(("fault", "count"), [("kills", 40), ("cuts", 10), ("full_disks", 4)])
def test_no_acknowledged_save_is_lost(tmp_path, fault, count):
    assert campaign(tmp_path, **{fault: count}) == (0, f"{count} resumed")


def test_damage_to_any_file_gives_the_newest_step_or_the_one_before(tmp_path):
    # Of the eight files, only the newest checkpoint's two matter.
    assert campaign(tmp_path, damage=48) == (0, "36 resumed, 12 fell back")


def test_the_power_cuts_do_lose_what_is_not_flushed(tmp_path):
    status, outcomes = campaign(tmp_path, "import os; os.fsync = lambda _: None", cuts=3)
    assert status == 1 and "LOST" in outcomes


@pytest.mark.parametrize(("fault", "count"), [("kills", 9), ("full_disks", 6)])
def test_a_save_that_is_acknowledged_unfinished_does_show(tmp_path, fault, count):
    before = (
        "from benchmarks.faults.savers import Surefoot\n"
        "Surefoot.save = lambda self, *arguments: self.run.save(*arguments)"
    )
    status, outcomes = campaign(tmp_path, before, **{fault: count})
    assert status == 1 and "LOST" in outcomes


def test_the_damage_does_show_without_checksums(tmp_path):
    before = "from support import sabotage; sabotage.accept_any_checksum()"
    status, outcomes = campaign(tmp_path, before, damage=48)
    assert status == 1 and "WRONG VALUES" in outcomes


@pytest.mark.parametrize(("fault", "count"), [("bursts", 4), ("drops", 3)])
def test_an_unsteady_mount_costs_no_acknowledged_save(tmp_path, fault, count):
    status, outcomes = campaign(tmp_path, **{fault: count})
    tallies = {name: int(n) for n, name in (each.split(" ", 1) for each in outcomes.split(", "))}
    assert tallies.keys() <= {"resumed", "raised"}
    assert (status, sum(tallies.values())) == (0, count)


@pytest.mark.parametrize(("fault", "count"), [("outages", 2), ("lost_machines", 10)])
def test_no_run_dies_of_an_outage_or_with_its_machine(tmp_path, fault, count):
    assert campaign(tmp_path, **{fault: count}) == (0, f"{count} resumed")


def test_a_mirror_that_is_ignored_does_show(tmp_path):
    before = "from support import sabotage; sabotage.resume_without_the_mirror()"
    status, outcomes = campaign(tmp_path, before, lost_machines=3)
    assert status == 1 and "STARTED OVER" in outcomes


def test_listings_that_lag_neither_fail_a_save_nor_hide_it(tmp_path):
    assert campaign(tmp_path, lags=3) == (0, "3 resumed")


CARELESS = """
import contextlib
from benchmarks.faults import savers

class DeafToErrors(savers.Safetensors):
    def write(self, path, arrays):
        with contextlib.suppress(Exception):
            super().write(path, arrays)

class MakesItsFolder(savers.Safetensors):
    def write(self, path, arrays):
        path.parent.mkdir(exist_ok=True)
        super().write(path, arrays)

class ListsTooSoon(savers.Safetensors):
    def save(self, step, arrays):
        super().save(step, arrays)
        if step not in self.steps():
            (self.folder / str(step)).unlink()
"""


@pytest.mark.parametrize(
    ("fault", "saver"),
    [("bursts", "DeafToErrors"), ("lags", "ListsTooSoon"), ("drops", "MakesItsFolder")],
)
def test_an_unsteady_mount_does_cost_a_careless_saver_its_work(tmp_path, fault, saver):
    before = f"{CARELESS}\nsavers.SAVERS['surefoot'] = {saver}"
    status, outcomes = campaign(tmp_path, before, **{fault: 3})
    assert status == 1 and "LOST" in outcomes


@pytest.mark.portable
@pytest.mark.current
def test_a_trainer_two_evaluators_and_a_scanner():
    command = [sys.executable, "-m", "benchmarks.faults.soak", "--seconds=4"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.endswith("problems: none\n"), done.stdout + done.stderr


@pytest.mark.parametrize(
    "parser",
    [
        "table",
        "manifest",
        "state-file",
        "records",
        "safetensors",
        "torch-pickle",
        "npy",
        "trainer-folder",
        "hdf5",
        "flax",
        "orbax",
    ],
)
def test_mutated_input_raises_only_surefoots_own_errors(tmp_path, parser):
    code = """
        import pathlib, random, sys
        from benchmarks.faults.targets import PARSERS

        def mutate_bytes(data):
            start = draws.randrange(len(data) + 1)
            end = start + draws.choice([0, 1, 1, 1, 8])
            return data[:start] + draws.randbytes(draws.choice([0, 1, 1, 1, 4])) + data[end:]

        parser, draws = PARSERS[sys.argv[1]](pathlib.Path(sys.argv[2])), random.Random(0)
        seeds = parser.seeds()
        for _ in range(500):
            parser.read(parser.mutate(draws.choice(seeds), draws, mutate_bytes))
    """
    done = python(code, parser, tmp_path, cwd=ROOT)
    assert done.returncode == 0, done.stderr
