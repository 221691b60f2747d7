"""Random scripts that write through `open` are never worse off protected than plain.

`SUREFOOT_SCRIPTS=5000` runs more of them.
"""

import contextlib
import io
import os
import pickle
import pickletools
import random
import shutil
import sys

import pytest
from support.scripts import start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks a warm process")

NAMES = ("a.pkl", "b.bin", "c.th")

# Forks a child for each folder that it is told of. The child runs the script there and exits.
SERVER = """
    import gc, os, pickle, subprocess, sys, zipfile
    open("warm.pkl", "wb").close()

    def record(size, seed):
        return pickle.dumps([bytes([seed]) * size, seed], 4)

    def in_child(work):
        if not (pid := os.fork()):
            work()
            os._exit(0)
        os.waitpid(pid, 0)

    gc.freeze()  # Each child then ends sooner.
    while folder := sys.stdin.readline().strip():
        if not (pid := os.fork()):
            os.chdir(folder)
            for number in (1, 2):
                os.dup2(os.open(f"{folder}.{number}", os.O_WRONLY | os.O_CREAT), number)
            # Python clears a module that outlives its place there, and so closes its files.
            sys.script = sys.modules["script"] = type(sys)("script")
            vars(sys.script).update(globals(), __name__="script")
            exec(open("../script.py").read(), vars(sys.script))
            break
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""
BAD_ENDS = ("raise KeyError", "raise KeyboardInterrupt", "sys.exit(3)", "os.kill(os.getpid(), 9)")


def step(rng, name, file):
    size, seed = rng.choice([10, 3000, 20_000, 200_000]), rng.randrange(1, 90)
    record, other = f"record({size}, {seed})", rng.choice(NAMES)
    there = f"os.path.exists({name!r}) and"
    choices = {
        f"{file}.write({record})": 8,
        f"{file}.write({record}[:{size // 2}])": 2,
        f"{file}.write(bytes([{seed}]) * {size})": 3,
        f"{file}.flush()": 4,
        f"{file}.seek({rng.choice([0, 5, size])})": 1,
        f"{file}.truncate({rng.choice([None, size])})": 1,
        f"{there} os.path.getsize({name!r})": 1,
        f"{there} os.replace({name!r}, {other!r})": 1,
        f"{there} os.remove({name!r})": 0.3,
        "os.listdir()": 0.5,
        f"in_child(lambda: ({file}.write({record}), {file}.flush()))": 1,
        f"in_child(lambda: open({name!r}, 'ab', 0).write({record}))": 0.5,
        f"subprocess.run('printf helper >> $NAME', shell=True, env={{'NAME': {name!r}}})": 1,
        f"zipfile.ZipFile({file}, 'w').writestr(zipfile.ZipInfo('member'), {record})": 0.5,
    }
    return rng.choices(list(choices), list(choices.values()))[0]


def script(rng):
    """Its text, and whether it closes each file with no exception on the way."""
    lines, is_clean = [], True
    for number in range(rng.randint(1, 3)):
        name, file = rng.choice(NAMES), f"file{number}"
        mode, buffering = rng.choice(["wb"] * 5 + ["w+b", "ab"]), rng.choice([-1, -1, -1, 0])
        opening = f"open({name!r}, {mode!r}, {buffering})"
        body = [step(rng, name, file) for _ in range(rng.randint(1, 6))]
        if end := rng.choice([None] * 5 + [*BAD_ENDS, "raise KeyError", "os._exit(0)"]):
            body.append(end)
        inside = [f"    {line}" for line in body]
        style = rng.choice(["with", "with", "with", "finally", "closed", "dropped", "left"])
        block = {
            "with": [f"with {opening} as {file}:", *inside],
            "finally": [f"{file} = {opening}", "try:", *inside, "finally:", f"    {file}.close()"],
            "closed": [f"{file} = {opening}", *body, f"{file}.close()"],
            "dropped": ["def save():", f"    {file} = {opening}", *inside, "save()"],
            "left": [f"{file} = {opening}", *body],
        }[style]
        if rng.random() < 0.6:
            block = ["try:", *(f"    {line}" for line in block), "except KeyError:", "    pass"]
        lines += block
        is_clean &= not end and style not in ("dropped", "left")
    return "\n".join(lines), is_clean


def is_useless(content):
    """Empty, or a first pickle that is cut short, as the standard library's own parser finds."""
    if not content.startswith(b"\x80\x04"):
        return not content
    try:
        for _ in pickletools.genops(source := io.BytesIO(content)):
            pass
    except ValueError:
        # Its frame may promise more than there is, though what follows is no opcode.
        promised = int.from_bytes(content[3:11], "little") if content[2:3] == b"\x95" else 0
        return source.tell() == len(content) or promised > len(content) - 11
    return False


def files(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def violations(usual, ours, is_clean, ended_well):
    if is_clean and ours != usual:
        yield "a script that closes its files has other files"
    for name, content in usual.items():
        if ours.get(name) != content and not is_useless(content):
            if not any(each.startswith(content) for each in ours.values()):
                yield f"what plain Python left in {name} is gone"
            elif ended_well and not content.startswith(b"PK"):  # An interrupted zip goes aside.
                yield f"{name} differs, though the script ended well"


@pytest.mark.timeout(3000)
def test_a_random_script_leaves_what_it_leaves_in_plain_python(tmp_path):
    with contextlib.ExitStack() as stack:
        servers = {}
        for way in ("plain", "protected"):
            (home := tmp_path / way).mkdir()
            server = start(SERVER, home, protected=way == "protected", stdin=-1)
            servers[way] = stack.enter_context(server)
        failures = []
        for seed in range(int(os.environ.get("SUREFOOT_SCRIPTS", 40))):
            rng = random.Random(seed)
            earlier = {
                n: rng.choice([pickle.dumps(n), b"raw"]) for n in NAMES if rng.random() < 0.6
            }
            text, is_clean = script(rng)
            (top := tmp_path / str(seed)).mkdir()
            (top / "script.py").write_text(text)
            for way, server in servers.items():
                (top / way).mkdir()
                for name, content in earlier.items():
                    (top / way / name).write_bytes(content)
                print(top / way, file=server.stdin, flush=True)
            usual, ours = (int(server.stdout.readline()) for server in servers.values())
            found = [
                *violations(files(top / "plain"), files(top / "protected"), is_clean, not usual)
            ]
            if found := found + [f"exit {ours}, not {usual}"] * (ours != usual):
                failures.append(f"{top}: {found}, with {earlier}:\n{text}")
            else:
                shutil.rmtree(top)
    assert not failures, f"{len(failures)} scripts:\n" + "\n\n".join(sorted(failures, key=len)[:6])
