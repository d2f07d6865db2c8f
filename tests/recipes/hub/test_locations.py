"""A run finds its base from any folder, and at the commit that it was trained on."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from gacc.launcher.errors import InputError
from gacc.recipes.hub import hub
from tests.cli import gacc_forked, gacc_here
from tests.recipes.data.chat.styles import conversations
from tests.recipes.data.corpora import saved
from tests.recipes.hub import fake_hub
from tests.recipes.samples import write_model, write_rows, write_text
from tests.recipes.sft import jobs

pytest.importorskip("transformers")

SHORT = ("train.steps=1", "batch.size=2", "lora.rank=2", "device=cpu", "ops.backend=torch")


def succeed(*words):
    done = gacc_here(*map(str, words))
    assert done.status == 0, done.err


def base_of(adapter):
    config = json.loads((adapter / "adapter_config.json").read_text())
    return config["base_model_name_or_path"], config["revision"]


def begun(project, **record):
    """A run folder with weights, whose working directory was `project`."""
    saved(project, "model/config.json", "{}")
    saved(project, "run/checkpoints/step-1/manifest.json", "{}")
    saved(project, "run/modules.json", json.dumps([str(project)]))
    saved(project, "run/tokenizer/settings.json", json.dumps(record))
    return project / "run"


def test_a_release_recorded_only_its_working_directory(tmp_path, monkeypatch):
    run = begun(tmp_path / "project")
    monkeypatch.chdir(tmp_path)
    assert hub.origin("model", run) == (str(tmp_path / "project/model"), None)
    assert hub.origin("model", run.rename(tmp_path / "moved")) == ("model", None)


def test_a_project_may_move_as_a_whole_and_a_base_that_is_gone_is_no_hub_name(tmp_path, monkeypatch):
    begun(tmp_path / "old", paths={"model": str(tmp_path / "old/model")})
    project = (tmp_path / "old").rename(tmp_path / "new")
    monkeypatch.chdir(project)
    assert hub.origin("model", project / "run") == (str(project / "model"), None)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"model\.pretrained=model was .*/old/model when the run started"):
        hub.fetch("model", ["config.json"], "model.pretrained", project / "run")


@pytest.mark.slow
def test_relative_paths_mean_the_same_from_a_folder_with_others_of_those_names(tmp_path, monkeypatch):
    project, elsewhere = jobs.write(tmp_path / "project/model").parent, tmp_path / "elsewhere"
    saved(project, "mine.jinja", json.loads((project / "model/tokenizer_config.json").read_text())["chat_template"])
    write_model(elsewhere / "model", "llama")
    shutil.copytree(elsewhere / "model", elsewhere / "model/words", ignore=shutil.ignore_patterns("words"))
    saved(elsewhere, "mine.jinja", "{{ 1 }}")
    monkeypatch.chdir(project)
    keys = ["model.pretrained=model", "data.tokenizer=model/words", "data.chat_template=mine.jinja"]
    rows = write_rows(project / "rows.jsonl", conversations(8))
    succeed("train", "+recipe=sft", *keys, f"data.path={rows}", *SHORT, "run.dir=run")

    monkeypatch.chdir(elsewhere)
    succeed("eval", f"run.dir={project}/run")
    succeed("train", f"run.dir={project}/run", "train.steps=2")
    succeed("train", f"checkpoint.branch_from={project}/run", "train.steps=3", "run.dir=branch")
    succeed("export", project / "run", "merged")
    assert load_file("merged/model.safetensors").keys() == load_file(project / "model/model.safetensors").keys()
    for run in project / "run", "branch":
        succeed("export", run, "adapter", "--adapter")
        assert base_of(Path("adapter")) == (str(project / "model"), None)


@pytest.mark.slow
def test_a_hub_base_stays_at_its_commit_when_main_moves(tmp_path, monkeypatch):
    def commit(std):
        write_model(tmp_path / "model", "llama", std=std)
        return {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}

    with fake_hub.serving(commit(0.3)) as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")

        def on(node, *words):
            """Each node has an empty cache of its own."""
            monkeypatch.setenv("HF_HOME", str(tmp_path / node))
            monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / node / "hub"))
            done = gacc_forked(*words, cwd=tmp_path)
            assert done.status == 0, done.err

        trained_on = load_file(tmp_path / "model/model.safetensors")["model.norm.weight"].clone()
        keys = ["+recipe=llama", "model.pretrained=some/model", f"data.path={write_text(tmp_path / 'text.txt')}"]
        on("first", "train", *keys, "data.seq_len=8", *SHORT, "run.dir=run")
        server.commits["b" * 40] = commit(0.1)
        on("second", "train", "run.dir=run", "train.steps=2")
        on("third", "export", "run", "merged")
        on("fourth", "export", "run", "adapter", "--adapter")
    assert torch.equal(load_file(tmp_path / "merged/model.safetensors")["model.norm.weight"], trained_on)
    assert base_of(tmp_path / "adapter") == ("some/model", "a" * 40)
