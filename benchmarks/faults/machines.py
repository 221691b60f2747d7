"""Trials in which the machine is lost: a kill, and the local folder deleted.

Surefoot has `mirror=`. The peers have no such thing, so each gets what people write for them: a
thread that copies new files to the lasting folder, and deletes what has been pruned.

That thread copies as `rsync -a --delete` does, every 20 ms, and the new machine copies the folder
back. It must resume from the newest step that loads, by name, from the mirror as the kill left it.
"""

import contextlib
import itertools
import multiprocessing
import shutil
import threading
import time

from .savers import Surefoot
from .values import SMALL, is_state_at, state_at

_context = multiprocessing.get_context("fork")
_SYNC_SECONDS = 0.02


def _files(folder):
    return {path.relative_to(folder): path.stat() for path in folder.rglob("*") if path.is_file()}


def _sync(local, mirror):
    """As `rsync -a --delete` does it: each file under another name, and then renamed."""
    while True:
        with contextlib.suppress(OSError):
            here, there = _files(local), _files(mirror)
            for name, status in sorted(here.items()):
                if name not in there or there[name].st_mtime_ns != status.st_mtime_ns:
                    (mirror / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(local / name, mirror / ".partial")
                    (mirror / ".partial").replace(mirror / name)
            for path in sorted(mirror.rglob("*"), reverse=True):
                if not (local / path.relative_to(mirror)).exists():
                    path.rmdir() if path.is_dir() else path.unlink()
        time.sleep(_SYNC_SECONDS)


def _open(saver_type, local, mirror):
    if issubclass(saver_type, Surefoot):
        return saver_type(local, SMALL, mirror)
    shutil.copytree(mirror, local)
    return saver_type(local, SMALL)


def _train(pipe, saver_type, local, mirror):
    saver = _open(saver_type, local, mirror)
    saver.load()
    if not issubclass(saver_type, Surefoot):
        threading.Thread(target=_sync, args=(local, mirror), daemon=True).start()
    for step in itertools.count(1):
        saver.save(step, state_at(step, SMALL))
        pipe.send(step)
        time.sleep(2 * _SYNC_SECONDS)  # This stands for training.


def _judge(pipe, saver_type, scratch, last):
    def load(saver, step=None):
        try:
            step, arrays = saver.load(step) or (0, None)
        except BaseException:
            return "needed help"
        return step if not step or is_state_at(arrays, step, SMALL) else "WRONG VALUES"

    shutil.copytree(scratch / "mirror", scratch / "as-it-was")
    found = load(_open(saver_type, scratch / "second", scratch / "mirror"))
    reader = saver_type(scratch / "as-it-was", SMALL)
    arrived = next((step for step in range(last + 1, 0, -1) if load(reader, step) == step), 0)
    if isinstance(found, str):
        pipe.send(found)
    elif not found:
        pipe.send("STARTED OVER")
    else:
        pipe.send("resumed" if found >= arrived else "WENT BACK")


def lost_machines(saver, scratch, count, draws):
    for _ in range(count):
        (mirror := (folder := scratch / "trial") / "mirror").mkdir(parents=True)
        ours, theirs = _context.Pipe()
        trainer = _context.Process(target=_train, args=(theirs, saver, folder / "first", mirror))
        trainer.start()
        for _ in range(draws.randint(5, 8)):  # By then some checkpoint has reached the mirror.
            assert ours.poll(120), "the trainer has stopped"
            last, moment = ours.recv(), time.monotonic()
        assert ours.poll(120), "the trainer has stopped"
        time.sleep(draws.uniform(0, time.monotonic() - moment))
        trainer.kill()
        trainer.join()
        while ours.poll():
            last = ours.recv()
        shutil.rmtree(folder / "first")
        judge = _context.Process(target=_judge, args=(theirs, saver, folder, last))
        judge.start()
        yield ours.recv() if ours.poll(120) else "needed help"
        judge.kill()
        judge.join()
        shutil.rmtree(folder)
