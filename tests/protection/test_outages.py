"""A protected script waits out an outage, and what it could not save is rescued."""

import contextlib
import errno
import os
import pickle
import shutil
import signal
import subprocess
import textwrap

import pytest
from support.protected import RUN, as_script, run

pytestmark = pytest.mark.patient

# Each defines `save(n)` and `load()`, for the folder `out`.
LIBRARIES = {
    "torch": """
        import torch
        save = lambda n: torch.save(n, out + "/last.pt")
        load = lambda: torch.load(out + "/last.pt")
    """,
    "safetensors": """
        import numpy as np, safetensors.numpy as files
        save = lambda n: files.save_file({"n": np.array([n])}, out + "/last.safetensors")
        load = lambda: files.load_file(out + "/last.safetensors")["n"][0]
    """,
    "pickle": """
        import pickle
        def save(n):
            with open(out + "/last.pkl", "wb") as file:
                pickle.dump(n, file)
        load = lambda: pickle.load(open(out + "/last.pkl", "rb"))
    """,
    "tensorflow": """
        import tensorflow as tf
        state = tf.train.Checkpoint(n=tf.Variable(0))
        manager = tf.train.CheckpointManager(state, out, 2)
        def save(n):
            state.n.assign(n)
            manager.save(n)
        def load():
            state.restore(tf.train.latest_checkpoint(out))
            return int(state.n)
    """,
    "accelerate": """
        import accelerate, torch
        accelerator = accelerate.Accelerator(cpu=True)
        model = accelerator.prepare(torch.nn.Linear(1, 1))
        def save(n):
            model.bias.data.fill_(n)
            accelerator.save_state(out + "/state")
        def load():
            accelerator.load_state(out + "/state")
            return int(model.bias)
    """,
    "dcp": """
        import torch, torch.distributed.checkpoint as dcp
        save = lambda n: dcp.save({"n": torch.tensor(n)}, checkpoint_id=f"{out}/step-{n}")
        def load():
            newest = max(name for name in os.listdir(drive + "/../backing/out"))
            dcp.load(state := {"n": torch.tensor(0)}, checkpoint_id=f"{out}/{newest}")
            return int(state["n"])
    """,
}
SERVING = """
print("ready", flush=True)
for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except BaseException as error:
        print(getattr(error, "rescued", None), isinstance(error, OSError), flush=True)
"""


class Script:
    """Evaluates each line that it is sent."""

    def __init__(self, process):
        self.process = process

    def send(self, line):
        print(line, file=self.process.stdin)

    def answer(self):
        return self.process.stdout.readline().strip()

    def ask(self, line):
        self.send(line)
        return self.answer()

    def await_warning(self, words):
        assert any(words in line for line in self.process.stderr)


@contextlib.contextmanager
def script(drive, library, *flags):
    start = f"import os, sys; drive = {str(drive.path)!r}; out = drive + '/out'"
    code = start + textwrap.dedent(LIBRARIES.get(library, library)) + SERVING
    (drive.backing / "out").mkdir(exist_ok=True)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    words = [*RUN, *flags, as_script(code, drive.path.parent)]
    with subprocess.Popen(words, text=True, bufsize=1, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n", process.stderr.read()
            yield Script(process)
        finally:
            process.kill()


def lose_a_save(drive):
    with script(drive, "pickle", "--patience", "0") as first:
        first.ask("save(1)")
        drive.set(fail=errno.ENOTCONN)
        rescued, _ = first.ask("save(2)").split()
    drive.heal()
    return rescued


def next_run(drive, **options):
    done = run(as_script("", drive.path.parent), **options)
    path = drive.path / "out" / "last.pkl"
    return pickle.loads(path.read_bytes()) if path.exists() else None, done.stderr


@pytest.mark.parametrize("library", LIBRARIES)
def test_saves_and_loads_wait_and_what_cannot_wait_is_rescued(drive, library, rescue_root):
    with script(drive, library) as first:
        first.ask("save(1)")
        for call, answers in [("save(2)", None), ("load()", "2")]:
            drive.set(fail=errno.ENOTCONN)
            first.send(call)
            first.await_warning("is unreachable")
            drive.heal()
            answer = first.answer()
            assert answer == answers or (not answers and "True" not in answer)
        assert not rescue_root.exists() or os.listdir(rescue_root) == []
        first.ask("sys.modules['surefoot'].protect(patience=0)")
        drive.set(fail=errno.ENOTCONN)
        rescued, is_os_error = first.ask("save(3)").split()
        assert rescued.startswith(str(rescue_root)) and is_os_error == "True"
        first.process.kill()
        first.process.wait()
    drive.heal()
    with script(drive, library) as second:
        assert second.ask("load()") == "3"
    assert os.listdir(rescue_root) == []


@pytest.mark.parametrize("only", ["write", "fsync", "rename"])
def test_a_save_that_is_cut_off_in_the_middle_is_made_again(drive, only):
    with script(drive, "torch") as first:
        first.ask("save(1)")
        drive.set(fail=errno.EIO, only=[only], after=only == "write")
        first.send("save(2)")
        first.await_warning("is unreachable")
        drive.heal()
        assert (first.answer(), first.ask("load()")) == ("None", "2")


@pytest.mark.parametrize("call", ["save(2)", "os.makedirs(out + '/a/b')"])
def test_nothing_is_written_to_a_bare_mount_point(drive, call):
    with script(drive, "pickle") as first:
        first.ask("save(1)")
        drive.unmount() if call == "save(2)" else drive.set(fail=errno.ENOTCONN)
        first.send(call)
        first.await_warning("is unreachable")
        if call == "save(2)":
            assert os.listdir(drive.path) == []
        drive.mount() if call == "save(2)" else drive.heal()
        assert first.answer() == "None"
        assert first.ask("load()") == "2" or (drive.backing / "out/a/b").is_dir()


def test_a_flush_that_hangs_ends_with_the_patience(drive):
    with script(drive, "safetensors", "--patience", "1") as first:
        first.ask("save(1)")
        first.ask("__import__('support.clock').clock.set_waits(SILENCE=1)")
        drive.set(hang=True, only=["fsync"])
        rescued, _ = first.ask("save(2)").split()
        drive.heal()
    assert os.path.isfile(rescued)


@pytest.mark.parametrize("handles", [True, False])
def test_a_preemption_signal_cuts_the_waiting_short_and_loses_nothing(drive, handles):
    with script(drive, "safetensors") as first:
        first.ask("save(1)")
        if handles:
            first.ask("__import__('signal').signal(15, lambda *_: print('handled', flush=True))")
        drive.set(fail=errno.ENOTCONN)
        first.send("save(2)")
        first.await_warning("is unreachable")
        first.process.send_signal(signal.SIGTERM)
        if handles:
            assert first.answer() == "handled" and first.answer().endswith("True")
        else:
            assert first.process.wait(30) == -signal.SIGTERM
    drive.heal()
    with script(drive, "safetensors") as second:
        assert second.ask("load()") == "2"


def test_a_rescued_save_is_back_before_the_script_starts(drive):
    rescued = lose_a_save(drive)
    with open(rescued, "rb") as file:
        assert pickle.load(file) == 2
    value, said = next_run(drive)
    assert value == 2 and "is back" in said


@pytest.mark.parametrize("name", ["last.pkl", "step-50.pkl"])
def test_a_rescued_save_does_not_rewind_a_script_that_has_moved_on(drive, name):
    rescued = lose_a_save(drive)
    (drive.backing / "out" / name).write_bytes(pickle.dumps(50))
    value, said = next_run(drive)
    assert value == (50 if name == "last.pkl" else 1) and rescued in said


def test_a_file_of_the_same_size_and_time_is_not_taken_for_the_one_that_was_seen(drive):
    rescued = lose_a_save(drive)
    before = (path := drive.backing / "out/last.pkl").stat()
    path.write_bytes(pickle.dumps(9))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    value, said = next_run(drive)
    assert value == 9 and rescued in said


def test_a_log_is_no_sign_of_later_work(drive):
    lose_a_save(drive)
    (drive.backing / "out" / "train.log").write_text("restarted")
    assert next_run(drive)[0] == 2


@pytest.mark.parametrize("is_made_again", [False, True])
def test_a_rescued_save_does_not_refill_a_folder_that_was_cleared(drive, is_made_again):
    lose_a_save(drive)
    shutil.rmtree(drive.backing / "out")
    if is_made_again:
        (drive.backing / "out").mkdir()
    value, said = next_run(drive)
    assert value is None and "is gone" in said


def test_a_rescued_save_that_has_rotted_is_not_taken_in(drive):
    with open(lose_a_save(drive), "r+b") as file:
        file.write(b"\0")
    value, said = next_run(drive)
    assert value == 1 and "could not be moved in" in said


def test_another_project_neither_waits_for_nor_hears_of_a_rescued_save(drive, tmp_path):
    lose_a_save(drive)
    drive.set(fail=errno.ENOTCONN)
    assert run(as_script("", drive.path.parent), cwd=tmp_path, timeout=60).stderr == ""
    drive.heal()
    assert next_run(drive)[0] == 2


def test_trainer_goes_on_from_a_rescued_checkpoint(drive):
    trainer = """
        import torch, transformers
        class Model(torch.nn.Linear):
            def forward(self, x, labels):
                return {"loss": super().forward(x).square().mean()}
        class Pause(transformers.TrainerCallback):
            def on_step_end(self, arguments, state, control, **_):
                if state.global_step == pause:
                    print("paused", flush=True)
                    sys.stdin.readline()
        def train(resume, at=None):
            global pause
            pause, data = at, [{"x": torch.ones(1), "labels": 0}] * 8
            arguments = transformers.TrainingArguments(
                out, max_steps=3, save_steps=1, eval_steps=1, eval_strategy="steps", use_cpu=True,
                load_best_model_at_end=True, disable_tqdm=True, report_to=[],
            )
            trainer = transformers.Trainer(Model(1, 1), arguments, None, data, data)
            trainer.pop_callback(transformers.PrinterCallback)
            trainer.add_callback(Pause)
            return trainer.train(resume).global_step
    """
    with script(drive, trainer, "--patience", "0") as first:
        assert first.ask("train(None, 2)") == "paused"
        drive.set(fail=errno.ENOTCONN)
        assert first.ask("").split()[0].endswith("checkpoint-2")
    drive.heal()
    run(as_script("", drive.path.parent))
    state = (drive.path / "out/checkpoint-2/trainer_state.json").read_text()
    assert f'"best_model_checkpoint": "{drive.path}/out/checkpoint-2"' in state
    assert run("verify", drive.path / "out/checkpoint-2", command=RUN[:-1]).returncode == 0


@pytest.mark.parametrize(("lost", "pair"), [("model", [1, 1]), ("optimizer", [2, 1])])
def test_one_of_several_files_is_never_moved_in(drive, lost, pair):
    library = """
        import pathlib, pickle
        save = lambda name, n: pathlib.Path(out, name + ".pkl").write_bytes(pickle.dumps(n))
    """
    with script(drive, library, "--patience", "0") as first:
        first.ask("save('model', 1), save('optimizer', 1)")
        if lost == "optimizer":
            first.ask("save('model', 2)")
        drive.set(fail=errno.ENOTCONN)
        first.ask(f"save({lost!r}, 2)")
    drive.heal()
    assert "the two may not match" in next_run(drive)[1]
    assert [pickle.loads(each.read_bytes()) for each in sorted(drive.path.glob("out/*"))] == pair
