"""PyTorch's objects, loaded from other libraries' files, in part, or under other names."""

import argparse
import copy
from collections import OrderedDict

import pytest
from support.states import Holder, checkpoint_of

import surefoot

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")
nn, optim, schedules = torch.nn, torch.optim, torch.optim.lr_scheduler


def network(seed, outputs=2, head="head"):
    torch.manual_seed(seed)
    parts = {"body": nn.Linear(3, 4), "norm": nn.BatchNorm1d(4), head: nn.Linear(4, outputs)}
    return nn.Sequential(OrderedDict(parts))


def training(model, steps=0, kind=optim.AdamW, schedule=schedules.CosineAnnealingLR):
    optimizer = kind(model.parameters(), lr=0.1)
    state = {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer, 9)}
    return train({**state, "scaler": torch.amp.GradScaler("cpu", growth_interval=2)}, steps)


def train(state, steps):
    model, optimizer, scheduler, scaler = state.values()
    for step in range(steps):
        batch = torch.arange(12.0).reshape(4, 3).add(step).sin().to(next(model.parameters()))
        optimizer.zero_grad()
        scaler.scale(model(batch).square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    return state


def dicts(state):
    return {name: part.state_dict() for name, part in state.items()}


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def assert_go_on_alike(old, new):
    assert_same(train(old, 3)["model"], train(new, 3)["model"])
    assert old["scaler"].get_scale() == new["scaler"].get_scale()


@pytest.fixture(params=["surefoot", "torch.save"])
def saved(request, tmp_path):
    def save(state):
        if request.param == "surefoot":
            return checkpoint_of(state).path
        torch.save(dicts(state), tmp_path / "last.pt")
        return tmp_path / "last.pt"

    return save


@pytest.mark.parametrize(
    ("kind", "schedule"),
    [
        (optim.AdamW, schedules.CosineAnnealingLR),
        (optim.NAdam, lambda o, n: schedules.MultiStepLR(o, [2, 4])),
        (optim.RMSprop, lambda o, n: schedules.LambdaLR(o, lambda step: 0.9**step)),
        (optim.SGD, lambda o, n: schedules.OneCycleLR(o, 0.1, n)),
        (optim.Adafactor, schedules.StepLR),
    ],
)
def test_torch_save_resumes_exactly(tmp_path, kind, schedule):
    old, new = training(network(1), 3, kind, schedule), training(network(2), 0, kind, schedule)
    torch.save({**dicts(old), "step": 3, "args": argparse.Namespace(a=1)}, tmp_path / "last.pt")
    with surefoot.Run(tmp_path / "run") as run:
        assert run.resume(new, tmp_path / "last.pt") == (new, 3)
    assert_go_on_alike(old, new)


def test_lightning_layout_resumes_with_the_rename_that_is_suggested(tmp_path):
    old, new = training(network(1), 3), training(network(2))
    model, optimizer, scheduler, scaler = dicts(old).values()
    model = OrderedDict((f"net.{key}", value) for key, value in model.items())
    layout = {"state_dict": model, "optimizer_states": [optimizer], "lr_schedulers": [scheduler]}
    torch.save({**layout, "scaler": scaler, "global_step": 3, "epoch": 0}, tmp_path / "x.ckpt")
    rename = {
        "state_dict/net.": "model/",
        "optimizer_states/0": "optimizer",
        "lr_schedulers/0": "scheduler",
    }
    with surefoot.Run(tmp_path / "run") as run:
        with pytest.raises(surefoot.MismatchError) as caught:
            run.resume(new, tmp_path / "x.ckpt")
        assert f"rename={rename}" in caught.value.remedy
        assert run.resume(new, tmp_path / "x.ckpt", rename=rename)[1] == 3
    assert_go_on_alike(old, new)


def test_tied_weights_that_were_stored_once_load(tmp_path):
    def tied(tie=True):
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
        if tie:
            model[1].weight = model[0].weight
        return model

    old, path = tied(), tmp_path / "model.safetensors"
    safetensors.save_model(old, path)
    new = surefoot.load(path, tied())
    assert_same(old, new)
    assert new[0].weight is new[1].weight
    with pytest.raises(surefoot.MismatchError, match="weight': not in the checkpoint"):
        surefoot.load(path, tied(tie=False))


def test_a_wrapped_state_dict_is_renamed_with_its_metadata(tmp_path):
    old, path = training(network(1), 1)["model"], tmp_path / "x.pt"
    torch.save({"model_state_dict": nn.DataParallel(old).state_dict()}, path)
    rename = {"model_state_dict": "model", "module.": ""}
    assert_same(old, surefoot.load(path, {"model": network(2)}, rename=rename)["model"])
    assert surefoot.load(path, rename=rename)["model"]._metadata == old.state_dict()._metadata
    torch.save(old.state_dict(), path)
    outer = nn.ModuleDict({"module": network(2)})
    assert_same(old, surefoot.load(path, outer, rename={"": "module."})["module"])


def test_our_own_checkpoint_of_a_wrapped_model_has_no_prefix_to_remove():
    old, new = nn.DataParallel(network(1)), network(2)
    checkpoint_of({"model": old}).load({"model": new}, rename={"module.": ""})
    assert_same(old.module, new)


@pytest.mark.parametrize("change", [{"outputs": 9}, {"head": "other"}])
def test_a_new_head_is_left_and_so_is_the_whole_optimizer(saved, change, caplog):
    old, new = training(network(1), 2), training(network(2, **change))
    head, path = copy.deepcopy(new["model"][2]), saved(old)
    with pytest.raises(surefoot.MismatchError):
        surefoot.load(path, new)
    surefoot.load(path, new, strict=False)
    assert_same(old["model"][:2], new["model"][:2])
    assert_same(head, new["model"][2])
    assert not new["optimizer"].state and new["optimizer"].param_groups[0]["lr"] == 0.1
    assert "'optimizer': none of it was loaded" in caplog.text


def test_moments_are_not_given_to_parameters_that_changed_places(saved, request):
    def state(order, steps):
        return training(nn.Sequential(OrderedDict((k, nn.Linear(3, 3)) for k in order)), steps)

    old, new = state("ab", 1), state("ba", 0)
    surefoot.load(saved(old), new, strict=False)
    assert_same(old["model"].a, new["model"].a)
    if request.node.callspec.params["saved"] == "surefoot":  # Only its files have the names.
        was, now = (each["optimizer"].state[each["model"].a.weight] for each in (old, new))
        assert torch.equal(was["exp_avg"], now["exp_avg"])
    else:
        assert not new["optimizer"].state


def test_an_entry_that_was_gained_does_not_cost_the_optimizer(saved):
    old, new = training(network(1), 2), training(network(2, head="renamed"))
    into = {**new, "ema": network(3)}
    surefoot.load(saved(old), into, strict=False, rename={"head.": "renamed."})
    assert_same(train(old, 2)["model"].head, train(new, 2)["model"].renamed)


def test_another_precision_casts_weights_and_moments(saved):
    old, new = training(network(1), 2), training(network(2).double())
    surefoot.load(saved(old), new, strict=False)
    assert_same(copy.deepcopy(old["model"]).double(), new["model"])
    moments = [each["optimizer"].state[each["model"].body.weight]["exp_avg"] for each in (old, new)]
    torch.testing.assert_close(moments[0].double(), moments[1], rtol=0, atol=0)
    half = surefoot.load(saved(old), {"model": network(3).bfloat16()}, strict=False)["model"]
    assert_same(old["model"].bfloat16(), half)


@pytest.mark.parametrize(
    ("kinds", "outputs", "words"),
    [
        ((optim.Adam, optim.Adam), 9, "saved exp_avg float32"),
        ((optim.Adafactor, optim.Adafactor), 9, "saved row_var"),
        ((optim.Adam, optim.SGD), 2, "another kind of optimizer"),
    ],
)
def test_an_optimizer_with_no_record_of_its_parameters_is_checked(tmp_path, kinds, outputs, words):
    torch.save(dicts(training(network(1), 1, kinds[0])), tmp_path / "x.pt")
    optimizer = kinds[1](network(2, outputs).parameters())
    with pytest.raises(surefoot.MismatchError, match=words):
        surefoot.load(tmp_path / "x.pt", {"optimizer": optimizer})
    assert not optimizer.state


def test_another_kind_of_scheduler_is_refused(tmp_path):
    torch.save(dicts(training(network(1), 1, schedule=schedules.StepLR)), tmp_path / "x.pt")
    with pytest.raises(surefoot.MismatchError, match="another kind of scheduler"):
        surefoot.load(tmp_path / "x.pt", training(network(2)))


def test_a_lazy_head_that_was_not_saved_stays_lazy():
    old, new = network(1), network(2)
    new.append(nn.LazyLinear(3))
    checkpoint_of(old).load(new, strict=False)
    assert_same(old, new[:3])
    assert new(torch.ones(2, 3)).shape == (2, 3)


@pytest.mark.parametrize(
    "into",
    [
        {"holder": Holder(args=None, n=0)},
        {"holder": Holder(args={"lr": 0}, n=0)},
        {"holder": Holder(n=0)},
        {"holder": {}},
        {"args": Holder(lr=0)},
        {"args": 0},
    ],
)
def test_a_stand_in_is_never_handed_over_for_the_real_object(tmp_path, into):
    args = argparse.Namespace(lr=0.1)
    torch.save({"args": args, "holder": {"args": args, "n": 1}}, tmp_path / "x.pt")
    with pytest.raises(surefoot.MismatchError, match=r"pickled argparse\.Namespace"):
        surefoot.load(tmp_path / "x.pt", into)


def test_a_pickled_model_is_refused_and_a_stand_in_is_left_when_lenient(tmp_path):
    args = argparse.Namespace(lr=0.1)
    torch.save({"model": network(1), "holder": {"args": args, "n": 1}}, tmp_path / "x.pt")
    with pytest.raises(surefoot.MismatchError, match="pickled torch"):
        surefoot.load(tmp_path / "x.pt", {"model": network(2)})
    holder = Holder(args=None, n=0)
    torch.save({"args": args, "n": 1}, tmp_path / "y.pt")
    assert surefoot.load(tmp_path / "y.pt", holder, strict=False).state == {"args": None, "n": 1}
    assert surefoot.load(tmp_path / "y.pt", {"args": None})["args"]["lr"] == 0.1


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda m: torch.compile(m, backend="eager")])
def test_a_wrapped_model_takes_the_state_dict_of_one_that_was_wrapped_alike(tmp_path, wrap):
    old, new, path = network(1), network(2), tmp_path / "x.pt"
    torch.save(wrap(old).state_dict(), path)
    surefoot.load(path, wrap(new))
    assert_same(old, new)
    with pytest.raises(surefoot.MismatchError, match=r"rename=\{'(module|_orig_mod)\.': ''\}"):
        surefoot.load(path, new)


def test_a_prefix_may_be_added_for_a_wrapped_model(saved):
    old, new = network(1), network(2)
    surefoot.load(saved({"model": old}), {"model": nn.DataParallel(new)}, rename={"": "module."})
    assert_same(old, new)


class Learner:
    def __init__(self, state):
        self.parts = state

    def state_dict(self):
        return dicts(self.parts)

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


@pytest.mark.parametrize("change", [{}, {"outputs": 9}, {"head": "other"}])
def test_an_object_that_holds_an_optimizer_gets_no_wrong_moments(change):
    old, new = training(network(1), 2), training(network(2, **change))
    checkpoint_of({"learner": Learner(old)}).load({"learner": Learner(new)}, strict=False)
    assert_same(old["model"].body, new["model"].body)
    assert bool(new["optimizer"].state) == (not change)


def test_a_real_trainer_checkpoint_resumes_into_live_objects(tmp_path):
    transformers = pytest.importorskip("transformers")

    def language_model():
        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 4, "vocab_size": 9}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))

    def trainer():
        settings = {"max_steps": 4, "save_steps": 2, "use_cpu": True, "report_to": []}
        arguments = transformers.TrainingArguments(str(tmp_path / "out"), **settings)
        data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
        return transformers.Trainer(language_model(), arguments, train_dataset=data)

    old, new = trainer(), trainer()
    old.train()
    new.create_optimizer_and_scheduler(4)
    state = {"model": new.model, "optimizer": new.optimizer, "scheduler": new.lr_scheduler}
    with surefoot.Run(tmp_path / "run") as run:
        assert run.resume(state, tmp_path / "out/checkpoint-4")[1] == 4
    assert_same(old.model, new.model)
    moments = [each.optimizer.state_dict()["state"] for each in (old, new)]
    torch.testing.assert_close(*moments, rtol=0, atol=0)
    assert moments[1] and new.lr_scheduler.last_epoch == 4
