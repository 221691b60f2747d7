"""PEFT's models, saved by Surefoot or by a Trainer."""

import pytest

import surefoot

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = torch.arange(8).reshape(1, 8)
METHODS = {
    "lora": ("LoraConfig", {"target_modules": ["c_attn"], "modules_to_save": ["ln_f"]}),
    "embeddings": ("LoraConfig", {"target_modules": ["c_attn", "lm_head"], "use_dora": True}),
    "prompt": ("PromptTuningConfig", {"num_virtual_tokens": 2}),
}


def adapted(method, **changes):
    peft, hf = pytest.importorskip("peft"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    base = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1))
    torch.seed()
    kind, options = METHODS[method]
    return peft.get_peft_model(
        base, getattr(peft, kind)(task_type="CAUSAL_LM", **options, **changes)
    )


def outputs(model):
    return model.eval()(TOKENS).logits


@pytest.mark.parametrize("method", METHODS)
def test_only_the_adapter_is_saved(tmp_path, method):
    old, new = adapted(method), adapted(method)
    trained = {name: p for name, p in old.named_parameters() if p.requires_grad}
    with surefoot.Run(tmp_path) as run:
        state, _ = run.resume(surefoot.Trainable(old))
        for parameter in trained.values():
            parameter.data += torch.rand_like(parameter)
        assert run.save(1, state).result().tensors.keys() == trained.keys()
        run.resume(surefoot.Trainable(new))
    assert torch.equal(outputs(new), outputs(old))


@pytest.mark.parametrize("method", METHODS)
def test_a_trainers_adapter_loads_into_a_live_model(tmp_path, method):
    hf = pytest.importorskip("transformers")
    old, new = adapted(method), adapted(method)
    options = {"max_steps": 2, "save_steps": 2, "learning_rate": 0.1, "use_cpu": True}
    arguments = hf.TrainingArguments(tmp_path / "out", report_to=[], disable_tqdm=True, **options)
    data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 8
    hf.Trainer(old, arguments, train_dataset=data).train()
    assert not torch.equal(outputs(new), outputs(old))
    with surefoot.Run(tmp_path / "run") as run:
        _, step = run.resume({"model": surefoot.Trainable(new)}, tmp_path / "out/checkpoint-2")
    assert step == 2
    assert torch.equal(outputs(new), outputs(old))
    assert torch.equal(
        outputs(surefoot.load(tmp_path / "out", {"model": adapted(method)})["model"]), outputs(old)
    )
    if method == "lora":
        before = outputs(other := adapted(method, r=2))
        with pytest.raises(surefoot.MismatchError, match="lora_A"):
            surefoot.load(tmp_path / "out", {"model": other})
        assert torch.equal(outputs(other), before)
