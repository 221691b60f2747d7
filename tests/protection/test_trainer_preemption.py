"""A Trainer is given notice, and is started again under `--resume`."""

import json
import re
import signal
import sys
import textwrap
from pathlib import Path

import pytest
from support import forking
from support.runs import flip

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows gives no notice")

PROGRAM = Path(forking.__file__).with_name("trainers.py")
PRELUDE = """
import time
steps = []
def go(notice_at=None, number=signal.SIGTERM, event="on_pre_optimizer_step", **options):
    made = trainer(**{"save_steps": 5} | options)
    def give_notice(self, args, state, control, **_):
        if steps[-1:] == [notice_at] and args.process_index == args.world_size - 1:
            os.kill(os.getpid(), number)
    def begin(self, args, state, control, **_):
        steps.append(state.global_step + 1)
    events = {"on_step_begin": begin, event: give_notice}
    made.add_callback(type("Events", (hf.TrainerCallback,), events))
    made.train()
    print("steps", steps, "weights", weights(made.model))
"""
RESUME = "surefoot.protect(resume=True); "


@pytest.fixture(scope="module")
def launch():
    with forking.having_imported("support.trainers", HF_HUB_OFFLINE="1") as launch:
        yield launch


@pytest.fixture
def run(launch, tmp_path):
    def run(code, ranks=1, ends_by=None):
        commands = [[PROGRAM, tmp_path, PRELUDE + textwrap.dedent(code)]] * ranks
        environments = forking.two_ranks() if ranks > 1 else None
        if not ends_by:
            return launch(commands, environments)
        with pytest.raises(AssertionError, match=f"Status -{int(ends_by)}\n") as ending:
            launch(commands, environments)
        return str(ending.value)

    return run


def outcome(output):
    steps, weights = re.search(r"steps (\[.*\]) weights (\S+)", output).groups()
    return json.loads(steps), weights


def saved(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("step", "number", "options", "ranks"),
    [
        (7, signal.SIGTERM, "lora=True, gradient_accumulation_steps=2", 1),
        (3, getattr(signal, "SIGUSR1", None), "", 1),
        (5, signal.SIGTERM, "", 1),
        (4, signal.SIGTERM, "per_device_train_batch_size=16, save_strategy='epoch'", 1),
        (8, signal.SIGTERM, "", 1),
        (3, signal.SIGTERM, "", 2),
        (5, signal.SIGTERM, "save_only_model=True", 1),
    ],
    ids=[
        "PEFT",
        "SIGUSR1",
        "a step that saves",
        "an epoch's end",
        "the last step",
        "one rank of two",
        "save_only_model",
    ],
)
def test_no_step_is_lost_or_repeated(run, tmp_path, step, number, options, ranks):
    _, unbroken = outcome(run(f"go(folder='unbroken', {options})", ranks))
    said = run(f"{RESUME}go({step}, {int(number)}, {options})", ranks, ends_by=number)
    assert f"Step {step} is saved" in said and "surefoot: protected" in said
    assert saved(tmp_path / "out")[-1] == step
    said = run(f"{RESUME}go({options})", ranks)
    assert outcome(said) == (list(range(step + 1, 9)), unbroken)
    assert re.search(rf"Resuming from .*checkpoint-{step}", said)


def test_the_best_survives_a_notice_that_comes_during_evaluation(run, tmp_path):
    options = """eval_strategy="steps", eval_steps=2, save_steps=2, save_total_limit=1,
        load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=False"""
    _, unbroken = outcome(run(f"go(folder='unbroken', {options})"))
    run(f"go(4, event='on_prediction_step', {options})", ends_by=signal.SIGTERM)
    state = json.loads((tmp_path / "out/checkpoint-4/trainer_state.json").read_text())
    assert [row["step"] for row in state["log_history"] if "eval_loss" in row] == [2, 4]
    best = state["best_model_checkpoint"]
    run(f"{RESUME}go(5, {options})", ends_by=signal.SIGTERM)
    assert (tmp_path / best).exists() and saved(tmp_path / "out")[-1] == 5
    assert outcome(run(f"{RESUME}go({options})")) == ([6, 7, 8], unbroken)


def test_resume_passes_over_damage_and_applies_to_the_first_call_alone(run, tmp_path):
    run("go()")
    flip(tmp_path / "out/checkpoint-8/model.safetensors", -100)
    said = run(f"{RESUME}go(); steps.clear(); go()")
    assert re.findall(r"steps \[(\d)", said) == ["6", "1"] and "a second time" in said


def test_no_trial_of_a_search_resumes(run):
    run("go()")
    said = run(f"{RESUME}import optuna; optuna.create_study().optimize(lambda _: go() or 0, 1)")
    assert outcome(said)[0][0] == 1 and "search has begun" in said


def test_a_trainer_that_saves_nothing_ends_at_once(run, tmp_path):
    run("go(3, save_strategy='no')", ends_by=signal.SIGTERM)
    assert saved(tmp_path / "out") == []


def test_the_scripts_own_handler_is_left_alone_but_the_other_signal_is_not(run, tmp_path):
    own = "signal.signal(signal.SIGTERM, lambda *_: print('mine')); "
    said = run(own + "go(3)")
    assert "mine" in said and saved(tmp_path / "out") == [5, 8]
    run(own + "go(3, signal.SIGUSR1, folder='other')", ends_by=signal.SIGUSR1)
    assert saved(tmp_path / "other") == [3]


def test_just_in_time_saving_is_left_alone(run):
    assert "has come" not in run("go(3, enable_jit_checkpoint=True)")


def test_only_a_later_sigterm_ends_a_process_that_is_stuck_in_native_code(run, tmp_path):
    code = """
        import ctypes, subprocess
        class Stuck(hf.TrainerCallback):
            def on_step_end(self, *_, **__):
                send = f"kill {os.getpid()}"
                plan = f"{send}; sleep 1; {send}; sleep 5.5; touch alive; {send}"
                subprocess.Popen(plan, shell=True)
                lock = ctypes.create_string_buffer(64)
                for _ in range(2):
                    ctypes.CDLL(None).pthread_mutex_lock(lock)
        (made := trainer()).add_callback(Stuck)
        made.train()
    """
    run(code, ends_by=signal.SIGTERM)
    assert (tmp_path / "alive").exists()


def test_a_subclass_that_ends_its_steps_in_its_own_way_still_hears(run, tmp_path):
    own = "Trainer = type('Own', (Trainer,), {'_maybe_log_save_evaluate': lambda *a, **k: None}); "
    run(own + "go(3)", ends_by=signal.SIGTERM)
    assert saved(tmp_path / "out") == [3]


def test_a_best_that_trainer_does_not_record_survives(run, tmp_path):
    code = """
        class Trainer(Trainer):  # Under this strategy, transformers 4 records no best step.
            def _determine_best_metric(self, **_):
                return self.state.global_step == 2
        go(3, save_strategy="best", metric_for_best_model="loss", save_total_limit=1,
            eval_strategy="steps", eval_steps=2)
    """
    run(code, ends_by=signal.SIGTERM)
    assert saved(tmp_path / "out") == [2, 3]


def test_resume_says_when_the_optimizer_starts_over(run):
    run("go(save_only_model=True, stop_at=6)")
    assert "optimizer" in run(f"{RESUME}go(save_only_model=True)")
