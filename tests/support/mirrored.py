"""Unchanged scripts on several machines, each of which is a folder, with one mirror."""

from support.protected import as_script, run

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
