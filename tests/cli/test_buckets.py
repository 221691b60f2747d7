import numpy as np
from support.buckets import no_real_cloud, s3, servers  # noqa: F401
from support.commands import contents, stock_run, write_stock
from support.places import names_at, read_file, write_file
from support.runs import steps_in, train

import surefoot


def test_every_command_on_a_bucket(s3, tmp_path, command):  # noqa: F811
    run, url = tmp_path / "run", s3.url
    train(run, [1, 2, 3])[0].report({"acc": 0.5})
    stock_run(run / "stock", [7])
    with surefoot.RecordWriter(run / "data") as writer:
        writer.write({"label": 1})

    assert command("doctor", url, "--json").json["findings"] == []
    assert names_at(url) == []
    command("cp", run, url)
    assert len(command("cp", run, url, "--json").json["present"]) == 4
    command("cp", url, f"{url}-twin")
    command("cp", f"{url}-twin", tmp_path / "back")
    assert contents(tmp_path / "back") == contents(run)

    assert command("ls", url, "--json").json["checkpoints"][0]["metrics"] == {"acc": 0.5}
    assert "There is no" in command("ls", f"{url}/typo", status=1).err
    assert "5 verified" in command("verify", url).out
    assert command("show", f"{url}/data", "--json").json["first"] == [{"label": [1]}]
    assert command("show", url, "--stats", "--json").json["tensors"]["w"]["statistics"]["max"] == 3
    command("diff", url, run)
    command("export", url, f"{url}/w.npz")
    (tmp_path / "w.npz").write_bytes(read_file(url, "w.npz"))
    assert np.load(tmp_path / "w.npz")["w"][0] == 3
    command("export", url, f"{url}/v1.0", "--max-shard-size=1")
    assert surefoot.load(f"{url}/v1.0/model.safetensors.index.json")["w"][0] == 3
    assert "is left alone" in command("export", url, f"{url}/v1.0", status=1).err

    write_stock(tmp_path / "temp" / "part-00000-of-00001", {"w": np.array([8.0])})
    for name, data in contents(tmp_path / "temp").items():
        write_file(url, f"stock/ckpt-8_temp/{name}", data)
    assert "Recovered" in command("repair", f"{url}/stock").out
    assert "nothing to repair" in command("repair", f"{url}/stock").out
    assert surefoot.load(f"{url}/stock")["w"][0] == 8
    command("prune", url, "--last=1", "--yes")
    assert steps_in(url) == [3]


def test_what_is_aside_in_a_bucket_is_listed_and_cleared(s3, command):  # noqa: F811
    aside = [".surefoot-aside/0a1b2c3d/3/a.pkl", "below/.surefoot-aside/earlier/a.pkl"]
    for name in [*aside, "below/b.pkl"]:
        write_file(s3.url, name, b"12345")
    listed = command("ls", s3.url, "--json").json["aside"]
    assert [(item["kind"], item["bytes"]) for item in listed] == [("kept", 5), ("earlier", 5)]
    assert command("doctor", s3.url, "--json").json["aside"] == listed
    said = command("prune", s3.url, "--aside", "--yes").out
    assert "only whole version" in said
    assert (names_at(s3.url), names_at(s3.url, "below")) == (["below"], ["b.pkl"])
