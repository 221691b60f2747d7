"""Run by test_quantized.py, in a process that can import bitsandbytes and torchao."""

import bitsandbytes as bnb
import pytest
import torch
import torchao.optim
from support.states import checkpoint_of
from torchao import quantization

import surefoot

pytestmark = pytest.mark.filterwarnings("ignore")

INPUTS = torch.ones(1, 64)


def four_bits(seed, **options):
    torch.manual_seed(seed)
    options = {"compute_dtype": torch.float32, "quant_type": "nf4", **options}
    layers = bnb.nn.Linear4bit(64, 64, **options), torch.nn.Linear(64, 2)
    return torch.nn.Sequential(*layers).to("cpu")  # Moving it quantizes it.


def eight_bits(seed):
    torch.manual_seed(seed)
    return bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False).to("cpu")


def by_torchao(seed, config=quantization.Int8WeightOnlyConfig):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64))
    quantization.quantize_(model, config())
    return model


@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        four_bits,
        lambda seed: four_bits(seed, quant_type="fp4", compress_statistics=False)[0],
        eight_bits,
        by_torchao,
        lambda seed: by_torchao(seed, quantization.Int8DynamicActivationInt8WeightConfig),
        lambda seed: by_torchao(seed, quantization.Float8WeightOnlyConfig),
        lambda seed: by_torchao(seed, quantization.IntxWeightOnlyConfig),
    ],
)
def test_a_quantized_model_resumes_to_the_same_outputs(make, is_used):
    old = make(1)
    outputs, checkpoint = old(INPUTS), checkpoint_of({"model": old})
    for seed in range(2, 6):  # The length of bitsandbytes' packed settings depends on the weights.
        new = make(seed)
        assert not (is_used and torch.equal(new(INPUTS), outputs))
        checkpoint.load({"model": new})
        assert torch.equal(new(INPUTS), outputs)


@pytest.mark.parametrize("make", [four_bits, eight_bits, by_torchao])
def test_a_quantized_base_is_left_out_and_checked(tmp_path, make):
    def adapted(seed):
        base = make(seed).requires_grad_(False)
        torch.seed()
        return torch.nn.Sequential(base, torch.nn.Linear(2 if make is four_bits else 64, 1))

    old, new = adapted(1), adapted(1)
    with surefoot.Run(tmp_path) as run:
        state, _ = run.resume({"model": surefoot.Trainable(old)})
        outputs = old(INPUTS)
        stored = run.save(1, state).result().tensors
    assert {name for name in stored if "0.weight" in name} <= {"model/0.weight_format"}
    surefoot.load(tmp_path, {"model": new})
    assert torch.equal(new(INPUTS), outputs)
    with pytest.raises(surefoot.MismatchError, match=r"0\.weight"):
        surefoot.load(tmp_path, {"model": adapted(2)})
    if make is four_bits:
        new[0][0].weight.quant_state.absmax += 1
        with pytest.raises(surefoot.MismatchError, match="absmax"):
            surefoot.load(tmp_path, {"model": new})


def test_weights_in_four_bits_are_not_loaded_without_their_scales():
    checkpoint, target = checkpoint_of(four_bits(1)), four_bits(2, quant_type="fp4")
    with pytest.raises(surefoot.MismatchError, match="bitsandbytes__nf4"):
        checkpoint.load(target)
    before = target[0](INPUTS) - target[0].bias
    checkpoint.load(target, strict=False)
    torch.testing.assert_close(target[0](INPUTS) - target[0].bias, before)


def test_a_tensor_of_torchaos_is_filled_outside_a_module_too():
    old, new = by_torchao(1)[0].weight, by_torchao(2)[0].weight
    assert checkpoint_of([old]).load([new])[0] is new
    assert torch.equal(new.dequantize(), old.dequantize())


def test_another_quantization_is_a_mismatch():
    checkpoint = checkpoint_of(by_torchao(1))
    for target in (
        by_torchao(2, quantization.Float8WeightOnlyConfig),
        torch.nn.Sequential(torch.nn.Linear(64, 64)),
    ):
        with pytest.raises(surefoot.MismatchError, match="Int8Tensor"):
            checkpoint.load(target)


def trained(kind, steps):
    torch.manual_seed(steps)
    model = torch.nn.Linear(64, 64)
    return train({"model": model, "optimizer": kind(model.parameters())}, steps)


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](INPUTS).square().sum().backward()
        state["optimizer"].step()
    return state


def test_an_optimizer_of_bitsandbytes_resumes():
    old, new = trained(bnb.optim.AdamW8bit, 2), trained(bnb.optim.AdamW8bit, 0)
    checkpoint_of(old).load(new)
    assert torch.equal(train(old, 2)["model"].weight, train(new, 2)["model"].weight)


def test_moments_that_could_not_resume_are_refused_at_the_save():
    with torch.compiler.set_stance("force_eager"):
        state = trained(torchao.optim.AdamW8bit, 1)
    with pytest.raises(surefoot.SurefootError, match="keeps its moments in a OptimState8bit"):
        checkpoint_of(state)
