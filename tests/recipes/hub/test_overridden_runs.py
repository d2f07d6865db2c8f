"""`model.config` and `model.revision` on the command line, through the commands of a run's life."""

import json
import os
import subprocess
import sys

import pytest
import torch
import yaml

from tests.cli import gacc_forked, gacc_here, metrics, read_config
from tests.recipes.hub import fake_hub
from tests.recipes.samples import load_export
from tests.recipes.sft.jobs import their_loss, write

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

SHORT = ["device=cpu", "train.steps=2", "batch.size=2", "schedule.warmup_steps=0"]

_COMMANDS = """
import json, sys
from gacc.launcher.commands.main import main
for arguments in json.loads(sys.argv[1]):
    print("status", main(arguments), flush=True)
"""


def succeeds(done):
    assert done.status == 0, done.err
    return done.out + done.err


def test_overrides_compose_from_yaml_and_the_command_line(tmp_path):
    (tmp_path / "recipe").mkdir()
    recipe = "# @package _global_\ndefaults: [sft, _self_]\nmodel: {config: {rope_parameters: {rope_type: yarn}}}\n"
    (tmp_path / "recipe/long.yaml").write_text(recipe)
    keys = [
        "model.config.rope_parameters.factor=4",
        "+model.config.a=true",
        "model.config.b={c:1}",
        "model.revision=1.0",
    ]
    printed = succeeds(
        gacc_here("train", "-cd", tmp_path, "+recipe=long", "model.pretrained=a/b", *keys, "--cfg", "job")
    )
    model = yaml.safe_load(printed)["model"]
    assert model["config"] == {"rope_parameters": {"rope_type": "yarn", "factor": 4}, "a": True, "b": {"c": 1}}
    assert model["revision"] == "1.0"


@pytest.mark.slow
def test_a_run_from_scratch_is_lengthened(tmp_path):
    def train(name, *keys):
        return gacc_forked("train", "+recipe=llama", "model.layers=1", *SHORT, f"run.dir={name}", *keys, cwd=tmp_path)

    succeeds(train("short", "model.config.max_position_embeddings=64"))
    longer = ["model.config.max_position_embeddings=256", "model.config.rope_parameters.factor=4", "data.seq_len=256"]
    assert "so it is YaRN's, from an original length of 64" in succeeds(
        train("long", "checkpoint.init_from=short", *longer)
    )
    succeeds(gacc_here("export", tmp_path / "long", tmp_path / "out"))
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert config.max_position_embeddings == 256
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    assert config.rope_parameters == {"rope_theta": 500_000, **yarn}

    done = gacc_forked("train", "run.dir=long", "model.config.rope_parameters.factor=8", cwd=tmp_path)
    assert "would change nothing: model.config.rope_parameters.factor 4 -> 8" in done.err
    said = succeeds(train("forgetful", "checkpoint.init_from=long"))
    assert "model.config.rope_parameters.factor=4, which this run does not set" in " ".join(said.split())


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.suffix != ".jsonl"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_on_a_revision_with_overrides_trains_offline_after_prepare(tmp_path):
    """The main branch has other files of every kind, and is fetched into the same cache first."""
    base = write(tmp_path / "base")
    files = files_of(base)
    other = files_of(write(tmp_path / "other", intermediate_size=16))
    other["tokenizer.json"] += b"\n"
    data = [f"data.path={base}/train.jsonl", f"data.eval_path={base}/eval.jsonl"]
    model = ["+recipe=sft", "model.pretrained=some/model", *data, *SHORT, "lora.rank=2", "optimizer.lr=0.05"]
    tagged = [*model, "model.revision=refs/pr/1", "model.config.rope_parameters={rope_type:linear,factor:4}"]

    def run(port, *commands):
        env = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "no_proxy": "127.0.0.1"}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-c", _COMMANDS, json.dumps(commands)]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        return [int(line[7:]) for line in done.stdout.splitlines() if line.startswith("status ")], done.stderr

    with fake_hub.serving(files | {"LICENSE": b"Old terms."}) as server:
        server.refs["refs/pr/1"] = "a" * 40
        server.commits["b" * 40] = other | {"LICENSE": b"New terms."}
        port = server.server_port
        statuses, err = run(port, ["prepare", *model], ["prepare", *tagged], ["prepare", *model, "model.revision=v9"])
        assert statuses == [0, 0, 2] and "the hub has no such branch, tag or commit" in err, err
        server.requests.clear()
        exports = ["export", "run", "merged"], ["export", "run", "adapter", "--adapter"]
        statuses, err = run(port, ["train", *tagged, "run.dir=run"], *exports)
        assert statuses == [0, 0, 0] and not server.requests, err
    assert "which its base lacks and peft does not apply" in err

    assert [path.read_text() for path in (tmp_path / "run/revisions").glob("*1")] == ["a" * 40]
    assert read_config(tmp_path / "run/config.yaml").model.revision == "refs/pr/1"
    assert (tmp_path / "merged/LICENSE").read_bytes() == b"Old terms."
    assert (tmp_path / "merged/tokenizer.json").read_bytes() == files["tokenizer.json"] != other["tokenizer.json"]
    named = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (named["base_model_name_or_path"], named["revision"]) == ("some/model", "a" * 40)

    merged, tokenizer = load_export(tmp_path / "merged", "AutoModelForCausalLM")
    assert merged.config.rope_parameters["factor"] == 4
    config = transformers.AutoConfig.from_pretrained(tmp_path / "adapter/base_config.json")
    adapted = peft.PeftModel.from_pretrained(type(merged).from_pretrained(base, config=config), tmp_path / "adapter")
    held_out = [json.loads(line) for line in (base / "eval.jsonl").open()]
    with torch.no_grad():
        losses = [their_loss(each, tokenizer, held_out).item() for each in (merged, adapted)]
    assert losses == pytest.approx([metrics(tmp_path / "run")[-1]["eval_loss"]] * 2, abs=1e-4)
