"""The faults. Each function yields one outcome for each trial.

Each library keeps two steps. The state is 1 MiB, or 20 MiB in a tenth of the kills, cuts and full
disks. These hit one folder again and again, which is emptied only when a library fails to resume.

- A kill is SIGKILL at a random moment, while saves follow one another.
- A power cut shuts down a loop-mounted ext4 image without flushing: in half the trials right after
  a save returns, and in half at a random moment. This does not test a drive's own cache.
- A full disk is the image filled to leave almost nothing, part of a save, or barely a whole one.
  Two saves are tried, and room is made.
- Damage hits every file of a folder with two saves in turn: a byte is flipped (two trials in three)
  or the file is cut short.
"""

import contextlib
import shutil
import time

import surefoot

from .disks import Disk
from .savers import Surefoot
from .trainers import Job, Trainer
from .values import LARGE, SMALL, is_state_at

_ENDLESS = 1 << 30
_REPORT = {"score": 1}


def _repeat(fault, saver, folder, count):
    """`fault(trainer, number, size)` kills the trainer, and returns whether it could still save."""
    for size, numbers in (SMALL, range(count - count // 10)), (LARGE, range(count // 10)):
        job = Job(saver, folder, size) if numbers else None
        for number in numbers:
            try:
                goes_on = fault(job.trainer, number, size)
            except BaseException:
                job.trainer.kill()
                raise
            outcome = job.recover()
            yield "needed help" if outcome == "resumed" and not goes_on else outcome
        if job:
            job.trainer.kill()


def _run_to_a_random_moment(trainer, draws):
    """Saves follow one another with no pause, so the moment falls inside one."""
    trainer.start(_ENDLESS)
    saved = all(trainer.next_save() for _ in range(draws.randrange(3)))
    time.sleep(draws.uniform(0, 1.5 * trainer.seconds_per_save))
    return saved


def kills(saver, scratch, count, draws):
    def kill(trainer, _number, _size):
        saved = _run_to_a_random_moment(trainer, draws)
        trainer.kill()
        trainer.catch_up()
        return saved

    return _repeat(kill, saver, scratch / "run", count)


def cuts(saver, scratch, count, draws):
    def cut(trainer, number, _size):
        saved = _run_to_a_random_moment(trainer, draws) if number % 2 else trainer.save()
        trainer.catch_up()  # First, since nobody hears what is said after the cut.
        disk.cut_power()
        trainer.kill()
        disk.restart()
        return saved

    with Disk(scratch) as disk:
        yield from _repeat(cut, saver, disk.folder / "run", count)


def full_disks(saver, scratch, count, draws):
    def fill(trainer, number, size):
        # Room for next to nothing, for part of the data, or for the data and perhaps no more.
        blocks = draws.randrange(4) * 4096
        disk.fill(draws.choice([blocks, draws.randrange(size), size + blocks]))
        for _ in range(2):
            trainer.save()
        disk.empty()
        saved = number % 2 or trainer.save()  # Half go on once there is room, and half are killed.
        trainer.kill()
        return saved

    with Disk(scratch) as disk:
        yield from _repeat(fill, saver, disk.folder / "run", count)


def damage(saver, scratch, count, draws):
    """Every file of a folder with two saves, in turn: two flipped bytes, then a truncation."""
    sound, folder = scratch / "sound", scratch / "run"
    trainer = Job(saver, folder, SMALL).trainer
    trainer.save()
    trainer.kill()
    if saver is Surefoot:  # Its other kinds of file.
        for checkpoint in surefoot.watch(folder, name="evaluator", timeout=0):
            checkpoint.report(_REPORT)
    folder.rename(sound)
    files = sorted(path for path in sound.rglob("*") if path.is_file() and path.stat().st_size)
    for number in range(count):
        shutil.copytree(sound, folder)
        turn, file = divmod(number, len(files))
        data = bytearray(files[file].read_bytes())
        # In a large file, chance alone would hardly ever hit the header or the trailer.
        places = range(len(data))
        place = draws.choice(draws.choice([places, places, places[:400], places[-400:]]))
        if turn % 3 == 2:
            del data[place:]
        else:
            data[place] ^= draws.choice([1 << draws.randrange(8), draws.randrange(1, 256)])
        (folder / files[file].relative_to(sound)).write_bytes(data)
        outcome = _resume_after_damage(saver, folder)
        shutil.rmtree(folder)
        yield outcome


def _resume_after_damage(saver, folder):
    if saver is Surefoot and not _all_reads_are_true(folder):
        return "WRONG VALUES"
    trainer = Trainer(saver, folder, SMALL)
    goes_on = trainer.found in (1, 2) and trainer.save()
    trainer.kill()
    if trainer.found in (1, 2) and goes_on:
        return "resumed" if trainer.found == 2 else "fell back"
    if trainer.found == 0:
        return "STARTED OVER"
    return "needed help" if trainer.found in (1, 2, "error") else "WRONG VALUES"


def _all_reads_are_true(folder):
    """Reads the files that resuming has no need of: the older save, the report and the cursor."""
    watched = list(surefoot.watch(folder, name="evaluator", timeout=0))
    for checkpoint in surefoot.checkpoints(folder) + watched:
        with contextlib.suppress(surefoot.DamagedError):
            if checkpoint.metrics not in ({}, _REPORT):
                return False
            if not is_state_at(checkpoint.load(), checkpoint.step, SMALL):
                return False
    return True
