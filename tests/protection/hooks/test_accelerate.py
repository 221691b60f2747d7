"""Accelerate and `torch.distributed.checkpoint` under protection, in one process."""

import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import mounts, runs

import surefoot

pytestmark = [pytest.mark.usefixtures("no_pauses"), pytest.mark.filterwarnings("ignore")]
SPARED = ".surefoot-aside/spared/checkpoints"


class Job:
    """Its model and its optimizer each hold the step."""

    def __init__(self, folder, numbered=True, limit=None):
        import accelerate

        self.project = accelerate.utils.ProjectConfiguration(
            str(folder), automatic_checkpoint_naming=numbered, total_limit=limit
        )
        self.accelerator = accelerate.Accelerator(project_config=self.project, cpu=True)
        self.model = torch.nn.Linear(1000, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0)
        self.accelerator.prepare(self.model, self.optimizer)

    def save(self, *steps, folder=None, plainly=False):
        save = type(self.accelerator).save_state
        for step in steps:
            self.model.weight.data[:] = self.optimizer.param_groups[0]["lr"] = step
            saved = (save.__wrapped__ if plainly else save)(self.accelerator, folder)
        return saved

    def load(self, folder=None):
        self.accelerator.load_state(folder)
        [step] = {*self.model.weight.flatten().tolist(), self.optimizer.param_groups[0]["lr"]}
        return step

    def fail_after_the_model(self):
        self.optimizer.register_state_dict_pre_hook(lambda _: 1 / 0)


def flip(path):
    runs.flip(path, path.stat().st_size // 2)


def numbers(folder):
    return sorted(
        int(name.removeprefix("checkpoint_")) for name in os.listdir(folder / "checkpoints")
    )


def spared(folder):
    return sorted(path.name for path in folder.glob(f"{SPARED}/*"))


@pytest.mark.parametrize("limit", [None, 0, 1, 2])
def test_the_files_are_stocks(tmp_path, limit):
    found = []
    for name in ("plain", "protected"):
        folder = tmp_path / name
        last = Job(folder, limit=limit).save(1, 2, 3, plainly=name == "plain")
        files = [path for path in folder.rglob("*") if path.name != ".surefoot-seal"]
        found.append([last.relative_to(folder), *sorted(p.relative_to(folder) for p in files)])
    assert found[0] == found[1]
    assert (last / ".surefoot-seal").exists()


def test_a_file_that_the_script_saves_again_by_itself_is_no_damage(tmp_path):
    job, folder = Job(tmp_path, numbered=False), tmp_path / "state"
    job.save(1, folder=folder)
    job.model.weight.data[:] = job.optimizer.param_groups[0]["lr"] = 2
    job.accelerator.save_model(job.model, folder)
    with open(folder / "optimizer.bin", "wb") as file:
        torch.save(job.optimizer.state_dict(), file)
    assert Job(tmp_path, numbered=False).load(folder) == 2


@pytest.mark.parametrize("numbered", [True, False])
def test_a_save_that_fails_leaves_the_one_before(tmp_path, numbered):
    job, folder = Job(tmp_path, numbered, limit=1), None if numbered else tmp_path / "state"
    job.save(1, folder=folder)
    job.fail_after_the_model()
    with pytest.raises(ZeroDivisionError):
        job.save(2, folder=folder)
    assert job.project.automatic_checkpoint_naming == numbered
    assert job.load(folder) == Job(tmp_path, numbered).load(folder) == 1


@pytest.mark.parametrize("sets_the_number", [True, False])
@pytest.mark.parametrize("plainly", [True, False])
def test_it_passes_over_a_bad_folder_and_goes_on_saving(tmp_path, said, plainly, sets_the_number):
    Job(tmp_path).save(1, 2, 3, plainly=plainly)
    bad = tmp_path / "checkpoints/checkpoint_2"
    os.remove(bad / "optimizer.bin") if plainly else flip(bad / "model.safetensors")
    if plainly:
        os.remove(bad / "random_states_0.pkl")
    job = Job(tmp_path)
    assert job.load() == 2 and "checkpoint_2" in said()
    if sets_the_number:
        job.project.iteration = 2
    job.save(4, 5)
    assert numbers(tmp_path) == [0, 1, 2, 3, 4][: 5 - sets_the_number]
    assert Job(tmp_path).load() == 5


def test_a_full_disk_spares_the_earlier_save(tmp_path):
    with mounts.mounted(tmp_path / "disk") as disk:
        (job := Job(disk, limit=1)).save(1)
        job.optimizer.param_groups[0]["ballast"] = torch.zeros(3_000_000)
        with pytest.raises(surefoot.SaveError, match="full") as caught:
            job.save(2)
        assert isinstance(caught.value, RuntimeError)
        assert Job(disk).load() == 1 and numbers(disk) == [0]


@pytest.mark.parametrize("limit", [2, 3])
def test_a_disk_with_room_for_just_the_folders_that_are_kept_is_enough(tmp_path, limit):
    with mounts.mounted(tmp_path / "disk", options=f"size={limit * 1_000_000 + 500_000}") as disk:
        job = Job(disk, limit=limit)
        job.optimizer.param_groups[0]["ballast"] = torch.zeros(250_000)
        job.save(1, 2, 3, 4, 5)
        assert Job(disk).load() == 5 and numbers(disk) == [2, 3, 4][-limit:]


def test_room_is_made_for_a_save_that_is_larger_than_the_last(tmp_path):
    with mounts.mounted(tmp_path / "disk", options="size=4500000") as disk:
        job = Job(disk, limit=2)
        job.optimizer.param_groups[0]["ballast"] = torch.zeros(250_000)
        job.save(1, 2)
        job.optimizer.param_groups[0]["ballast"] = torch.zeros(750_000)
        job.save(3)
        assert Job(disk).load() == 3 and numbers(disk) == [1, 2]


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_the_last_finite_folder_outlives_pruning_until_a_later_one_is_finite(
    tmp_path, said, safe_serialization
):
    job = Job(tmp_path, limit=1)
    job.model.register_buffer("mask", torch.tensor(-torch.inf))
    job.accelerator.prepare(torch.nn.Linear(1, 1))  # Its tensors have the same names.

    def save(*values):
        for value in values:
            job.model.weight.data[:] = job.optimizer.param_groups[0]["lr"] = value
            job.accelerator.save_state(safe_serialization=safe_serialization)

    save(1, 2)
    assert not spared(tmp_path)
    save(torch.nan, torch.inf, torch.nan)
    assert (numbers(tmp_path), spared(tmp_path)) == ([4], ["checkpoint_1"])
    assert said().count("inf or NaN") == 1
    assert job.load(tmp_path / SPARED / "checkpoint_1") == 2
    save(3)
    assert (numbers(tmp_path), spared(tmp_path)) == ([5], [])
    assert os.listdir(tmp_path) == ["checkpoints"]


def test_what_is_spared_stays_on_the_disk_of_the_numbered_folders(tmp_path):
    with mounts.mounted(tmp_path / "checkpoints") as disk:
        Job(tmp_path, limit=1).save(1, torch.nan)
        assert Job(tmp_path).load(disk / ".surefoot-aside/spared/checkpoint_0") == 1


def test_the_last_finite_folder_outlives_a_save_under_its_own_number(tmp_path):
    Job(tmp_path, limit=1).save(1)
    (job := Job(tmp_path, limit=1)).load()
    job.save(torch.nan, torch.nan)
    assert Job(tmp_path).load(tmp_path / SPARED / "checkpoint_0") == 1


@pytest.mark.parametrize("resumes", [True, False])
def test_the_furthest_folder_is_spared_only_from_a_run_that_starts_over(tmp_path, resumes):
    Job(tmp_path, limit=1).save(1, 2, 3)
    job = Job(tmp_path, limit=1)
    if resumes:
        job.load()
    job.save(4, 5)
    assert spared(tmp_path) == ([] if resumes else ["checkpoint_2"])
    type(job.accelerator).load_state.__wrapped__(job.accelerator)  # as without protection
    assert job.optimizer.param_groups[0]["lr"] == 5
    job.save(6)
    assert (numbers(tmp_path), spared(tmp_path)) == ([2], [])


def test_a_damaged_folder_does_not_count_towards_the_limit(tmp_path):
    job = Job(tmp_path, limit=2)
    job.save(1, 2)
    flip(tmp_path / "checkpoints/checkpoint_1/model.safetensors")
    job.save(3)
    assert numbers(tmp_path) == [0, 1, 2]
    job.save(4)
    assert numbers(tmp_path) == [2, 3]


def test_a_new_run_is_refused_a_folder_that_exists_unless_it_would_be_pruned(tmp_path):
    Job(tmp_path).save(1, 2)
    with pytest.raises(ValueError, match="already exists"):
        Job(tmp_path, limit=3).save(3)
    Job(tmp_path, limit=1).save(4)
    assert (numbers(tmp_path), Job(tmp_path).load()) == ([0], 4)
    assert spared(tmp_path) == ["checkpoint_1"]


def test_saving_below_a_higher_number_draws_a_warning(tmp_path, said):
    Job(tmp_path, limit=2).save(1, 2, 3)
    Job(tmp_path, limit=2).save(4)
    assert "lower numbers than" in said() and "checkpoint_2" in said()


def test_with_none_that_verifies_it_raises(tmp_path):
    flip(Job(tmp_path).save(1) / "model.safetensors")
    with pytest.raises(surefoot.DamagedError, match="No checkpoint verifies") as caught:
        Job(tmp_path).load()
    assert isinstance(caught.value, RuntimeError)


def test_a_named_folder_is_never_substituted(tmp_path):
    job = Job(tmp_path, numbered=False)
    for step in (9, 10, 11):
        job.save(step, folder=tmp_path / f"step_{step}")
    flip(tmp_path / "step_11/model.safetensors")
    with pytest.raises(surefoot.DamagedError, match=r"step_11.*newest.*step_10"):
        job.load(tmp_path / "step_11")
    with pytest.raises(ValueError, match="does not exist"):
        job.load(tmp_path / "step_12")


def test_logs_in_the_folder_are_left_alone_and_a_hooks_files_are_sealed(tmp_path):
    job, log = Job(tmp_path, numbered=False), tmp_path / "log.jsonl"

    def hook(_models, _weights, folder):
        os.makedirs(f"{folder}/ema", exist_ok=True)
        torch.save(job.model.weight, f"{folder}/ema/weights.pt")
        if log.exists():
            with log.open("a") as file:
                file.write("1\n")

    job.accelerator.register_save_state_pre_hook(hook)
    job.save(1, folder=tmp_path)
    log.write_text("0\n")
    job.save(2, folder=tmp_path)
    job.fail_after_the_model()
    with pytest.raises(ZeroDivisionError):
        job.save(3, folder=tmp_path)
    assert job.load(tmp_path) == torch.load(tmp_path / "ema/weights.pt")[0, 0] == 2
    assert log.read_text() == "0\n1\n1\n"


def save(step, folder, how=dcp.save, size=400_000, **options):
    state = {"w": torch.full([size], float(step))}
    return how(state, storage_writer=dcp.FileSystemWriter(folder, **options))


def load(folder, size=400_000):
    dcp.load(state := {"w": torch.zeros(size)}, checkpoint_id=folder)
    [step] = state["w"].unique().tolist()
    return step


def test_dcp_saves_twice_to_one_folder_blocking_or_not(tmp_path):
    save(1, tmp_path)
    save(2, tmp_path, dcp.async_save).result()
    assert load(tmp_path) == 2
    assert sorted(os.listdir(tmp_path)) == [".metadata", ".surefoot-seal", "__0_0.distcp"]
    with pytest.raises(dcp.CheckpointException, match="already exists"):
        save(3, tmp_path, overwrite=False)
    assert load(tmp_path) == 2


def test_dcp_on_a_full_disk_spares_the_earlier_save(tmp_path):
    with mounts.mounted(tmp_path / "disk") as disk:
        save(1, disk / "state")
        with pytest.raises(dcp.CheckpointException) as caught:
            save(2, disk / "state", size=3_000_000)
        assert load(disk / "state") == 1
        assert isinstance(caught.value, surefoot.SaveError) and "full" in str(caught.value)


@pytest.mark.parametrize("sealed", [True, False])
def test_dcp_names_the_newest_good_folder_beside_a_damaged_one(tmp_path, sealed):
    for step in (1, 2):
        save(step, tmp_path / f"step-{step}")
    flip(tmp_path / "step-2/__0_0.distcp")
    if not sealed:
        os.remove(tmp_path / "step-2/.surefoot-seal")
    with pytest.raises(dcp.CheckpointException, match=r"step-2.*newest.*step-1") as caught:
        load(tmp_path / "step-2")
    assert isinstance(caught.value, surefoot.DamagedError) and caught.value.failures


def test_dcp_within_another_set_is_sealed_and_undone_with_it(tmp_path):
    job, inner = Job(tmp_path, numbered=False), tmp_path / "state/pytorch_model_fsdp_0"
    job.accelerator.register_save_state_pre_hook(lambda *_: save(job.model.weight[0, 0], inner))
    job.save(1, folder=inner.parent)
    job.fail_after_the_model()
    with pytest.raises(ZeroDivisionError):
        job.save(2, folder=inner.parent)
    assert load(inner) == job.load(inner.parent) == 1
    shutil.rmtree(inner)
    with pytest.raises(surefoot.DamagedError, match="missing"):
        job.load(inner.parent)
