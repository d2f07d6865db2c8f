"""`gacc export --push`, on a stand-in hub."""

import json
import shutil
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from gacc.launcher.io import export_files
from tests.cli import gacc_here
from tests.launcher.io.own_files import GPT, TINY, put, refused, succeed, write_data
from tests.recipes.hub import fake_hub
from tests.recipes.samples import edit_json

TOKEN = "hf_dummyDUMMYdummy"
PUSH = ["export", "run", "out", "--push", "ann/tuned"]
BASE_CARD = b"---\nlicense: mit\n---\nBy its authors.\n"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A LoRA run on a local model whose config names a path."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("made"))
        write_data()
        succeed(*GPT, "run.dir=first")
        succeed("export", "first", "base")
        put("base/README.md", BASE_CARD)
        edit_json(Path("base/config.json"), _name_or_path=str(folder / "older"))
        edit_json(Path("base/tokenizer_config.json"), special_tokens_map_file=str(folder / "map.json"))
        paths = [f"data.path={folder}/rows.jsonl", f"model.pretrained={folder}/base"]
        succeed("train", "+recipe=gpt", *TINY, *paths, "lora.rank=2", "run.dir=run")
    return folder


@pytest.fixture(autouse=True)
def hub(made, tmp_path, monkeypatch):
    shutil.copytree(made / "run", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    connect = socket.socket.connect
    with fake_hub.receiving() as hub:

        def only_to_the_hub(self, address):
            assert address == ("127.0.0.1", hub.server_port)
            connect(self, address)

        monkeypatch.setattr(socket.socket, "connect", only_to_the_hub)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)  # Its client has sockets of its own.
        yield hub


def exported():
    return {path.name for path in export_files.earlier(Path("out"))}


def test_a_push_is_private_has_only_the_export_and_replaces_an_earlier_one(hub, made):
    put("out/notes.txt")
    done = succeed(*PUSH, "--shard-size=4KB")
    repository = hub.repositories["ann/tuned"]
    assert repository.private and f"Uploaded to {hub.url}/ann/tuned" in done.out
    assert repository.files.keys() == exported() >= {"README.md", "model.safetensors.index.json"}
    assert b"license: mit" in repository.files["README.md"] and repository.files["BASE_MODEL_CARD.md"] == BASE_CARD
    assert not any(bytes(made) in content for content in repository.files.values())

    repository.files["results.csv"] = b"Added on the hub."
    card = put("out/README.md", repository.files["README.md"] + b"More words.\n")
    succeed(*PUSH[:-1], "tuned")
    assert repository.files.keys() == exported() | {"README.md", "results.csv"}
    assert repository.files["model.safetensors"] == Path("out/model.safetensors").read_bytes()
    assert repository.files["README.md"] == card.read_bytes() and card.read_bytes().endswith(b"More words.\n")


def test_an_adapter_keeps_its_path_here_and_loses_it_there(hub, made):
    notes = put("out/README.md")
    succeed(*PUSH, "--adapter", "--public")
    repository = hub.repositories["ann/tuned"]
    here = json.loads(Path("out/adapter_config.json").read_bytes())
    assert here["base_model_name_or_path"] == str(made / "base") and not repository.private
    assert json.loads(repository.files["adapter_config.json"]) == here | {"base_model_name_or_path": "base"}
    assert b"license: mit\nlibrary_name: peft" in repository.files["README.md"]
    assert notes.read_bytes() == b"The user's own.\n"


def test_a_base_card_with_a_local_path_stays_here(hub, caplog):
    put("run/pretrained/original/files/README.md", b"Trained on `/home/ann/rows.jsonl`.")
    succeed(*PUSH)
    assert exported() - hub.repositories["ann/tuned"].files.keys() == {"BASE_MODEL_CARD.md"}
    assert "BASE_MODEL_CARD.md is not uploaded" in caplog.text


def test_what_is_known_in_advance_is_refused_before_the_export(hub, monkeypatch):
    for name in "a/b/c", "my model", "":
        refused(*PUSH[:-1], name, naming="--push cannot be")
    refused(*PUSH[:-2], "--public", naming="--public has no effect")
    with monkeypatch.context() as patch:
        patch.delenv("HF_TOKEN")
        refused(*PUSH, naming="needs a login")
    assert not hub.requests

    hub.repositories["ann/tuned"] = SimpleNamespace(private=False, files={"config.json": b"{}"})
    refused(*PUSH, naming="exists and is public")
    refused(*PUSH, "--public", "--adapter", naming="holds a whole model")
    hub.repositories["ann/tuned"].private = True
    refused(*PUSH, "--public", naming="exists and is private")
    assert set(hub.requests) == {"/api/models/ann/tuned"}


@pytest.mark.parametrize(
    ("part", "status", "said"),
    [("/api/", 401, "token is valid"), ("/blobs", 403, "HTTP 403"), ("/commit/", None, "upload to ann/tuned failed")],
)
def test_a_failed_push_gets_a_plain_message_and_leaves_the_export_whole(hub, part, status, said):
    hub.failures = {part: status}
    done = gacc_here(*PUSH)
    assert done.status == 2 and said in done.err and "repeat the command" in done.err
    assert not any(word in done.out + done.err for word in (TOKEN, "Traceback", "signature"))
    assert not any(repository.files for repository in hub.repositories.values())
    written = exported()
    assert written == export_files.read(Path("out")).keys()

    hub.failures = {}
    succeed(*PUSH)
    assert hub.repositories["ann/tuned"].files.keys() == written
