"""Whole scripts, run as a user would run them: by plain Python, or under `surefoot run`."""

import subprocess
import sys
import textwrap

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}


def start(code, folder, *args, protected=False, flags=(), **options):
    """Starts `code` as a script in `folder`. `flags` are for `surefoot run`."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(code))
    launcher = ["-m", "surefoot", "run", *flags] if protected else []
    words = [str(word) for word in (sys.executable, *launcher, script, *args)]
    options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.Popen(words, cwd=folder, **PIPES, **options)


def finish(process, timeout=280):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def plain(code, folder, *args, timeout=280, **options):
    return finish(start(code, folder, *args, **options), timeout)


def protected(code, folder, *args, timeout=280, **options):
    return finish(start(code, folder, *args, protected=True, **options), timeout)


def said(result):
    """The last line that a script printed, once it has ended well."""
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout.strip().splitlines()[-1]
