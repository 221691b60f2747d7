"""Fuzzes one parser with atheris: python -m benchmarks.faults.fuzz table --seconds 600

A finding is an error that is not Surefoot's own, a slow input or a large allocation. The run goes
on past each, and keeps the first input of each kind.

An input is slow if it takes over 5 s, and an allocation is large if it is over 64 MiB. Compressed
arrays may expand, so that limit is 1 GiB for `hdf5` and `keras`, and 2 GiB for `orbax`. The
`records` run may take up to 11 GB of memory, since atheris keeps every array that a traced
comparison makes.
"""

import argparse
import collections
import logging
import os
import random
import resource
import shutil
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import psutil

MAX_INPUT = 16 << 10
MAX_ALLOCATION = 64 << 20
MAX_CPU_SECONDS = 5
MAX_PROCESS_MB = 2048
# Atheris never frees the result of a comparison that it traces, and NumPy's are whole arrays.
LEAKED_MB_PER_SECOND = {"records": 15}


def finding(parser, data):
    """What is wrong with how `data` is read, or None."""
    start = time.process_time()
    try:
        parser.read(data)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = [frames[-1], *(f for f in frames if f"{os.sep}surefoot{os.sep}" in f.filename)][-1]
        return f"{type(error).__name__} at {Path(place.filename).name} {place.lineno}"
    return "slow" if time.process_time() - start > MAX_CPU_SECONDS else None


def main():
    import atheris

    # Protobuf's text parser is Python, and so can guide the search as well.
    with atheris.instrument_imports(include=["surefoot", "google.protobuf.text_format"]):
        import surefoot.records.examples
        import surefoot.run.run
        import surefoot.state.frameworks.numpy  # noqa: F401

    from .targets import PARSERS

    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("parser", choices=PARSERS)
    options.add_argument("--seconds", type=int, default=600)
    options.add_argument("--keep", type=Path, default=Path("build/fuzz"), help="inputs go here")
    arguments = options.parse_args()
    kept = arguments.keep / arguments.parser
    (kept / "corpus").mkdir(parents=True, exist_ok=True)
    logging.disable()
    warnings.simplefilter("ignore")
    scratch = tempfile.mkdtemp(dir="/dev/shm" if os.path.isdir("/dev/shm") else None)
    parser = PARSERS[arguments.parser](Path(scratch))
    for number, seed in enumerate(parser.seeds()):
        (kept / "corpus" / f"seed-{number}").write_bytes(seed)
        parser.read(seed)  # What is imported on first use is no allocation of the parser's.

    findings, inputs, end = collections.Counter(), 0, time.monotonic() + arguments.seconds

    def test(data):
        nonlocal inputs
        inputs += 1
        if inputs % 100 == 1:  # So that a large allocation raises, though the corpus grows.
            limit = psutil.Process().memory_info().vms + getattr(parser, "room", MAX_ALLOCATION)
            resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
        if found := finding(parser, data):
            findings[found] += 1
            if findings[found] == 1:
                (kept / found.replace(" ", "-")).write_bytes(data)
        if time.monotonic() > end:  # libFuzzer's own ending would skip the report.
            print(
                f"{arguments.parser}: {inputs} inputs in {arguments.seconds} s "
                f"({time.process_time():.0f} s of CPU); findings: {dict(findings) or 'none'}",
                flush=True,
            )
            shutil.rmtree(scratch)
            os._exit(bool(findings))

    def mutate(data, size, seed):
        return parser.mutate(data, random.Random(seed), lambda d: atheris.Mutate(d, size))[:size]

    flags = [f"-max_len={MAX_INPUT}", "-len_control=20", "-timeout=120", "-verbosity=0"]
    leaked = LEAKED_MB_PER_SECOND.get(arguments.parser, 0) * arguments.seconds
    flags += [f"-rss_limit_mb={MAX_PROCESS_MB + leaked}"]
    flags += [f"-artifact_prefix={kept}/", str(kept / "corpus")]
    atheris.Setup(["fuzz", *flags], test, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
