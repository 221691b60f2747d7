"""Unchanged scripts on several machines, each of which is a folder, with one mirror."""

import pickle

from support.protected import as_script, run
from surefoot.protection.mirror.folder import Folder
from surefoot.protection.mirror.remote import Remote
from surefoot.protection.mirror.restore import restore
from surefoot.protection.mirror.uploader import Copier
from surefoot.storage import open_store

COUNTER = """
import os, pickle
os.makedirs("out", exist_ok=True)
step = pickle.load(open("out/last.pkl", "rb")) if os.path.exists("out/last.pkl") else 0
with open("out/last.pkl", "wb") as file:
    pickle.dump(step + 1, file)
print(step + 1, flush=True)
"""
PRUNER = """
import glob, os, pickle
os.makedirs("out", exist_ok=True)
old = sorted(glob.glob("out/step-*.pkl"))
step = (pickle.load(open(old[-1], "rb")) if old else 0) + 1
with open(f"out/step-{step}.pkl", "wb") as file:
    pickle.dump(step, file)
for path in old[:-1]:
    os.remove(path)
with open("out/train.log", "a") as log:
    print(step, file=log)
print(step)
"""


class Machines:
    def __init__(self, folder, mirror):
        self.folder, self.mirror = folder, mirror

    def run(self, name, code, *flags):
        (self.folder / name).mkdir(exist_ok=True)
        words = [*flags, "--mirror", "out", self.mirror, as_script(code, self.folder)]
        return run(*words, cwd=self.folder / name)

    def says(self, name, code):
        done = self.run(name, code)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()


class Machine:
    """A run on one machine, whose copying the test makes step by step, in its own process."""

    def __init__(self, out, mirror):
        self.out, self.mirror = out, Remote(open_store(mirror, writing=True))
        folder = Folder(open_store(out, writing=True))
        restore(folder, self.mirror)
        self.copier = Copier(folder, self.mirror)

    def write(self, files):
        """A number is pickled, text is written as it is, and None deletes the file."""
        for name, value in files.items():
            (path := self.out / name).parent.mkdir(parents=True, exist_ok=True)
            if value is None:
                path.unlink()
            else:
                data = value.encode() if isinstance(value, str) else pickle.dumps(value)
                (new := self.out.parent / f"{self.out.name}.new").write_bytes(data)
                new.replace(path)
        return self

    def copy(self):
        """Two looks, which is what an instant between saves takes."""
        self.copier.copy()
        self.copier.copy()
        return self

    def end(self):
        self.copier.copy(is_last=True)
        return self.copier.behind()

    def files(self):
        return contents(self.out)


def contents(folder):
    """The files below a folder as `Machine.write` takes them, without Surefoot's own."""
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    found = {n: p.read_bytes() for n, p in paths.items() if p.is_file() and ".surefoot-" not in n}
    return {n: pickle.loads(d) if d[:1] == b"\x80" else d.decode() for n, d in found.items()}
