"""transformers' Trainer and `save_pretrained` under protection, in processes that are killed."""

import json
import os
import re
import shutil
import textwrap
from pathlib import Path

import pytest
from support import forking, mounts, protected
from support.commands import command  # noqa: F401
from support.runs import flip
from support.toy_library import whole_among

import surefoot

EXAMPLE = Path(__file__).parents[2] / "examples/trainer.py"
PROGRAM = Path(forking.__file__).with_name("trainers.py")
KILLED = "Status -9"
SPARED = ".surefoot-aside/spared"


@pytest.fixture(scope="module")
def launch():
    with forking.having_imported("support.trainers", HF_HUB_OFFLINE="1") as launch:
        yield launch


def script(folder, code):
    return [PROGRAM, folder, textwrap.dedent(code)]


@pytest.fixture
def run(launch, tmp_path):
    def run(code, plain=False):
        return launch([script(tmp_path, code)], [{"PLAIN": "1"} if plain else {}])

    return run


@pytest.fixture(scope="module")
def finished(launch, tmp_path_factory):
    """The weights of a plain run. Beside its folder, `plain`, is that of a protected one, `out`."""
    folder = tmp_path_factory.mktemp("finished")
    output = launch([script(folder, "print('weights', train('plain'))")], [{"PLAIN": "1"}])
    launch([script(folder, "train()")])
    return folder, re.search(r"weights (\S+)", output)[1]


@pytest.fixture
def unbroken(finished):
    return finished[1]


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished[0] / "out", tmp_path / "out")


def checkpoints(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


def damage(folder):
    flip(folder / "model.safetensors", -100)


def test_the_files_are_those_of_a_plain_run_and_a_seal(finished):
    plain, out = (protected.names_in(finished[0] / name) for name in ("plain", "out"))
    assert out == sorted([*plain, "checkpoint-6/.surefoot-seal", "checkpoint-8/.surefoot-seal"])


def test_what_a_callback_makes_of_a_new_checkpoint_is_sealed(run, tmp_path):
    output = run("""
        class Slim(hf.TrainerCallback):
            def on_save(self, args, state, control, **_):
                os.remove(f"out/checkpoint-{state.global_step}/optimizer.pt")
                torch.save({}, f"out/checkpoint-{state.global_step}/training_args.bin")
        (made := trainer(max_steps=4)).add_callback(Slim)
        made.train()
        print("last", hf.trainer_utils.get_last_checkpoint("out"))
        with open("out/checkpoint-4/training_args.bin", "r+b") as file:  # A rewrite is a save.
            file.seek(40), file.write(b"damage")
        print("then", hf.trainer_utils.get_last_checkpoint("out"))
    """)
    assert "last out/checkpoint-4" in output and "then out/checkpoint-2" in output


@pytest.mark.parametrize("lora", [False, True])
def test_it_resumes_after_a_kill_in_the_middle_of_a_save(run, tmp_path, lora):
    with pytest.raises(AssertionError, match=KILLED):
        run(f"train(die_at=6, lora={lora}, save_total_limit=1)")
    said = run(f"assert train(resume=True, lora={lora}) == train('unbroken', lora={lora})")
    assert re.search("checkpoint-6' is incomplete.*Taking 'out/checkpoint-4'", said)
    assert checkpoints(tmp_path / "out") == [6, 8]


def test_a_kill_at_any_instant_of_saving_and_pruning_leaves_a_whole_checkpoint(run, unbroken):
    run("""
        made = trainer(save_total_limit=1)
        class Stop(hf.TrainerCallback):
            def on_save(self, args, state, control, **_):
                control.should_training_stop = state.global_step >= 4
        made.add_callback(Stop)
        made.train()
        def save_again_and_go_on():
            made._save_checkpoint(made.model, None)
            made.train(resume_from_checkpoint=True)
        copy_at_every_instant("out", save_again_and_go_on)
    """)
    run(f"""
        instants = sorted(Path("instants").iterdir())
        assert len(instants) > 40
        steps = []
        for folder in instants:
            last = Path(hf.trainer_utils.get_last_checkpoint(folder))
            steps.append(last.name)
            for name in ("model.safetensors", "optimizer.pt", "trainer_state.json"):
                assert (last / name).stat().st_size > 100, folder
        assert steps == sorted(steps) and set(steps) == {{"checkpoint-4", "checkpoint-6"}}
        for folder in instants[::8]:
            assert train(str(folder), True, save_total_limit=1) == {unbroken}, folder
            assert os.listdir(folder) == ["checkpoint-8"], folder
    """)


def test_a_flipped_byte_is_passed_over_and_saved_over(run, out, unbroken, command):  # noqa: F811
    damage(out / "checkpoint-8")
    said = run(f"""
        from transformers.trainer_utils import get_last_checkpoint
        assert get_last_checkpoint("out") == "out/checkpoint-6"
        assert train(resume=True) == {unbroken}
    """)
    assert re.search(r"checkpoint-8/model.safetensors' is damaged.*To accept it as it is", said)
    assert "2 verified" in command("verify", out).out


def test_a_damaged_one_that_is_named_is_an_error_until_it_is_accepted(run, out, unbroken, command):  # noqa: F811
    damage(out / "checkpoint-8")
    with pytest.raises(AssertionError, match=r"DamagedError.*verifies is 'out/checkpoint-6'"):
        run("train(resume='out/checkpoint-8')")
    command("repair", "--accept", out / "checkpoint-8")
    run("train(resume='out/checkpoint-8')")


def test_it_never_starts_from_scratch_past_damage(run, out):
    for step in (6, 8):
        damage(out / f"checkpoint-{step}")
    with pytest.raises(AssertionError, match="No checkpoint verifies"):
        run("hf.trainer_utils.get_last_checkpoint('out')")


def test_a_first_save_that_never_finished_is_no_checkpoint(run, unbroken):
    with pytest.raises(AssertionError, match=KILLED):
        run("train(die_at=2)")
    run(f"assert hf.trainer_utils.get_last_checkpoint('out') is None and train() == {unbroken}")


def test_folders_from_before_protection_are_judged_by_their_format(run, finished, tmp_path):
    out = shutil.copytree(finished[0] / "plain", tmp_path / "out")
    os.truncate(out / "checkpoint-8/optimizer.pt", 1000)
    (out / "checkpoint-10").mkdir()
    said = run(f"assert train(resume=True) == {finished[1]}")
    assert "checkpoint-10' is incomplete" in said and "optimizer.pt" in said


def test_a_damaged_one_displaces_no_whole_one_and_goes_when_it_is_old(run, out):
    damage(out / "checkpoint-8")
    run("train(resume=True, max_steps=7)")
    assert checkpoints(out) == [6, 7, 8]
    damage(out / "checkpoint-6")
    run("train(resume=True, max_steps=10)")
    assert checkpoints(out) == [8, 10]


def test_a_damaged_best_model_gives_way_to_the_newest_that_verifies(run, tmp_path):
    said = run("""
        from support.runs import flip
        made = trainer(load_best_model_at_end=True, eval_strategy="steps", eval_steps=2,
                       metric_for_best_model="loss", greater_is_better=True, save_total_limit=1)
        last = []
        class Rot(hf.TrainerCallback):
            def on_save(self, args, state, control, **_):
                if state.global_step == 8:
                    last.append(weights(made.model))
                    assert state.best_model_checkpoint == "out/checkpoint-2"
                    flip(Path("out/checkpoint-2/model.safetensors"), -1, 0x20)
        made.add_callback(Rot)
        made.train()
        assert [weights(made.model)] == last
    """)
    assert re.search("checkpoint-2.*is damaged.*Taking 'out/checkpoint-8'", said)
    assert checkpoints(tmp_path / "out") == [8]


def test_the_best_model_needs_no_optimizer(run):
    run("""
        made = trainer(load_best_model_at_end=True, eval_strategy="steps", eval_steps=2,
                       metric_for_best_model="loss", greater_is_better=True)
        class Thrift(hf.TrainerCallback):
            def on_save(self, args, state, control, **_):
                os.remove(f"out/checkpoint-{state.global_step}/optimizer.pt")
        made.add_callback(Thrift)
        made.train()
        assert weights(made.model) == weights(GPT2LMHeadModel.from_pretrained("out/checkpoint-2"))
        assert len(os.listdir("out")) <= 3
    """)


def test_an_edited_configuration_gets_a_warning(run, out):
    path = out / "checkpoint-8/config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "use_cache": False}))
    said = run("assert hf.trainer_utils.get_last_checkpoint('out') == 'out/checkpoint-8'")
    assert "config.json' has been edited" in said


def test_what_a_plain_run_has_saved_over_is_not_damaged(run, out):
    run("train(seed=1, save_total_limit=None); Path('out/checkpoint-8/x.pt').touch()", plain=True)
    said = run("assert hf.trainer_utils.get_last_checkpoint('out') == 'out/checkpoint-8'")
    assert "Passing over" not in said


def test_the_commands_and_load_go_by_the_seal(out, command):  # noqa: F811
    assert "2 verified" in command("verify", out).out
    damage(out / "checkpoint-8")
    assert "fails its checksum" in command("verify", out, status=1).out
    assert command("doctor", out, status=1).out.count("checkpoint-6")
    with pytest.raises(surefoot.DamagedError, match=r"model\.safetensors"):
        surefoot.load(out / "checkpoint-8")
    assert surefoot.load(out)["trainer_state"]["global_step"] == 6


@pytest.fixture
def on_both(launch, tmp_path):
    def on_both(code):
        return launch([script(tmp_path, code)] * 2, forking.two_ranks())

    return on_both


def test_two_ranks_take_the_same_checkpoint(on_both, tmp_path):
    with pytest.raises(AssertionError, match=KILLED):
        on_both("train(die_at=6)")
    assert "rng_state_1.pth" in (tmp_path / "out/checkpoint-4/.surefoot-seal").read_text()
    flip(tmp_path / "out/checkpoint-4/rng_state_1.pth", 3000)
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    said = on_both("""
        expected = train("unbroken")
        assert train(resume=True, save_on_each_node=True) == expected

        opened = []
        sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
        assert (last := hf.trainer_utils.get_last_checkpoint("copy")) == "copy/checkpoint-4"
        assert not [path for path in opened if path.endswith((".safetensors", ".pt", ".pth"))]
        assert train("copy", resume=last) == expected
    """)
    assert "Taking 'out/checkpoint-2'" in said and "Taking 'copy/checkpoint-2'" in said
    assert checkpoints(tmp_path / "out") == [6, 8]


@pytest.mark.parametrize(
    ("first", "second"),
    [("max_shard_size='30KB'", ""), ("max_shard_size='30KB'", "max_shard_size='40KB'")],
)
def test_a_kill_at_any_instant_of_save_pretrained_leaves_one_model(run, tmp_path, first, second):
    save = f"""
        model(1).save_pretrained("FOLDER", {first})
        Path("FOLDER/train.log").write_text("kept")
        new = model(2)
        new.config.mark = 2
        copy_at_every_instant("FOLDER", lambda: new.save_pretrained("FOLDER", {second}))
    """
    run(save.replace("FOLDER", "plain"), plain=True)
    shutil.rmtree(tmp_path / "instants")
    run(save.replace("FOLDER", "out"))
    names = protected.names_in(tmp_path / "out")
    assert names == [".surefoot-seal", *protected.names_in(tmp_path / "plain")]
    assert "train.log" not in (tmp_path / "out/.surefoot-seal").read_text()
    run("""
        expected, marks = {mark: weights(model(mark)) for mark in (1, 2)}, []
        for folder in sorted(Path("instants").iterdir()):
            loaded = hf.AutoModelForCausalLM.from_pretrained(folder)
            marks.append(getattr(loaded.config, "mark", 1))
            assert weights(loaded) == expected[marks[-1]], folder
            assert (folder / "train.log").read_text() == "kept"
        assert marks == sorted(marks) and marks.count(1) > 5 and marks.count(2) > 1
    """)


def test_an_adapter_that_was_being_saved_over_stands_and_its_card_is_kept(run):
    with pytest.raises(AssertionError, match=KILLED):
        run("""
            model(1, lora=True).save_pretrained("out")
            peft.LoraConfig.save_pretrained = lambda *_, **__: die()
            model(2, lora=True).save_pretrained("out")
        """)
    run("""
        loaded = peft.PeftModel.from_pretrained(model(1), "out")
        assert weights(loaded) == weights(model(1, lora=True))
        Path("out/README.md").write_text("My own words.")
        loaded.save_pretrained("out")
        assert "My own words." in Path("out/README.md").read_text()
    """)


def test_saving_an_adapter_with_no_weights_warns_at_once(run):
    output = run("""
        model(1, lora=True).save_pretrained("full")
        model(1, lora=True).save_pretrained("empty", state_dict={})
    """)
    [warning] = [line for line in output.splitlines() if "holds no weights" in line]
    assert os.path.join("empty", "adapter_model.safetensors") in warning


def test_copying_a_checkpoint_while_it_is_saved_does_not_empty_the_output_folder(run, tmp_path):
    """sentence-transformers does that before it uploads."""
    code = """
        Path("FOLDER").mkdir()
        Path("FOLDER/notes.txt").write_text("mine")
        made = trainer("FOLDER", max_steps=4)
        def save_model(folder, **options):
            Trainer.save_model(made, folder, **options)
            os.system(f"cp -r {folder}/. FOLDER")
        made.save_model = save_model
        made.train()
        made.model.save_pretrained("FOLDER")
        assert weights(GPT2LMHeadModel.from_pretrained("FOLDER")) == weights(made.model)
    """
    run(code.replace("FOLDER", "plain"), plain=True)
    run(code.replace("FOLDER", "out"))
    ours = [name for name in protected.names_in(tmp_path / "out") if "-seal" not in name]
    assert ours == protected.names_in(tmp_path / "plain")


def test_a_file_that_the_user_puts_beside_a_killed_save_is_kept(run, tmp_path):
    with pytest.raises(AssertionError, match=KILLED):
        run("train(die_at=4)")
    (notes := tmp_path / "out/checkpoint-4/what_went_wrong.md").write_text("mine")
    run("train(resume='out/checkpoint-2', max_steps=4)")
    assert notes.read_text() == "mine"


def test_no_loader_returns_a_flipped_byte_however_the_files_are_touched(run, out):
    damage(out / "checkpoint-8")
    for path in out.glob("checkpoint-8/[!.]*"):
        os.utime(path, (moment := path.stat().st_mtime + 3600, moment))
    run("""
        import pytest, safetensors.torch
        for load in (
            lambda folder: safetensors.safe_open(f"{folder}/model.safetensors", "pt"),
            lambda folder: safetensors.torch.load_file(f"{folder}/model.safetensors"),
            GPT2LMHeadModel.from_pretrained,
        ):
            assert load("out/checkpoint-6")
            with pytest.raises(surefoot.DamagedError, match="model.safetensors"):
                load("out/checkpoint-8")
        opened = safetensors.safe_open("out/checkpoint-6/model.safetensors", framework="pt")
        assert isinstance(opened, safetensors.safe_open)
    """)


def test_a_load_needs_only_the_files_that_it_reads(run, out):
    flip(out / "checkpoint-8/optimizer.pt", 9000)
    run("GPT2LMHeadModel.from_pretrained('out/checkpoint-8')")


@pytest.mark.parametrize("source", ["out", "plain"])
def test_a_checkpoint_without_its_optimizer_is_weights_only(
    run,
    finished,
    tmp_path,
    source,
    command,  # noqa: F811
):
    out = shutil.copytree(finished[0] / source, tmp_path / "out")
    (out / "checkpoint-8/optimizer.pt").unlink()
    assert "weights only" in command("ls", out).out
    command("export", out / "checkpoint-8", tmp_path / "w.safetensors", "--only", "model")
    said = run("""
        assert hf.trainer_utils.get_last_checkpoint("out") == "out/checkpoint-8"
        train(resume=True, max_steps=10)
    """)
    assert "has only weights now" in said and "damaged" not in said
    assert checkpoints(out) == [8, 10]


def test_a_failed_upload_costs_no_model_and_no_upload_has_a_seal(run):
    run("""
        import huggingface_hub as hub, pytest, types
        hub.HfApi.create_repo = lambda *_, **__: types.SimpleNamespace(repo_id="a/b")
        hf.modeling_utils.create_repo = hf.utils.hub.create_repo = hub.HfApi.create_repo
        commits = []
        hub.HfApi.create_commit = lambda *_, operations, **__: commits.append(operations)
        hf.utils.hub.create_commit = hub.HfApi.create_commit
        hub.ModelCard.load = lambda *_, **__: hub.ModelCard("A model")
        model(1).save_pretrained("out", push_to_hub=True)
        uploaded = {each.path_in_repo for each in commits[0]}
        assert uploaded == set(os.listdir("out")) - {".surefoot-seal"}
        ignored = hub.utils.DEFAULT_IGNORE_PATTERNS
        assert not list(hub.utils.filter_repo_objects([".surefoot-seal"], ignore_patterns=ignored))
        hub.ModelCard.load = lambda *_, **__: 1 / 0
        with pytest.raises(ZeroDivisionError):
            model(2).save_pretrained("out", push_to_hub=True)
        assert weights(GPT2LMHeadModel.from_pretrained("out")) == weights(model(2))
    """)


def test_the_example_goes_on_after_a_kill(run, tmp_path):
    example = "import runpy; sys.argv[1:] = {!r}, '30'; runpy.run_path({!r})".format
    expected = re.search("Sum of.*", run(example("unbroken", str(EXAMPLE)), plain=True))[0]
    with pytest.raises(AssertionError, match=KILLED):
        kill = "lambda event, args: event == 'open' and '-20/trainer' in str(args[0]) and die()"
        run(f"sys.addaudithook({kill}); {example('out', str(EXAMPLE))}")
    again = protected.run(EXAMPLE, "out", 30, cwd=tmp_path)
    assert "Resuming from out/checkpoint-10" in again.stdout, again.stderr
    assert expected in again.stdout


def spared(folder):
    return checkpoints(folder / SPARED)


@pytest.mark.parametrize("options", ["", "lora=True, save_total_limit=1"])
def test_the_last_finite_checkpoint_outlives_pruning_until_a_later_one_is_finite(
    run, tmp_path, options
):
    said = run(f"train(nan_at=3, {options})")
    assert (spared(out := tmp_path / "out"), checkpoints(out)[-1]) == ([2], 8)
    assert re.search("inf or NaN.*set aside at .*spared.checkpoint-2", said)
    run(f"""
        mended = train(resume="out/{SPARED}/checkpoint-2", {options})
        assert mended == train("unbroken", {options})
    """)
    assert not (out / ".surefoot-aside").exists()


def test_a_run_that_starts_over_spares_the_furthest_checkpoint_until_it_gets_as_far(
    run, out, unbroken
):
    furthest = (out / "checkpoint-8/model.safetensors").read_bytes()
    for folder in out.iterdir():  # Trainer prunes by age, if the folders are a second apart.
        os.utime(folder, (0, 0))
    said = run("train(stop_at=6)")
    assert re.search("starts over.*checkpoint-8.*surefoot run --resume", said)
    assert (checkpoints(out), spared(out)) == ([4, 6], [8])
    assert (out / SPARED / "checkpoint-8/model.safetensors").read_bytes() == furthest
    said = run(f"surefoot.protect(resume=True); assert train() == {unbroken}")
    assert "starts over" not in said
    assert re.search("goes on from step 6.*spared.checkpoint-8.*move it into 'out'", said)
    assert checkpoints(out) == [6, 8] and not (out / ".surefoot-aside").exists()


def test_a_run_that_diverges_does_not_save_over_the_furthest_checkpoint(run, out):
    furthest = (out / "checkpoint-8/model.safetensors").read_bytes()
    run("train(nan_at=1, save_total_limit=None)")
    assert (out / SPARED / "checkpoint-8/model.safetensors").read_bytes() == furthest


def test_the_mirror_keeps_what_is_spared_for_as_long_as_the_folder_does(run, out, tmp_path):
    def on_an_empty_machine(code):
        run(f"surefoot.protect(mirror={{'out': 'lasting'}}); {code}; assert mirror.finish()")
        shutil.rmtree(out)

    on_an_empty_machine("pass")
    on_an_empty_machine("train(stop_at=4, save_total_limit=1)")
    assert (checkpoints(lasting := tmp_path / "lasting"), spared(lasting)) == ([4], [8])
    on_an_empty_machine(f"surefoot.load('out/{SPARED}/checkpoint-8'); train(resume=True)")
    assert checkpoints(lasting) == [6, 8] and not (lasting / ".surefoot-aside").exists()


@pytest.fixture
def room_for_two(finished, tmp_path):
    size = sum(path.stat().st_size for path in (finished[0] / "out").rglob("*"))
    with mounts.mounted(tmp_path / "out", options=f"size={size * 5 // 4}") as disk:
        yield disk


def test_a_disk_with_room_for_just_the_checkpoints_that_are_kept_is_enough(
    run, room_for_two, unbroken
):
    with pytest.raises(AssertionError, match=KILLED):
        run("train(die_at=6)")
    run(f"""
        surefoot.protect(mirror={{"out": "lasting"}})
        assert train(resume=True) == {unbroken} and mirror.finish()
    """)
    assert checkpoints(room_for_two) == [6, 8] == checkpoints(room_for_two.with_name("lasting"))


@pytest.mark.parametrize(
    "options",
    [
        "nan_at=3",
        "eval_strategy='steps', eval_steps=2, metric_for_best_model='loss', greater_is_better=True",
    ],
    ids=["finite", "best"],
)
def test_a_full_disk_costs_neither_the_newest_checkpoint_nor_one_that_must_be_kept(
    run, room_for_two, options
):
    with pytest.raises(AssertionError, match=r"SaveError.*full"):
        run(f"os.environ['SUREFOOT_RESCUE'] = 'rescue'; train({options})")
    assert len(whole_among([room_for_two / f"checkpoint-{step}" for step in (2, 4)])) == 2


def test_two_ranks_make_room_and_spare_the_last_finite_checkpoint(on_both, room_for_two, tmp_path):
    on_both("train(); train('diverged', nan_at=3, save_on_each_node=True)")
    assert checkpoints(room_for_two) == [6, 8]
    assert (checkpoints(folder := tmp_path / "diverged"), spared(folder)) == ([6, 8], [2])


def test_a_callback_that_slims_an_earlier_checkpoint_does_not_make_it_newer(run, tmp_path):
    said = run("""
        class Slim(hf.TrainerCallback):
            def on_save(self, args, state, control, **_):
                os.utime(f"out/checkpoint-{state.global_step}", (0, state.global_step))
                Path(f"out/checkpoint-{state.global_step - 2}/optimizer.pt").unlink(missing_ok=True)
        (made := trainer()).add_callback(Slim)
        made.train()
    """)
    assert checkpoints(tmp_path / "out") == [6, 8] and "damaged" not in said
