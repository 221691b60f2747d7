"""Accelerate, `torch.distributed.checkpoint` and Lightning when killed, and with several ranks."""

import os
import socket
import sys
import textwrap
from pathlib import Path

import pytest
from support import mounts, real_mounts
from support.forking import having_imported

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the scripts fork")

PRELUDE = """
import gc; gc.freeze()  # Collecting what it has inherited would be most of a fork's work.
import os, pathlib, resource, signal, sys, warnings
import accelerate, pytest, surefoot, torch
import torch.distributed as dist, torch.distributed.checkpoint as dcp
from support import runs
from support import background, failpoints

surefoot.protect()
warnings.simplefilter("ignore")
os.chdir(sys.argv[1])
rank = int(os.environ.get("RANK", 0))

def dies(work, by=signal.SIGKILL):
    if not (pid := os.fork()):
        work()
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -by

def flip(path):
    dist.barrier()
    if rank == 0:
        runs.flip(pathlib.Path(path), os.path.getsize(path) // 2)
    dist.barrier()

class Job:
    def __init__(self, numbered, limit=1, hooked=False):
        project = accelerate.utils.ProjectConfiguration(
            "out", automatic_checkpoint_naming=numbered, total_limit=limit)
        self.accelerator = accelerate.Accelerator(project_config=project, cpu=True)
        self.folder = None if numbered else "out/state"
        self.model = torch.nn.Linear(1000, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0)
        self.accelerator.prepare(self.model, self.optimizer)
        if hooked:  # Then it has to be written in place.
            self.accelerator.register_save_state_pre_hook(lambda *_: None)

    def save(self, step, die=False):
        self.model.weight.data[:] = self.optimizer.param_groups[0]["lr"] = step
        torch.manual_seed(10 * step + rank)
        if die:  # after the model is written
            self.optimizer.register_state_dict_pre_hook(lambda _: os.kill(os.getpid(), 9))
        self.accelerator.save_state(self.folder)

    def load(self):
        self.accelerator.load_state(self.folder)
        [step] = {self.model.weight[0, 0].item(), self.optimizer.param_groups[0]["lr"]}
        return step
"""


@pytest.fixture(scope="module")
def launch():
    modules = ("pytest", "accelerate", "torch.distributed.checkpoint", "lightning")
    modules += ("support.runs", "support.warm")
    with having_imported(*modules, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo") as launch:
        yield launch


@pytest.fixture
def run(launch, tmp_path):
    def run(code, ranks=1):
        script = tmp_path / "script.py"
        script.write_text(PRELUDE + textwrap.dedent(code))
        with socket.create_server(("127.0.0.1", 0)) as server:
            job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
        job |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        places = [job | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(ranks)]
        return launch([[script, tmp_path]] * ranks, places if ranks > 1 else None)

    return run


@pytest.mark.parametrize("hooked", [True, False])
@pytest.mark.parametrize("numbered", [True, False])
def test_accelerate_never_loads_a_new_model_with_an_old_optimizer(run, numbered, hooked):
    run(f"""
        def train():
            (job := Job({numbered}, hooked={hooked})).save(1)
            job.save(2, die=True)
        dies(train)
        assert (job := Job({numbered})).load() == 1
        job.save(3)
        assert Job({numbered}).load() == 3
    """)


def test_a_killed_first_save_is_out_of_the_scripts_sight_and_nothing_else_is(run):
    run("""
        dies(lambda: Job(False).save(1, die=True))
        assert os.listdir("out") == [] and not os.path.exists("out/state")

        dies(lambda: Job(False, hooked=True).save(1, die=True))
        job = Job(False, hooked=True)
        assert os.listdir("out") == [] and os.path.exists("out/state/model.safetensors")
        job.save(2)
        assert os.listdir("out") == ["state"] and job.load() == 2

        dies(lambda: Job(True, hooked=True).save(1, die=True))
        os.mkdir("out/checkpoints/checkpoint_7")
        Job(True)
        assert os.listdir("out/checkpoints") == []
    """)


@pytest.mark.parametrize("numbered", [True, False])
def test_a_save_that_is_killed_just_before_its_seal_counts(run, numbered):
    run(f"""
        def train():
            job = Job({numbered}, hooked=True)
            job.save(1)
            def die_at_the_seal(event, arguments):
                if event == "os.rename" and str(arguments[1]).endswith(".surefoot-seal"):
                    os.kill(os.getpid(), 9)
            sys.addaudithook(die_at_the_seal)
            job.save(2)
        dies(train)
        assert (job := Job({numbered}, hooked=True)).load() == 2
        job.save(3)
        with background.listing_as_others_do():
            assert [path.name for path in pathlib.Path("out").rglob(".*")] == [".surefoot-seal"]
    """)


@pytest.mark.parametrize("hooked", [True, False])
def test_a_reader_on_another_host_does_no_harm_to_a_writer_that_is_suspended(run, hooked):
    run(f"""
        from support.clock import set_waits

        if not (writer := os.fork()):
            (job := Job(False, hooked={hooked})).save(1)
            job.optimizer.register_state_dict_pre_hook(
                lambda _: os.kill(os.getpid(), signal.SIGSTOP)
            )
            job.save(2)
            os._exit(0)
        os.waitpid(writer, os.WUNTRACED)
        failpoints.replace("host name", lambda: "evaluator")
        set_waits(ABANDONED=0)
        try:
            assert Job(False).load() == 1
        finally:
            os.kill(writer, signal.SIGCONT)
        assert os.waitpid(writer, 0)[1] == 0 and Job(False).load() == 2
    """)


@pytest.mark.parametrize("hooked", [True, False])
def test_what_plain_python_has_saved_after_a_kill_is_loaded_from_a_copy_too(run, hooked):
    run(f"""
        def train():
            (job := Job(False, hooked={hooked})).save(1)
            job.save(2, die=True)
        dies(train)
        job = Job(False)
        job.model.weight.data[:] = job.optimizer.param_groups[0]["lr"] = 3
        type(job.accelerator).save_state.__wrapped__(job.accelerator, "out/state")
        os.system("cp -r out copy && rm -r out && mv copy out")
        assert Job(False).load() == 3
    """)


def test_a_kill_just_after_a_distributed_checkpoint_is_complete_stops_no_restart(run):
    run("""
        class Writer(dcp.FileSystemWriter):
            def finish(self, *args, **kwargs):
                super().finish(*args, **kwargs)
                os.kill(os.getpid(), 9)
        dcp.save(dict(step=torch.ones(1)), checkpoint_id="out/step-1")
        dies(lambda: dcp.save(dict(step=torch.zeros(1)), storage_writer=Writer("out/step-2")))
        dcp.load(state := dict(step=torch.zeros(1)), checkpoint_id="out/" + max(os.listdir("out")))
        assert state["step"] == 1
    """)


@pytest.mark.parametrize("save", ["dcp.save({})", "dcp.async_save({}).result()"])
def test_a_kill_while_dcp_saves_again_leaves_the_earlier_save(run, save):
    run(f"""
        def train():
            for step in (1, 2):
                if step == 2:  # The process dies partway through the shard.
                    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
                state = dict(w=torch.full([400_000], step))
                {save.format("state, checkpoint_id='sharded'")}
        dies(train, signal.SIGXFSZ)
        dcp.load(state := dict(w=torch.full([400_000], 0)), checkpoint_id="sharded")
        assert state["w"].unique().tolist() == [1]
    """)


def test_accelerates_ranks_take_the_same_set(run):
    run(
        """
        job = Job(True, limit=2)
        for step in (1, 2, 3):
            job.save(step)
        assert sorted(os.listdir("out/checkpoints")) == ["checkpoint_1", "checkpoint_2"]
        flip("out/checkpoints/checkpoint_2/random_states_1.pkl")
        assert job.load() == 2 and torch.initial_seed() == 20 + rank
        job.model.bias.data[:] = torch.nan
        for step in (3, 4, 5):
            job.save(step)
        assert os.listdir("out/.surefoot-aside/spared/checkpoints") == ["checkpoint_1"]

        job = Job(False)
        for step in (4, 5):
            job.save(step)
        assert job.load() == 5 and torch.initial_seed() == 50 + rank
        flip("out/state/random_states_1.pkl")
        with pytest.raises(surefoot.DamagedError, match="random_states_1"):
            job.load()
        """,
        ranks=2,
    )


def test_accelerate_on_one_rank_alone_or_on_one_that_is_late(run):
    run(
        """
        from support.clock import set_waits

        job = Job(False)
        job.save(1)
        set_waits(RANKS=0.1)
        for late in (0, 1):
            for turn in (1 - late, late):
                if rank == turn:
                    job.save(2 + late)
                dist.barrier()
            assert job.load() == 2 + late and torch.initial_seed() == 20 + 10 * late + rank
            dist.barrier()
        if rank == 0:
            job.save(4)
            assert job.load() == 4
        dist.barrier()
        """,
        ranks=2,
    )


def test_dcps_ranks_save_fail_and_load_together(run):
    run(
        """
        dist.init_process_group("gloo")
        def state(step):
            return {f"w{rank}": torch.full([400_000], step)}
        def load():
            dcp.load(loaded := state(0), checkpoint_id="sharded")
            return loaded[f"w{rank}"].unique().tolist()

        dcp.save(state(1), checkpoint_id="sharded")
        dcp.async_save(state(2), checkpoint_id="sharded").result()
        with pytest.raises(dcp.CheckpointException):
            unpicklable = {"f": lambda: 0} if rank else {}
            dcp.save(state(3) | unpicklable, checkpoint_id="sharded")
        assert not os.path.exists("sharded/.surefoot-unsealed") and load() == [2]
        flip("sharded/__1_0.distcp")
        with pytest.raises(surefoot.DamagedError, match="__1_0"):
            load()
        """,
        ranks=2,
    )


def test_each_rank_checksums_its_own_shard_and_the_ranks_share_the_check(run):
    run(
        """
        dist.init_process_group("gloo")
        state, opened, shard = {f"w{rank}": torch.ones(4_000_000)}, [], 16_000_000
        sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))

        def reading(work):
            before = runs.bytes_read()
            work(state, checkpoint_id="sharded")
            return (runs.bytes_read() - before) / shard

        dcp.save(state, checkpoint_id="warm-up"), dcp.load(state, checkpoint_id="warm-up")
        opened.clear()
        assert 1 <= reading(dcp.save) < 1.3
        assert sum(name.endswith(".distcp") for name in opened) <= 4
        assert 2 <= reading(dcp.load) < 2.3  # Its share of the check, and then the load itself.
        """,
        ranks=2,
    )


def test_two_hosts_that_save_over_one_folder_leave_the_shards_of_one_step(run, tmp_path):
    with real_mounts.served("sshfs", tmp_path) as server:
        paths = [str(server.mount().path / "last") for _ in range(2)]
        run(
            f"""
            dist.init_process_group("gloo")
            failpoints.replace("host name", lambda: f"host {{rank}}")
            for step in (1, 2, 3):
                state = {{f"w{{rank}}": torch.full([400_000], step)}}
                dcp.save(state, checkpoint_id={paths}[rank])
            state = dict(w0=torch.full([400_000], 0), w1=torch.full([400_000], 0))
            dcp.load(state, checkpoint_id={str(server.backing / "last")!r})
            assert [shard[-1] for shard in state.values()] == [3, 3]
            """,
            ranks=2,
        )
        assert "__1_0.distcp" in (server.backing / "last/.surefoot-seal").read_text()


def test_lightnings_ranks_fall_back_alike(run):
    run(
        """
        import lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.w = torch.nn.Parameter(torch.ones(5000))
            def training_step(self, batch, _):
                return (self.w * batch).square().mean()
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        def fit(epochs):
            saver = lightning.pytorch.callbacks.ModelCheckpoint(
                "out", "{step}", save_last="link", save_top_k=-1)
            trainer = lightning.Trainer(
                max_epochs=epochs, callbacks=[saver], logger=False, enable_progress_bar=False,
                accelerator="cpu", devices=2, strategy="ddp")
            trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(2, 1)), ckpt_path="last")
            return trainer.ckpt_path

        fit(2)
        flip("out/step=2.ckpt")
        assert os.path.basename(fit(3)) == "step=1.ckpt"
        flip("out/step=1.ckpt"), flip("out/step=2-v1.ckpt"), flip("out/step=3.ckpt")
        with pytest.raises(surefoot.DamagedError, match="No checkpoint"):
            fit(4)
        """,
        ranks=2,
    )


def campaign(launch, tmp_path, *flags):
    """A very short run of benchmarks/faults/unchanged.py. It has imports in common with these."""
    script = tmp_path / "campaign.py"
    script.write_text(
        f"import gc, sys; gc.freeze(); sys.path.append({str(Path(__file__).parents[2])!r})\n"
        "from benchmarks.faults.unchanged import main; sys.exit(main())"
    )
    output = launch([[script, *flags]], [{"TMPDIR": os.fspath(tmp_path)}])
    return [line.partition(": ")[2] for line in output.splitlines() if ": " in line]


def test_killed_scripts_end_with_the_weights_of_an_unbroken_run(launch, tmp_path):
    flags = "--modes=protected", "--kills=2", "--cuts=0"
    assert campaign(launch, tmp_path, *flags) == ["2 resumed"] * 5


def test_a_power_cut_costs_a_plain_script_its_work_and_a_protected_one_nothing(launch, tmp_path):
    with mounts.mounted(tmp_path / "probe", image=tmp_path / "probe.img"):
        pass  # It skips where nothing can be mounted.
    plain, protected = campaign(launch, tmp_path, "--scripts=accelerate", "--kills=0", "--cuts=2")
    assert plain != protected == "2 resumed"
