"""`Trainable` leaves out a frozen base, and a checkpoint then loads only onto that base."""

import copy

import pytest
from support.commands import command  # noqa: F401
from support.runs import warnings_in
from support.workers import on_threads

import surefoot

torch = pytest.importorskip("torch")


def adapted(base_seed=0):
    """A frozen base of 4 MB, with a small head and statistics that training changes."""
    generator = torch.Generator().manual_seed(base_seed)
    base = torch.nn.Linear(1000, 1000).requires_grad_(False)
    for parameter in base.parameters():
        parameter.normal_(generator=generator)
    return torch.nn.Sequential(base, torch.nn.BatchNorm1d(1000), torch.nn.Linear(1000, 2))


def save(folder, model, change=lambda: None, **more):
    state = {"model": surefoot.Trainable(model), **more}
    with surefoot.Run(folder) as run:
        run.resume(state)
        model(torch.rand(3, 1000))
        change()
        return run.save(1, state).result()


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [surefoot.Trainable, lambda m: m, lambda m: m.state_dict()])
def test_a_frozen_base_is_left_out(tmp_path, wrap):
    save(tmp_path, model := adapted())
    assert sum(path.stat().st_size for path in tmp_path.glob("ckpt*")) < 30_000
    assert (
        b'"format":2' in next(tmp_path.glob("*.index")).read_bytes()
    )  # Earlier releases refuse it.
    target = {"model": wrap(new := adapted())}
    with surefoot.Run(tmp_path) as run:
        assert run.resume(dict(target))[0]["model"] is target["model"]
    assert_same(new, model)


def test_another_base_is_refused_with_nothing_assigned(tmp_path):
    save(tmp_path, adapted())
    other = adapted()
    state = {"model": surefoot.Trainable(other)}
    other[0].weight.data[777, 555] += 1  # What counts is the base as it is now.
    before = copy.deepcopy(other)
    with surefoot.Run(tmp_path) as run, pytest.raises(surefoot.MismatchError, match=r"0\.weight"):
        run.resume(state)
    assert_same(other, before)
    for target in (adapted().half(), adapted().to("meta"), {}):
        with pytest.raises(surefoot.MismatchError, match="frozen"):
            surefoot.load(tmp_path, {"model": target})


def test_without_strict_what_was_trained_loads_onto_another_base(tmp_path, caplog):
    model, other = adapted(), adapted(1)
    optimizer, fresh = (torch.optim.Adam(each.parameters()) for each in (model, other))
    model(torch.rand(3, 1000)).sum().backward()
    save(tmp_path, model, optimizer.step, optimizer=optimizer)
    surefoot.load(tmp_path, {"model": other, "optimizer": fresh}, strict=False)
    assert "0.weight" in warnings_in(caplog)[-1]
    assert_same(other[0], adapted(1)[0])
    assert_same(other[1:], model[1:])
    torch.testing.assert_close(fresh.state_dict()["state"], optimizer.state_dict()["state"])


def test_a_frozen_weight_that_has_changed_is_saved_from_then_on(tmp_path):
    """A teacher or a moving average needs no gradient, and is written through `.data`."""
    model = adapted()
    save(tmp_path, model, lambda: model[0].weight.data[777, 555].add_(1))
    saved = save(tmp_path, resumed := adapted())
    assert "model/0.weight" in saved.tensors
    assert "model/0.bias" not in saved.tensors
    assert_same(resumed[0], model[0])


def test_a_parameter_that_was_or_is_being_trained_is_saved_even_if_unchanged(tmp_path):
    model = adapted()

    def swap():
        model[0].bias.requires_grad_(True)
        model[2].requires_grad_(False)

    stored = save(tmp_path, model, swap).tensors
    assert {f"model/{key}" for key in model.state_dict()} - set(stored) == {"model/0.weight"}


def test_only_the_object_that_was_given_to_resume_leaves_anything_out(tmp_path, caplog):
    model = adapted()
    given = [{"deep": surefoot.PerWorker(surefoot.Trainable(model))}]
    with surefoot.Run(tmp_path) as run:
        run.resume(given)
        for step in (1, 2):
            assert "0.weight" in run.save(step, surefoot.Trainable(model)).result().tensors
        assert not any("0.weight" in name for name in run.save(3, given).result().tensors)
    assert sum("not given to resume" in text for text in warnings_in(caplog)) == 1
    with pytest.raises(TypeError, match="PyTorch module"):
        surefoot.Trainable(model.state_dict())


def test_a_load_with_no_target_says_what_it_lacks(tmp_path, caplog):
    saved = save(tmp_path, model := adapted())
    for target in (None, {"model": None}):
        caplog.clear()
        assert list(saved.load(target)["model"]) == list(model.state_dict())[2:]
        assert "without 2 frozen tensors" in warnings_in(caplog)[0]
    saved.load({"net": (new := adapted())}, rename={"model": "net"})
    assert_same(new, model)


def test_each_worker_needs_the_base_that_it_had(tmp_path):
    def resume(seeds):
        def work(rank):
            state = surefoot.Trainable(adapted(seeds[rank]))
            with surefoot.Run(tmp_path, distributed=True) as run:
                _, step = run.resume(state)
                assert not any("0.weight" in n for n in run.save(step + 1, state).result().tensors)
            return step

        return on_threads(2, work)

    assert resume([0, 1]) == [0, 0]
    assert resume([0, 1]) == [1, 1]
    with pytest.raises(surefoot.MismatchError, match=r"0\.weight"):
        resume([1, 0])


def test_the_commands_know_what_was_left_out(tmp_path, command):  # noqa: F811
    first, same, other, whole = (tmp_path / name for name in "abcd")
    save(first, model := adapted())
    save(same, adapted())
    save(other, adapted(1))
    with surefoot.Run(whole) as run:
        run.save(1, {"model": model})
    assert "Left out 2 frozen tensors of 1,001,000 elements" in command("show", first).out
    assert list(command("show", first, "--json").json["frozen"]) == [
        "model/0.weight",
        "model/0.bias",
    ]
    command("verify", first)
    command("diff", first, whole)
    for second, expected in ((same, []), (other, ["changed"] * 2)):
        changes = command("diff", first, second, "--json", status=1).json["tensors"]
        assert [each["change"] for each in changes if "/0." in each["name"]] == expected
    for arguments in (["w.npz"], ["folder"], ["w.safetensors", "--only", "model"]):
        outcome = command("export", first, tmp_path / arguments[0], *arguments[1:], status=1)
        assert "without 2 frozen tensors" in " ".join(outcome.err.split())
        assert not (tmp_path / arguments[0]).exists()
    command("export", first, tmp_path / "head.npz", "--only", "model/2")


def test_a_mirror_resumes_onto_the_same_base(tmp_path):
    models = adapted(), adapted()
    for number, model in enumerate(models):
        with surefoot.Run(tmp_path / str(number), mirror=tmp_path / "mirror") as run:
            state, step = run.resume(surefoot.Trainable(model))
            assert step == number
            run.save(step + 1, state)
    assert_same(*models)
