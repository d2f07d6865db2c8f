import http.server
import os
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi

from gacc.recipes.hub import hub
from tests.cli import gacc
from tests.recipes.data.corpora import jsonl, saved
from tests.recipes.hub import fake_hub

_SCRIPT = """
import sys
from gacc.launcher.errors import InputError
from gacc.recipes.hub.hub import fetch
for name in sys.argv[1:]:
    try:
        print(sorted(file.name for file in fetch(name, ["config.json"], "model.pretrained").iterdir()))
    except InputError as error:
        print(error)
"""


_WEIGHTS = """
import sys
from pathlib import Path
from gacc.recipes.hub.source import Pretrained
source = Pretrained("some/model", Path(sys.argv[1]))
print(source.config["version"], *sorted(path.name for path in source.weights_folder().iterdir()))
"""


def fetch(home, port, *names, script=_SCRIPT):
    """In a new process, since the client reads its settings on import. With a port, the hub is there."""
    env = os.environ | {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "no_proxy": "127.0.0.1"}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}"} if port else {}
    return subprocess.check_output([sys.executable, "-c", script, *names], env=env, text=True).splitlines()


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.fixture
def empty_hub():
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.server_port, requests
        server.shutdown()


def test_a_local_folder_is_used_as_it_is(tmp_path):
    assert hub.fetch(str(tmp_path), ["*.json"], "key") == tmp_path


def test_with_no_hub_the_cache_serves_or_a_message_says_how_to_use_a_folder(tmp_path, closed_port):
    saved(tmp_path, "hub/models--some--cached/refs/main", "a" * 40)
    saved(tmp_path, f"hub/models--some--cached/snapshots/{'a' * 40}/config.json", "{}")
    cached, missing = fetch(tmp_path, closed_port, "some/cached", "some/other")
    assert cached == "['config.json']"
    assert "model.pretrained=some/other" in missing and "set model.pretrained=FOLDER" in missing


def test_an_unknown_name(tmp_path, empty_hub):
    assert "the hub does not have it" in fetch(tmp_path, empty_hub[0], "some/typo")[0]


def test_one_process_asks_and_retries_and_the_others_take_its_files(tmp_path):
    with fake_hub.serving({"config.json": b"{}"}) as server:
        fetch(tmp_path / "alone", server.server_port, "some/model")
        alone, server.requests, server.refusals = len(server.requests), [], 2
        with ThreadPoolExecutor(3) as pool:
            answers = list(pool.map(lambda _: fetch(tmp_path / "shared", server.server_port, "some/model"), range(3)))
    assert answers == [["['config.json']"]] * 3 and len(server.requests) <= alone + 2


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"RateLimit": '"api";r=0;t=55'}, 55),
        ({"ratelimit": '"api";r=0;t=7, "resolvers";r=90;t=200'}, 7),
        ({"RateLimit": '"api";r=0;t=9', "Retry-After": "3"}, 9),
        ({"RateLimit": '"api";r=0;t=99999'}, 300),
        ({"Retry-After": "3"}, 3),
        ({"RateLimit": "soon"}, 2),
    ],
)
def test_a_refusals_headers_set_the_wait(monkeypatch, headers, seconds):
    waits = []
    monkeypatch.setattr(hub, "time", SimpleNamespace(sleep=waits.append))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with fake_hub.serving({"config.json": b"{}"}) as server:
        server.refusals, server.refusal_headers = 1, headers
        api = HfApi(f"http://127.0.0.1:{server.server_port}", token=False)
        assert hub.with_retries(lambda: api.model_info("some/model"), "some/model").sha == "a" * 40
    assert waits == [seconds]


@pytest.mark.slow
def test_a_prepared_dataset_needs_no_request_on_any_rank(tmp_path):
    pytest.importorskip("datasets")
    rows = {split: jsonl([(f"{split} row {n}", n % 2) for n in range(30)]).encode() for split in ("train", "test")}
    keys = ["+recipe=gpt", "model.layers=1", "model.hidden=16", "data.seq_len=8", "train.steps=2", "device=cpu"]
    keys += ["data.path=hf:some/rows", "data.eval_path=hf:some/rows"]
    with fake_hub.serving({f"{split}.jsonl": content for split, content in rows.items()}) as server:
        # `datasets` puts its viewer's name in front of the endpoint's, where it joins the user's and stays on loopback.
        env = os.environ | {"HF_ENDPOINT": f"http://user@127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        env |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": str(tmp_path / "home/hub")}
        env |= {
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "GACC_CACHE": str(tmp_path / "cache"),
        }
        prepared = gacc("prepare", *keys, cwd=tmp_path, env=env)
        assert prepared.status == 0 and server.requests, prepared.err
        entries, server.requests = sorted(tmp_path.glob("cache/*/*")), []
        done = gacc("train", *keys, "launch.nproc=2", cwd=tmp_path, env=env)
        assert (done.status, server.requests) == (0, []), done.err
        assert sorted(tmp_path.glob("cache/*/*")) == entries
        shutil.rmtree(tmp_path / "home/datasets")
        again = gacc("prepare", *keys, cwd=tmp_path, env=env)
        assert (again.status, again.out) == (0, prepared.out) and server.requests


@pytest.mark.slow
def test_a_run_keeps_its_revision_and_fetches_the_shards_that_the_index_names(tmp_path):
    index = b'{"weight_map": {"a": "part [1].safetensors"}}'
    files = {"model.safetensors.index.json": index, "part [1].safetensors": b"1", "model-other.safetensors": b"2"}
    with fake_hub.serving(files | {"config.json": b'{"version": 1}'}) as server:

        def on(node, run):
            return fetch(tmp_path / node, server.server_port, str(tmp_path / run), script=_WEIGHTS)

        assert on("node1", "run") == ["1 config.json model.safetensors.index.json part [1].safetensors"]
        server.commits["b" * 40] = files | {"config.json": b'{"version": 2}'}
        assert [on("node2", run)[0][0] for run in ("other", "run")] == ["2", "1"]


@pytest.mark.slow
def test_files_that_were_fetched_once_need_no_request(tmp_path, empty_hub):
    port, requests = empty_hub
    name = "distilbert/distilgpt2"
    assert fetch(tmp_path, None, name) == fetch(tmp_path, port, name) == ["['config.json']"]
    assert not requests
