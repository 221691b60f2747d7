import surefoot


def test_the_model_alone_loads_into_a_plain_module(tmp_path, command):
    import torch
    from safetensors.torch import load_file

    def build():
        return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).bfloat16()

    model, fresh = build(), build()
    with surefoot.Run(tmp_path) as run:
        run.save(1, {"model": model, "optimizer": torch.optim.Adam(model.parameters())})
    command("export", tmp_path, tmp_path / "model.safetensors", "--only", "model")
    fresh.load_state_dict(load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)
    command("export", tmp_path, tmp_path / "layer.safetensors", "--only", "model/0")
    fresh[0].load_state_dict(load_file(tmp_path / "layer.safetensors"))
