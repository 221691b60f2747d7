"""Digests, ties and an optimizer's moments, with the tensors on a GPU."""

import psutil
import pytest

import surefoot

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def adapted(width):
    torch.manual_seed(0)
    base = torch.nn.Linear(width, width, device="cuda").requires_grad_(False)
    torch.seed()
    return torch.nn.Sequential(base, torch.nn.Linear(width, 2, device="cuda"))


def test_a_base_on_a_gpu_has_the_digests_that_it_has_on_the_host(tmp_path):
    model, on_host = adapted(2000), adapted(2000).cpu()
    with surefoot.Run(tmp_path) as run:
        state, _ = run.resume(surefoot.Trainable(model))
        assert sorted(run.save(1, state).result().tensors) == ["1.bias", "1.weight"]
        run.resume(on_host)
        assert torch.equal(on_host[1].weight, model[1].weight.cpu())
        torch.cuda._sleep(200_000_000)  # The change is still queued when the save begins.
        model[0].weight.data[-1, -1] += 1
        assert "0.weight" in run.save(2, state).result().tensors


def test_a_digest_takes_little_of_the_hosts_memory():
    surefoot.Trainable(adapted(2000))
    model, process, most = adapted(16384), psutil.Process(), []
    before = process.memory_info().rss

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            most.append(process.memory_info().rss)
            return result

    model[0].bias = None  # One tensor is read by the calling thread, where the mode sees it.
    with Watch():
        surefoot.Trainable(model)
    assert len(most) > 16
    assert max(most) - before < model[0].weight.nbytes // 4


def test_tied_weights_on_a_gpu_are_stored_once(tmp_path):
    weight = torch.rand(1000, 1000, device="cuda")
    with surefoot.Run(tmp_path) as run:
        run.save(1, [weight, weight.detach()])
    assert run.timings.bytes < 1.1 * weight.nbytes
    for each in surefoot.load(tmp_path, [torch.zeros_like(weight), torch.zeros_like(weight)]):
        assert torch.equal(each, weight)


@pytest.mark.parametrize("width", [10, 3000])
def test_a_captured_graph_goes_on_from_the_moments_that_were_loaded(tmp_path, width):
    weight = torch.nn.Parameter(torch.rand(width, width, device="cuda"))
    weight.grad = torch.rand_like(weight)
    optimizer = torch.optim.Adam([weight], torch.tensor(0.1, device="cuda"), capturable=True)
    optimizer.step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    with surefoot.Run(tmp_path) as run:
        run.save(1, state := [weight, optimizer]).result()
        weight.grad.normal_()
        graph.replay()
        expected = weight.detach().clone()
        optimizer.param_groups[0]["lr"].zero_()
        run.resume(state)
        graph.replay()
    assert torch.equal(weight, expected)
