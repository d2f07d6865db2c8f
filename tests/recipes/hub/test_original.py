"""What an export takes from a model on the hub."""

import os
import shutil

import pytest

pytest.importorskip("transformers")

from tests.cli import gacc
from tests.recipes import hub_models
from tests.recipes.hub import fake_hub
from tests.recipes.samples import edit_weights, write_model, write_text


@pytest.mark.slow
def test_a_prepared_run_keeps_a_hub_models_files_with_no_request_and_exports_once_the_cache_is_gone(tmp_path):
    write_model(source := tmp_path / "source", "llama")
    edit_weights(source, lambda weights: weights | {"mtp.norm.weight": weights["model.norm.weight"] + 1})
    files = {path.name: path.read_bytes() for path in source.iterdir()}
    files |= {"LICENSE": b"Some terms.", "USAGE.md": b"Published with the model."}
    stale = {"pytorch_model.bin": b"old", "onnx/model.onnx": b"old", "original/consolidated.00.pth": b"old"}
    keys = ["recipe=llama", "model.pretrained=some/model", f"data.path={write_text(tmp_path / 'a.txt')}"]
    keys += ["data.seq_len=16", "train.steps=1", "schedule.warmup_steps=0", "device=cpu", "ops.backend=torch"]
    with fake_hub.serving(files | stale) as server:
        env = os.environ | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": str(tmp_path / "home/hub")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}

        def succeed(*command):
            done = gacc(*command, cwd=tmp_path, env=env)
            assert done.status == 0, done.err

        succeed("prepare", *keys)
        assert not any(request.endswith(tuple(stale)) for request in server.requests)
        server.requests.clear()
        succeed("train", *keys, "run.dir=run")
        shutil.rmtree(tmp_path / "home")
        succeed("export", "run", "out")
        assert not server.requests

    out = tmp_path / "out"
    assert {path.name for path in out.iterdir()} == {*files, ".gacc-export.json", "README.md"}
    assert "base_model: some/model\n" in (out / "README.md").read_text()
    assert not (out / "LICENSE").is_symlink() and (out / "LICENSE").read_bytes() == files["LICENSE"]
    assert hub_models.weights_in(out)["mtp.norm.weight"].equal(hub_models.weights_in(source)["mtp.norm.weight"])
