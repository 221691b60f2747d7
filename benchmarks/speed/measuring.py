"""Imports one library, then makes each measurement that it is asked for in a new process."""

import json
import logging
import os
import re
import sys
import time
import traceback
import warnings
from pathlib import Path

import contenders
import workloads


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def timed(call, *arguments):
    """The seconds that it takes, and the most memory that it adds."""
    Path("/proc/self/clear_refs").write_text("5")
    before, start = memory("VmRSS"), time.perf_counter()
    result = call(*arguments)  # noqa: F841  Kept, so that freeing it is not timed.
    return time.perf_counter() - start, memory("VmHWM") - before


def for_each_file(folder, call):
    for path in [*Path(folder).rglob("*"), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        call(descriptor)
        os.close(descriptor)


def prepare(library, folder, **options):
    os.makedirs(folder, exist_ok=True)
    if hasattr(library, "open"):
        library.open(folder, **options)


def warm_up(library, folder):
    """A tiny save and load, so that late imports and the like are not timed."""
    prepare(library, folder)
    state = library.adopt(workloads.arrays({"t": (4,)}))
    library.save(state, folder)
    if library.load:
        library.load(folder)
    if library.load_into:
        library.load_into(folder, state)


def save(library, shapes, folder):
    prepare(library, folder)
    state = library.adopt(workloads.arrays(shapes))
    seconds, peak = timed(library.save, state, folder)
    flush, _ = timed(for_each_file, folder, os.fsync)
    figures = {"save": seconds, "flushed save": seconds + flush, "save memory": peak}
    if len(shapes) > 1000 and library.saves_again:  # Only there does the structure cost much.
        prepare(library, folder + "-again")
        library.save(state, folder + "-again")
        for_each_file(folder + "-again", os.fsync)
        # A peer gets a new folder, since replacing its file would cost it more.
        folder += "-again" if hasattr(library, "open") else "-new"
        os.makedirs(folder, exist_ok=True)
        seconds, _ = timed(library.save, state, folder)
        figures["later save"] = seconds + timed(for_each_file, folder, os.fsync)[0]
    return figures


def cold(library, shapes, folder):
    if not library.load:
        return {}
    for_each_file(folder, lambda fd: os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED))
    return {"cold load": timed(library.load, folder)[0]}


def read_into_cache(folder):
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with open(path, "rb", buffering=0) as file:
            while file.read(1 << 20):
                pass


def warm(library, shapes, folder):
    if not library.load:
        return {}
    read_into_cache(folder)
    return dict(zip(["warm load", "load memory"], timed(library.load, folder)))


def live(library, shapes, folder):
    if not library.load_into:
        return {}
    read_into_cache(folder)
    figures = timed(library.load_into, folder, library.adopt(workloads.arrays(shapes)))
    return dict(zip(["live load", "live memory"], figures))


def pause(library, shapes, folder):
    if not library.start:
        return {}
    prepare(library, folder + "/background", background=True)
    state = library.adopt(workloads.arrays(shapes))
    for step in (1, 2):  # The second counts: the first allocates what later ones reuse.
        start = time.perf_counter()
        wait = library.start(state, folder + "/background", step)
        seconds = time.perf_counter() - start
        wait()
    return {"pause": seconds}


def main():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    library = contenders.ALL[sys.argv[1]]()
    print(flush=True)
    for line in sys.stdin:
        job, workload, folder = json.loads(line)
        if not (pid := os.fork()):
            try:
                warm_up(library, f"{folder}-warm-up-{job}")
                figures = globals()[job](library, workloads.SHAPES[workload], folder)
                print(json.dumps(figures), flush=True)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        if os.waitpid(pid, 0)[1]:
            sys.exit(f"{sys.argv[1]} failed at {job}")


if __name__ == "__main__":
    main()
