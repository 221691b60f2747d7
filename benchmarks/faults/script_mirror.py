"""Loses machines under the mirror of a script: python -m benchmarks.faults.script_mirror

    ranks     Three processes save and prune checkpoints of several files, to a folder and to a
              local S3 server. Each new machine must receive the files of exactly one instant.
    trainer   examples/trainer.py, killed again and again, must end with an unbroken run's weights.
    files     The time to copy a folder of many small files, and to bring it back.

Needs Linux. Exits non-zero unless every trial comes through.

In `ranks`, the processes save a folder for each step and a `last` folder, move a `latest` link and
prune, and note each change in a journal. They and the copying are killed at a random moment, and
the local folder is deleted. The journal says which instants there were. `files` times a whole
`surefoot run --mirror` of an empty script, with a folder as the mirror. Each file is flushed.
"""

import argparse
import collections
import contextlib
import json
import logging
import multiprocessing
import os
import pickle
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import surefoot
from surefoot.protection.mirror import service
from surefoot.storage import processes
from tests.support.clock import set_waits

ROOT = Path(__file__).parents[2]
RANKS = 3
_context = multiprocessing.get_context("fork")


def _contents(step, name):
    return pickle.dumps((step, name, bytes([step % 256]) * (40_000 if "model" in name else 100)))


def _state(out):
    """From each name to the step that it holds, or to where it leads."""
    found = {}
    for folder, folders, files in os.walk(out):
        for path in (Path(folder, name) for name in (*folders, *files) if name[0] != "."):
            name = path.relative_to(out).as_posix()
            if path.is_symlink():
                found[name] = os.readlink(path)
            elif path.is_file():
                step = pickle.loads(data := path.read_bytes())[0]
                found[name] = step if data == _contents(step, name) else "wrong"
    return found


def _rank(rank, out, first, journal, lock, barrier, seed):
    """Each change that a reader could see is made, and noted in `journal`, under one lock."""
    surefoot.protect()
    draws = random.Random(seed + rank)

    @contextlib.contextmanager
    def changing(name, value):
        time.sleep(draws.choice([0] * 30 + [0.12]))  # An instant may be taken in mid-save.
        with lock:
            os.write(journal, json.dumps([name, value]).encode() + b"\n")
            yield

    for step in range(first, sys.maxsize):
        names = [f"step-{step}/{part}-{rank}.pkl" for part in ("model", "optimizer")]
        for name in (*names, f"last/model-{rank}.pkl"):
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            with open(out / name, "wb") as file:
                file.write(_contents(step, name))
                with changing(name, step):
                    file.close()
        barrier.wait()
        if rank == 0:
            os.symlink(f"step-{step}", out.parent / "next")
            with changing("latest", f"step-{step}"):
                os.replace(out.parent / "next", out / "latest")
            for old in sorted(out.glob("step-*"), key=lambda path: int(path.name[5:]))[:-2]:
                for path in old.glob("*.pkl"):
                    with changing(f"{old.name}/{path.name}", None):
                        path.unlink()
                old.rmdir()
            time.sleep(draws.uniform(0, 0.4))  # This stands for training.
        barrier.wait()


def _machine(pipe, folder, mirror, seed):
    """The mirror's own process and the ranks, forked so that a trial costs no imports."""
    os.setsid()
    tempfile.tempdir = str(folder)
    out, (started, starting) = folder / "out", _context.Pipe()
    service._say = lambda **message: starting.send(message)
    set_waits(MIRROR_LOOK=0.05)  # More kills then meet a generation on its way.
    orders = {"local": str(out), "remote": mirror, "owner": processes.identity(), "patience": 0}
    _context.Process(target=service._Service(orders).run).start()
    if not (message := started.recv()).get("started"):
        return pipe.send(message["reason"])
    received = _state(out)
    first = 1 + max((each for each in received.values() if isinstance(each, int)), default=0)
    journal = os.open(folder / "journal", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    shared = (out, first, journal, _context.Lock(), _context.Barrier(RANKS), seed)
    for rank in range(RANKS):
        _context.Process(target=_rank, args=(rank, *shared)).start()
    pipe.send(received)
    signal.pause()


def _instants(state, journal):
    yield dict(state := dict(state))
    for name, value in map(json.loads, journal.read_text().splitlines()):
        state.pop(name) if value is None else state.update({name: value})
        yield dict(state)


def lose_ranks(scratch, mirror, count, draws):
    """Each machine goes on from what the one before it left in the mirror."""
    instants = None
    for _ in range(count + 1):
        (folder := scratch / "machine").mkdir()
        ours, theirs = _context.Pipe()
        machine = _context.Process(target=_machine, args=(theirs, folder, mirror, draws.random()))
        machine.start()
        try:
            received = ours.recv() if ours.poll(120) else "no answer"
            if isinstance(received, str):
                yield f"NOT STARTED ({received})"
                return
            while (folder / "journal").stat().st_size < 400:  # One save, however busy the host is.
                time.sleep(0.02)
            time.sleep(draws.uniform(0, 1.0))
        finally:
            os.killpg(machine.pid, signal.SIGKILL)
            machine.join()
        if instants and received not in instants:
            yield "MIXED"
        elif instants:
            yield "the same instant" if received == instants[0] else "a later instant"
        instants = [*_instants(received, folder / "journal")]
        delete(folder)


def delete(folder):
    while folder.exists():  # A killed process may be ending one last call.
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def local_s3(scratch):
    sys.path.insert(0, str(ROOT / "tests"))  # Its modules import each other as `support`.
    from support import bucket_servers

    for name in [*os.environ]:
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull))
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    (scratch / "server").mkdir()
    with bucket_servers.minio(scratch / "server") as port:
        os.environ.update(bucket_servers.environment("s3", port))
        yield f"s3://{bucket_servers.BUCKET}/run"


def ranks(scratch, arguments):
    is_sound = True
    for place in arguments.to:
        folder = contextlib.nullcontext(str(scratch / "mirror"))
        with local_s3(scratch) if place == "s3" else folder as mirror:
            draws = random.Random(arguments.seed)
            found = collections.Counter(lose_ranks(scratch, mirror, arguments.machines, draws))
        outcomes = ", ".join(f"{n} {outcome}" for outcome, n in found.most_common())
        print(f"{place}, {arguments.machines} lost machines: {outcomes}", flush=True)
        is_sound &= found.keys() <= {"the same instant", "a later instant"}
    return is_sound


def trainer(scratch, arguments):
    draws, out, resumed = random.Random(arguments.seed), scratch / "out", []
    script = [ROOT / "examples/trainer.py", out, str(arguments.steps)]
    command = [
        sys.executable,
        "-m",
        "surefoot",
        "run",
        "--mirror",
        out,
        scratch / "mirror",
        *script,
    ]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    unbroken = [sys.executable, script[0], scratch / "unbroken", script[2]]
    with subprocess.Popen(unbroken, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        for kills_left in range(arguments.kills, -1, -1):
            with subprocess.Popen(command, start_new_session=True, **options) as job:
                line = job.stdout.readline()
                resumed.append(int(line.rpartition("-")[2]) if "Resuming" in line else 0)
                if kills_left:
                    share = (arguments.steps - resumed[-1]) / (kills_left + 1)
                    goal = resumed[-1] + draws.uniform(0.5, 1.5) * share
                    while job.poll() is None and _step(out) < min(goal, arguments.steps - 10):
                        time.sleep(0.01)
                    time.sleep(draws.uniform(0, 0.2))
                    os.killpg(job.pid, signal.SIGKILL)
                job.stdout.read()
            if job.returncode != (-signal.SIGKILL if kills_left else 0):
                sys.exit(f"A run ended by itself, with the status {job.returncode}.")
            if kills_left:
                delete(out)
    folders = (out, scratch / "mirror", scratch / "unbroken")
    is_same = len({(folder / "model.safetensors").read_bytes() for folder in folders}) == 1
    verdict = "the weights of an unbroken run" if is_same else "OTHER WEIGHTS"
    print(f"{arguments.kills} lost machines, resumed from {resumed[1:]}: {verdict}")
    return is_same and resumed == sorted(resumed)


def _step(out):
    with contextlib.suppress(OSError):
        return max((int(p.name.rpartition("-")[2]) for p in out.glob("checkpoint-*")), default=0)
    return 0


def files(scratch, arguments):
    (scratch / "script.py").touch()
    for count in arguments.files:
        (out := scratch / "out").mkdir()
        for number in range(count):
            (out / f"sample-{number}.png").write_bytes(b"pixels")
        for what in ("copied", "brought back"):
            before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
            words = ["-m", "surefoot", "run", "--mirror", out, scratch / f"{count}", "script.py"]
            subprocess.run([sys.executable, *words], cwd=scratch, check=True, capture_output=True)
            used = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before.ru_utime
            seconds = time.monotonic() - began
            print(f"{count:,} files {what}: {seconds:.1f} s, and {used:.1f} s of user time")
            assert len([*out.glob("*.png")]) == count
            shutil.rmtree(out)
    return True


def main():
    options = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    options.add_argument("trial", choices=["ranks", "trainer", "files"])
    options.add_argument("--machines", type=int, default=200)
    options.add_argument("--to", nargs="+", choices=["folder", "s3"], default=["folder", "s3"])
    options.add_argument("--kills", type=int, default=20)
    options.add_argument("--steps", type=int, default=2000)
    options.add_argument("--files", type=int, nargs="+", default=[2000, 20000])
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()
    logging.disable()
    with tempfile.TemporaryDirectory() as scratch:
        trial = {"ranks": ranks, "trainer": trainer, "files": files}[arguments.trial]
        return not trial(Path(scratch), arguments)


if __name__ == "__main__":
    sys.exit(main())
